# minilm.yaml with its settings searched on each GPU class: the precision, the batch, the instances and the queue delay.
# minilm-tuned.yaml is the opposite, with settings that were chosen by hand.
#
# Save a few hundred of your own sentences, tokenized and padded to one length, and upload the file to samplesUri:
#
#   numpy.savez("samples.npz", input_ids=ids, attention_mask=mask, token_type_ids=types)   # each [rows, tokens]
#
# `enginefleet status minilm-auto --tuning` shows the trials. See docs/tuning.md and docs/precision.md.
apiVersion: enginefleet.dev/v1alpha1
kind: InferenceModel
metadata:
  name: minilm-auto
spec:
  storageUri: hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx
  build:
    precision: auto
  tuning:
    enabled: true
    maxLatencyMs: 50
  validation:
    samplesUri: s3://models/minilm/samples.npz
    # The loss that is acceptable. Without it, neither INT8 nor FP8 is close enough to this model.
    minCosine: 0.99
