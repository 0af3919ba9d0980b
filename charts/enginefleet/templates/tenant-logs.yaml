{{- with (.Values.tenantLogs).groups }}
# Lets `enginefleet logs` work for users with rights only in their own namespace. The operator relays a log only to a
# caller with the model's token, and reading that takes the right to read the model.
apiVersion: v1
kind: Service
metadata:
  name: enginefleet-logs
  namespace: {{ $.Release.Namespace }}
  labels: {{- include "enginefleet.labels" $ | nindent 4 }}
spec:
  selector: {{- include "enginefleet.operatorSelector" $ | nindent 4 }}
  ports:
    - {name: logs, port: 8443, targetPort: logs}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: enginefleet-logs
  namespace: {{ $.Release.Namespace }}
  labels: {{- include "enginefleet.labels" $ | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [services/proxy]
    resourceNames: ["https:enginefleet-logs:logs"]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: enginefleet-logs
  namespace: {{ $.Release.Namespace }}
  labels: {{- include "enginefleet.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: enginefleet-logs}
subjects:
  {{- range . }}
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: {{ quote . }}}
  {{- end }}
{{- end }}
