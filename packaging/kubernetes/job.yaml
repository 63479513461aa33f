# A training job on the dataset of the release `imagenet`. Its image has the aicache wheel installed.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  template:
    spec:
      restartPolicy: Never
      initContainers:
        # Until the node's mount is up, its mount point is an empty directory.
        - name: wait-for-data
          image: &image my-trainer:latest
          command: [sh, -c, "until aicache stats /aicache/data >/dev/null; do sleep 5; done"]
          volumeMounts: &mounts
            - {name: dataset, mountPath: /aicache, readOnly: true, mountPropagation: HostToContainer}
      containers:
        - name: train
          image: *image
          command: [aicache, run, --, python, train.py, --data, /aicache/data]
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts: *mounts
      volumes:
        - name: dataset
          hostPath: {path: /var/lib/aicache/imagenet, type: Directory}
