# Whoever may view or edit a namespace may do the same with its models.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: enginefleet-view
  labels:
    {{- include "enginefleet.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [enginefleet.dev]
    resources: [inferencemodels, inferencemodels/scale]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: enginefleet-edit
  labels:
    {{- include "enginefleet.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - apiGroups: [enginefleet.dev]
    resources: [inferencemodels, inferencemodels/scale]
    verbs: [create, update, patch, delete, deletecollection]
