# A small language model. It needs a TensorRT-LLM runtime named llm: see docs/llm.md.
apiVersion: enginefleet.dev/v1alpha1
kind: InferenceModel
metadata:
  name: smollm
spec:
  modelFormat: {name: tensorrt-llm}
  storageUri: hf://HuggingFaceTB/SmolLM2-135M-Instruct
  runtime: llm
  build:
    llm:
      maxBatchSize: 16
      maxInputLen: 768
      maxSeqLen: 1024
