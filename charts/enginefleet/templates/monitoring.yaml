{{- $monitoring := .Values.monitoring }}
{{- $mode := toString $monitoring.enabled }}
{{- $apis := .Capabilities.APIVersions }}
{{- $labels := merge (include "enginefleet.labels" . | fromYaml) $monitoring.labels }}

{{- if or (eq $mode "true") (and (eq $mode "auto") ($apis.Has "monitoring.coreos.com/v1/PodMonitor")) }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: enginefleet-operator
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson $labels }}
spec:
  selector:
    matchLabels: {{- include "enginefleet.operatorSelector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      interval: {{ quote $monitoring.scrapeInterval }}
      # `namespace` and `node` name the model and the GPU's node, not where the operator runs.
      honorLabels: true
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: enginefleet-triton
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson $labels }}
spec:
  namespaceSelector: {any: true}
  selector:
    matchLabels:
      enginefleet.dev/role: server
    matchExpressions:
      - {key: enginefleet.dev/protocol, operator: NotIn, values: [openai]}
  podMetricsEndpoints:
    - port: metrics
      interval: {{ quote $monitoring.scrapeInterval }}
      # Triton's own `model` may be one of a repository's.
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_label_enginefleet_dev_model], targetLabel: inference_model}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: enginefleet-openai
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson $labels }}
spec:
  namespaceSelector: {any: true}
  selector:
    matchLabels:
      enginefleet.dev/protocol: openai
  podMetricsEndpoints:
    - port: metrics
      interval: {{ quote $monitoring.scrapeInterval }}
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_label_enginefleet_dev_model], targetLabel: model}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: enginefleet-router
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson $labels }}
spec:
  namespaceSelector: {any: true}
  selector:
    matchLabels:
      enginefleet.dev/role: router
  podMetricsEndpoints:
    - port: router
      interval: {{ quote $monitoring.scrapeInterval }}
{{- end }}

{{- if or (eq $mode "true") (and (eq $mode "auto") ($apis.Has "monitoring.coreos.com/v1/PrometheusRule")) }}
{{- $alerts := .Files.Get "alerts.yaml" | fromYaml }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: enginefleet
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson $labels }}
spec:
  groups:
    - name: enginefleet
      rules:
        {{- range $rule := $alerts.rules }}
        {{- /* `helm upgrade --reuse-values` brings no values for an alert that is new. */}}
        {{- $settings := get $monitoring.alerts $rule.alert | default (dict "enabled" true "for" "5m" "severity" "warning") }}
        {{- if $settings.enabled }}
        - alert: {{ $rule.alert }}
          expr: |-
            {{- if $rule.by }}
            {{- /* Only a leader exports these metrics. Between leaders an alert repeats itself, and so keeps its age. */}}
            max by ({{ join ", " $rule.by }}) (
              {{ tpl $rule.expr $ }}
              or
              ALERTS{alertname="{{ $rule.alert }}"} unless on () ({{ $alerts.working }})
            )
            {{- else if $rule.expr }}
            {{ tpl $rule.expr $ }}
            {{- else }}
            absent({{ $alerts.working }})
            {{- end }}
          for: {{ quote $settings.for }}
          labels: {{ merge (dict "severity" $settings.severity) (default dict $rule.labels) $monitoring.alertLabels | toJson }}
          annotations:
            summary: {{ toJson $rule.summary }}
            description: {{ toJson $rule.description }}
            {{- with $monitoring.runbookUrl }}
            runbook_url: {{ printf "%s#%s" . (lower $rule.alert) | toJson }}
            {{- end }}
        {{- end }}
        {{- else }}
        {{- fail "alerts.yaml is missing from the chart, or is not YAML" }}
        {{- end }}
{{- end }}
