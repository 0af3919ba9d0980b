apiVersion: v2
name: enginefleet
description: Builds TensorRT engines on each kind of GPU in a cluster, and serves them with Triton
type: application
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">=1.32.0-0"
