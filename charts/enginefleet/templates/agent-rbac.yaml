apiVersion: v1
kind: ServiceAccount
metadata:
  name: enginefleet-agent
  namespace: {{ .Release.Namespace }}
  labels: {{- include "enginefleet.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.agent.serviceAccountAnnotations }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: enginefleet-agent
  labels: {{- include "enginefleet.labels" . | nindent 4 }}
rules:
  - apiGroups: [enginefleet.dev]
    resources: [gpunodes]
    verbs: [get, list, watch, create]
  - apiGroups: [enginefleet.dev]
    resources: [gpunodes/status]
    verbs: [patch]
  {{- with .Values.agent.securityContextConstraints }}
  - apiGroups: [security.openshift.io]
    resources: [securitycontextconstraints]
    resourceNames: [{{ quote . }}]
    verbs: [use]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: enginefleet-agent
  labels: {{- include "enginefleet.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: enginefleet-agent}
subjects:
  - {kind: ServiceAccount, name: enginefleet-agent, namespace: {{ .Release.Namespace }}}
---
# RBAC cannot say "only your own", but a pod's token names its node.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: enginefleet-agent
  labels: {{- include "enginefleet.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [enginefleet.dev]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE]
        resources: [gpunodes, gpunodes/status]
  matchConditions:
    - name: is-agent
      expression: request.userInfo.username == "system:serviceaccount:{{ .Release.Namespace }}:enginefleet-agent"
  validations:
    - expression: >-
        request.userInfo.?extra[?"authentication.kubernetes.io/node-name"].orValue([]) == [object.metadata.name]
      message: an agent may change only the GpuNode of its own node
      reason: Forbidden
    - expression: request.operation != "CREATE" || !has(object.spec)
      message: only the operator assigns revisions
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: enginefleet-agent
  labels: {{- include "enginefleet.labels" . | nindent 4 }}
spec:
  policyName: enginefleet-agent
  validationActions: [Deny]
