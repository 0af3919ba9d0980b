# Sentence embeddings from all-MiniLM-L6-v2. It takes up to 8 sentences of 512 tokens, as derived from the graph.
apiVersion: enginefleet.dev/v1alpha1
kind: InferenceModel
metadata:
  name: minilm
spec:
  storageUri: hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx
