# The same checkpoint behind OpenAI's API. docs/llm.md says how to define the runtime.
apiVersion: enginefleet.dev/v1alpha1
kind: InferenceModel
metadata:
  name: smollm-chat
spec:
  modelFormat: {name: tensorrt-llm}
  storageUri: hf://HuggingFaceTB/SmolLM2-135M-Instruct
  runtime: llm
  protocol: openai
  build:
    llm: {maxBatchSize: 16, maxSeqLen: 2048}
