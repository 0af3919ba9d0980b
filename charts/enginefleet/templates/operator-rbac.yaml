apiVersion: v1
kind: ServiceAccount
metadata:
  name: enginefleet-operator
  namespace: {{ .Release.Namespace }}
  labels: {{- include "enginefleet.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: enginefleet-operator
  labels: {{- include "enginefleet.labels" . | nindent 4 }}
rules:
  - apiGroups: [enginefleet.dev]
    resources: [inferencemodels]
    verbs: [list, watch]
  - apiGroups: [enginefleet.dev]
    resources: [gpunodes]
    verbs: [list, watch, patch, delete]
  - apiGroups: [enginefleet.dev]
    resources: [inferencemodels/status, gpunodes/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch, patch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch, create, patch, delete]
  # To nominate a pending pod for the GPU that its predecessor gives up.
  - apiGroups: [""]
    resources: [pods/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [resourcequotas, limitranges]
    verbs: [list]
  # To warn of one that targets a model with `autoscaling`.
  - apiGroups: [autoscaling]
    resources: [horizontalpodautoscalers]
    verbs: [list]
  # To see whether a pod that Kueue holds back would get the quota of an old one.
  - apiGroups: [kueue.x-k8s.io]
    resources: [localqueues, clusterqueues]
    verbs: [get]
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames: [inferencemodels.enginefleet.dev, gpunodes.enginefleet.dev]
    verbs: [get]
  - apiGroups: [""]
    resources: [events]
    verbs: [list, create]
  - apiGroups: [""]
    resources: [services, persistentvolumes, persistentvolumeclaims]
    verbs: &owned [get, list, watch, create, patch, delete]
  - apiGroups: [apps]
    resources: [deployments]
    verbs: *owned
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: *owned
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: *owned
  {{- if .Values.serving.dra.enabled }}
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaimtemplates]
    verbs: *owned
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: enginefleet-operator
  labels: {{- include "enginefleet.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: enginefleet-operator}
subjects:
  - {kind: ServiceAccount, name: enginefleet-operator, namespace: {{ .Release.Namespace }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: enginefleet-election
  namespace: {{ .Release.Namespace }}
  labels: {{- include "enginefleet.labels" . | nindent 4 }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [enginefleet-operator]
    verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: enginefleet-election
  namespace: {{ .Release.Namespace }}
  labels: {{- include "enginefleet.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: enginefleet-election}
subjects:
  - {kind: ServiceAccount, name: enginefleet-operator, namespace: {{ .Release.Namespace }}}
