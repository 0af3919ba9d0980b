# minilm.yaml with its choices made by hand: FP16, short sentences, and four pods on GPUs from Ampere on.
# Nothing is searched here. For that, see minilm-auto.yaml.
apiVersion: enginefleet.dev/v1alpha1
kind: InferenceModel
metadata:
  name: minilm
spec:
  storageUri: hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx
  replicas: 4
  build:
    precision: fp16
    profiles:
      # All three inputs are [batch, tokens].
      - "*": {min: [1, 1], opt: [4, 32], max: [8, 128]}
  acceleratorSelector:
    minComputeCapability: "8.0"
