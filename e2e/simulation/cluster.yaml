# What NVIDIA's GPU Operator would install. node.py fills in the braces.
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: nvidia
handler: nvidia
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: device-plugin
  namespace: kube-system
spec:
  selector:
    matchLabels:
      app: device-plugin
  template:
    metadata:
      labels:
        app: device-plugin
    spec:
      nodeSelector:
        "{label}": "true"
      tolerations:
        - operator: Exists
      priorityClassName: system-node-critical
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 0
      containers:
        - name: device-plugin
          image: "{image}"
          args: ["{fixture}", "{directory}/mounts.json"]
          volumeMounts:
            - name: sockets
              mountPath: /var/lib/kubelet/device-plugins
            - name: simulation
              mountPath: "{directory}"
              readOnly: true
      volumes:
        - name: sockets
          hostPath:
            path: /var/lib/kubelet/device-plugins
        - name: simulation
          hostPath:
            path: "{directory}"
