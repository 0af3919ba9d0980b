{{/* Names are fixed: the CRDs, node labels and cache allow one installation in a cluster. */}}

{{- define "enginefleet.labels" -}}
app.kubernetes.io/name: enginefleet
app.kubernetes.io/instance: {{ .Release.Name }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "enginefleet.operatorSelector" -}}
app.kubernetes.io/name: enginefleet
enginefleet.dev/role: operator
{{- end }}

{{/* A runtime as the operator and its agent both read it. */}}
{{- define "enginefleet.runtime" -}}
{{ pick . "tritonImage" "tensorrtVersion" "tensorrtLlmVersion" "plugins" | toJson }}
{{- end }}

{{- define "enginefleet.checkSharing" -}}
{{- $mechanism := toString (.sharing).mechanism }}
{{- if and (eq $mechanism "dra") (not .dra.enabled) }}
{{- fail "serving.sharing.mechanism=dra needs serving.dra.enabled=true. presets/dra-sharing.yaml sets both." }}
{{- else if and (eq $mechanism "time-slicing") .dra.enabled }}
{{- fail "serving.sharing.mechanism=time-slicing needs serving.dra.enabled=false, since the device plugin hands out the slices. With DRA, set the mechanism to dra." }}
{{- end }}
{{- end }}

{{- define "enginefleet.settings" -}}
{{- include "enginefleet.checkSharing" .Values.serving }}
{{- $runtimes := dict }}
{{- range $name, $runtime := .Values.runtimes }}
{{- $_ := set $runtimes $name (include "enginefleet.runtime" $runtime | fromJson) }}
{{- end }}
{{- $prices := dict }}
{{- range $class, $price := .Values.gpuPrices }}
{{- if not (kindIs "invalid" $price) }}
{{- $_ := set $prices $class (float64 $price) }}
{{- end }}
{{- end }}
{{- dict
  "namespace" .Release.Namespace
  "image" .Values.operator.image
  "imagePullSecrets" .Values.imagePullSecrets
  "cachePath" .Values.agent.cache.hostPath
  "runtimes" $runtimes
  "placeholderPriorityClass" (ternary "enginefleet-placeholder" "" .Values.placeholders.enabled)
  "assignedUserIds" (default false .Values.assignedUserIds)
  "mps" (default false (.Values.mps).enabled)
  "gpuPrices" $prices
  "source" .Values.source
  "serving" .Values.serving
  "router" (default dict .Values.router)
  "access" (default dict .Values.access)
  "monitoring" (dict "from" (include "enginefleet.prometheusPeers" . | fromJsonArray))
  | toJson }}
{{- end }}

{{/* monitoring.from. Its default is here, since `helm upgrade --reuse-values` brings no value that is new. */}}
{{- define "enginefleet.prometheusPeers" -}}
{{- $names := list .Release.Namespace "monitoring" "observability" "prometheus" "kube-prometheus-stack" "kube-system" }}
{{- $names = concat $names (list "cattle-monitoring-system" "gmp-system" "openshift-monitoring" "openshift-user-workload-monitoring") }}
{{- $named := dict "key" "kubernetes.io/metadata.name" "operator" "In" "values" $names }}
{{- .Values.monitoring.from | default (list (dict "namespaceSelector" (dict "matchExpressions" (list $named)))) | toJson }}
{{- end }}

{{/* agent.affinity, less the nodes from which the GPU Operator has sent the driver's clients away. */}}
{{- define "enginefleet.agentAffinity" -}}
{{- $away := list "paused-for-driver-upgrade" "paused-for-mig-change" "false" }}
{{- $welcome := dict "key" "nvidia.com/gpu.deploy.client" "operator" "NotIn" "values" $away }}
{{- $affinity := deepCopy (default dict .Values.agent.affinity) }}
{{- $nodes := default dict $affinity.nodeAffinity }}
{{- $terms := default (list dict) ($nodes.requiredDuringSchedulingIgnoredDuringExecution).nodeSelectorTerms }}
{{- range $terms }}
{{- $_ := set . "matchExpressions" (append (default list .matchExpressions) $welcome) }}
{{- end }}
{{- $_ := set $nodes "requiredDuringSchedulingIgnoredDuringExecution" (dict "nodeSelectorTerms" $terms) }}
{{- set $affinity "nodeAffinity" $nodes | toJson }}
{{- end }}

{{/* Text for a variable or an argument, in which Kubernetes would expand $(NAME). */}}
{{- define "enginefleet.literal" -}}
{{ replace "$" "$$" . | toJson }}
{{- end }}
