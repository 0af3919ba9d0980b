# LLaVA 1.5: the vision encoder and the language model, as one revision. It needs a runtime with TensorRT-LLM 1.2.
apiVersion: enginefleet.dev/v1alpha1
kind: InferenceModel
metadata:
  name: llava
spec:
  modelFormat: {name: tensorrt-llm}
  storageUri: hf://llava-hf/llava-1.5-7b-hf
  runtime: llm
  build:
    llm:
      # The prompt table follows: 32 requests x 576 visual tokens = 18,432.
      maxBatchSize: 32
      # 576 of these are the image's.
      maxInputLen: 2048
      maxSeqLen: 2560
