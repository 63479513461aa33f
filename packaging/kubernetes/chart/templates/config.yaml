apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "aicache.name" . }}
  labels: {{- include "aicache.labels" (list . "mount") | nindent 4 }}
data:
  mount.toml: | {{- include "aicache.config" . | trim | nindent 4 }}
