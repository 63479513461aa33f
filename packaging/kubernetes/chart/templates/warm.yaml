{{- with $nodes := int .Values.warm.nodes }}
apiVersion: batch/v1
kind: Job
metadata:
  # A Job cannot be changed, so each revision makes its own.
  name: {{ include "aicache.name" $ }}-warm-{{ $.Release.Revision }}
  labels: {{- include "aicache.labels" (list $ "warm") | nindent 4 }}
spec:
  completionMode: Indexed
  completions: {{ $nodes }}
  parallelism: {{ $nodes }}
  template:
    metadata:
      labels: {{- include "aicache.labels" (list $ "warm") | nindent 8 }}
    spec:
      {{- include "aicache.placement" $ | nindent 6 }}
      restartPolicy: OnFailure
      automountServiceAccountToken: false
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {{- include "aicache.labels" (list $ "warm") | nindent 18 }}
      containers:
        - name: warm
          {{- include "aicache.image" $ | nindent 10 }}
          command:
            - sh
            - -ec
            - |
              until aicache stats /mnt/aicache/data >/dev/null; do sleep 5; done
              cd /mnt/aicache/data
              exec aicache warm {{ if $.Values.warm.shard }}--shard "$JOB_COMPLETION_INDEX/{{ $nodes }}" {{ end }}"$@"
            - warm
          args: {{ toJson $.Values.warm.arguments }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: mounts, mountPath: /mnt/aicache, readOnly: true, mountPropagation: HostToContainer}
      volumes:
        {{- include "aicache.mountsVolume" $ | nindent 8 }}
{{- end }}
