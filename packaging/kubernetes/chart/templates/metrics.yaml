{{- if .Values.metrics.enabled }}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "aicache.name" . }}
  labels: {{- include "aicache.labels" (list . "mount") | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- include "aicache.labels" (list . "mount") | nindent 4 }}
  ports:
    - name: metrics
      port: {{ .Values.metrics.port }}
{{- end }}
