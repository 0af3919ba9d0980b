# What NVIDIA's GPU Operator would install. node.py fills in the braces.
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: nvidia
handler: nvidia
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gpu-plugins
  namespace: kube-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpu-plugins
rules:
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [get]
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices]
    verbs: [list, create, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpu-plugins
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: gpu-plugins
subjects:
  - kind: ServiceAccount
    name: gpu-plugins
    namespace: kube-system
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: gpu-plugins
  namespace: kube-system
spec:
  selector:
    matchLabels:
      app: gpu-plugins
  template:
    metadata:
      labels:
        app: gpu-plugins
    spec:
      nodeSelector:
        "{label}": "true"
      tolerations:
        - operator: Exists
      priorityClassName: system-node-critical
      serviceAccountName: gpu-plugins
      terminationGracePeriodSeconds: 0
      containers:
        - name: gpu-plugins
          image: "{image}"
          args: ["{fixture}", "{directory}/mounts.json"]
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
          volumeMounts:
            - name: registry
              mountPath: /var/lib/kubelet/plugins_registry
            - name: plugins
              mountPath: /var/lib/kubelet/plugins
            - name: cdi
              mountPath: /var/run/cdi
            - name: sockets
              mountPath: /var/lib/kubelet/device-plugins
            - name: simulation
              mountPath: "{directory}"
              readOnly: true
      volumes:
        - name: registry
          hostPath:
            path: /var/lib/kubelet/plugins_registry
        - name: plugins
          hostPath:
            path: /var/lib/kubelet/plugins
        - name: cdi
          hostPath:
            path: /var/run/cdi
            type: DirectoryOrCreate
        - name: sockets
          hostPath:
            path: /var/lib/kubelet/device-plugins
        - name: simulation
          hostPath:
            path: "{directory}"
