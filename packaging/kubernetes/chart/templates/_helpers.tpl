{{- define "aicache.name" -}}
{{ printf "aicache-%s" .Release.Name | trunc 45 | trimSuffix "-" }}
{{- end }}

{{/* Takes the top context and a component's name. */}}
{{- define "aicache.labels" -}}
app.kubernetes.io/name: aicache
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "aicache.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion | toString) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{- define "aicache.placement" -}}
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
nodeSelector: {{ toJson .Values.nodeSelector }}
tolerations: {{ toJson .Values.tolerations }}
{{- end }}

{{/* The directory above the mount point. Pods bind it, so that a later mount reaches them. */}}
{{- define "aicache.mountsVolume" -}}
- name: mounts
  hostPath:
    path: {{ printf "%s/%s" .Values.hostPaths.mounts .Release.Name | quote }}
    type: DirectoryOrCreate
{{- end }}

{{- define "aicache.config" -}}
{{- $source := .Values.source }}
{{- if .Values.sourceVolume }}
{{- $source = clean (printf "/source/%s" $source) }}
{{- else if not (contains "://" $source) }}
{{- fail "set source to a URL such as s3://bucket/prefix, or set sourceVolume" }}
{{- end }}
{{- $fixed := dict "source" $source "mountpoint" "/mnt/aicache/data" "cache-dir" "/cache" "allow-other" true }}
{{- if .Values.metrics.enabled }}
{{- $_ := set $fixed "metrics" (printf "0.0.0.0:%v" .Values.metrics.port) }}
{{- end }}
{{- range $key, $value := merge $fixed .Values.settings }}
{{- if and (hasSuffix "mode" (lower $key)) (not (kindIs "string" $value)) }}
{{- fail (printf "quote settings.%s, or YAML reads its octal digits as another number" $key) }}
{{- end }}
{{ toJson $key }} = {{ toJson $value }}
{{- end }}
{{- end }}
