# One release mounts one dataset, at hostPaths.mounts/RELEASE/data on each node.

# s3://bucket/prefix, gs://bucket/prefix or az://container/prefix.
source: ""
# Or a directory: any volume, such as {persistentVolumeClaim: {claimName: datasets}}. `source` is
# then a path within it, or empty for all of it.
sourceVolume: {}

# Any other key of the TOML file. Mounts in different pods cannot see each other's sizes, so with
# several releases on a node, set cache-size too.
settings:
  ram-size: 4GiB

image:
  repository: aicache
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

hostPaths:
  mounts: /var/lib/aicache
  # Put this on the nodes' NVMe.
  caches: /var/cache/aicache

# A Secret whose keys become the environment, such as AWS_ACCESS_KEY_ID.
credentialsSecret: ""
# Or an account with a workload identity.
serviceAccountName: ""

metrics:
  enabled: true
  port: 9477

# Memory is ram-size, the catalog, and the page cache, which the kernel takes back under a limit.
resources:
  requests:
    cpu: "1"
    memory: 5Gi

# Replacing a pod fails the files that jobs have open on its node, so an upgrade waits until you
# delete each pod.
updateStrategy:
  type: OnDelete
priorityClassName: ""
nodeSelector: {}
tolerations:
  - key: nvidia.com/gpu
    operator: Exists

# A Job that warms the cache, with one pod on each of `nodes` nodes. 0 makes none.
warm:
  nodes: 0
  # The arguments of `aicache warm`, which runs in the mount.
  arguments: ["."]
  # Have each node take only its share.
  shard: false
