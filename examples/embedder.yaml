# A Triton repository that turns text into an embedding. examples/embedder/README.md says how to fill and upload it.
apiVersion: enginefleet.dev/v1alpha1
kind: InferenceModel
metadata:
  name: embedder
spec:
  modelFormat: {name: triton}
  storageUri: s3://models/embedder
  build:
    precision: fp16
