"""The types of the two kinds, InferenceModel and GpuNode. The CRDs and the field reference are generated from them.

A field's docstring is its text in `kubectl explain`.
"""
