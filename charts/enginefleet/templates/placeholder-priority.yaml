{{- if .Values.placeholders.enabled }}
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: enginefleet-placeholder
  labels: {{- include "enginefleet.labels" . | nindent 4 }}
# Below any real pod, and above -10, under which the cluster autoscaler ignores a pod.
value: -5
preemptionPolicy: Never
description: Pods that ask an autoscaler for a GPU node, and yield to any real pod.
{{- end }}
