apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "aicache.name" . }}
  labels: {{- include "aicache.labels" (list . "mount") | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "aicache.labels" (list . "mount") | nindent 6 }}
  updateStrategy: {{ toJson .Values.updateStrategy }}
  template:
    metadata:
      labels: {{- include "aicache.labels" (list . "mount") | nindent 8 }}
      annotations:
        checksum/config: {{ include "aicache.config" . | sha256sum }}
        {{- if .Values.metrics.enabled }}
        prometheus.io/scrape: "true"
        prometheus.io/port: {{ .Values.metrics.port | quote }}
        {{- end }}
    spec:
      {{- include "aicache.placement" . | nindent 6 }}
      priorityClassName: {{ .Values.priorityClassName | quote }}
      serviceAccountName: {{ .Values.serviceAccountName | quote }}
      automountServiceAccountToken: false
      # Time to save what is only in RAM.
      terminationGracePeriodSeconds: 300
      containers:
        - name: aicache
          {{- include "aicache.image" . | nindent 10 }}
          args: [mount, --foreground, --config, /etc/aicache/mount.toml]
          {{- with .Values.credentialsSecret }}
          envFrom:
            - secretRef:
                name: {{ quote . }}
          {{- end }}
          securityContext:
            # Kubernetes lets only a privileged container propagate a mount to its node.
            privileged: true
            runAsUser: 0
          resources: {{ toJson .Values.resources }}
          {{- if .Values.metrics.enabled }}
          ports:
            - name: metrics
              containerPort: {{ .Values.metrics.port }}
          {{- end }}
          # `stats` goes through the kernel to the serving process, and never to the source. The
          # supervisor replaces a stuck process in 30 s, so liveness gives it far longer than that.
          {{- range $probe, $failures := dict "startup" 66 "readiness" 2 "liveness" 60 }}
          {{ $probe }}Probe:
            exec:
              command: [aicache, stats, /mnt/aicache/data]
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: {{ $failures }}
          {{- end }}
          volumeMounts:
            - {name: mounts, mountPath: /mnt/aicache, mountPropagation: Bidirectional}
            - {name: cache, mountPath: /cache}
            - {name: config, mountPath: /etc/aicache, readOnly: true}
            {{- if .Values.sourceVolume }}
            - {name: source, mountPath: /source, readOnly: true}
            {{- end }}
      volumes:
        {{- include "aicache.mountsVolume" . | nindent 8 }}
        - name: cache
          hostPath:
            path: {{ printf "%s/%s" .Values.hostPaths.caches .Release.Name | quote }}
            type: DirectoryOrCreate
        - name: config
          configMap:
            name: {{ include "aicache.name" . }}
        {{- with .Values.sourceVolume }}
        - {{ merge (dict "name" "source") . | toJson }}
        {{- end }}
