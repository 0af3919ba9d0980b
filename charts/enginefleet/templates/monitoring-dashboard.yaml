{{- with .Values.monitoring.dashboard }}
{{- if .enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: enginefleet-dashboard
  namespace: {{ $.Release.Namespace }}
  labels: {{ merge (include "enginefleet.labels" $ | fromYaml) (default dict .labels) | toJson }}
  annotations: {{ toJson .annotations }}
data:
  enginefleet.json: {{ $.Files.Get "dashboards/enginefleet.json" | toJson }}
{{- end }}
{{- end }}
