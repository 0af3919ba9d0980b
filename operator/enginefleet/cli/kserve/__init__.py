"""Translates KServe's services into InferenceModels. A note names each setting that is not carried over."""
