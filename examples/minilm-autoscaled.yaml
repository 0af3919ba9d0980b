# minilm.yaml on the cheapest GPUs that answer 99% of its requests within 100 ms. It needs no Prometheus and no adapter.
# Prices come from the chart's `gpuPrices`. `enginefleet status minilm-autoscaled` shows the load and the cost.
apiVersion: enginefleet.dev/v1alpha1
kind: InferenceModel
metadata:
  name: minilm-autoscaled
spec:
  storageUri: hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx
  autoscaling:
    minReplicas: 1
    maxReplicas: 20
    targetLatencyMs: 100
