"""A checkpoint's own logits, computed in FP32 on the CPU from the files that the user gave.

TensorRT-LLM reads checkpoints through the image's transformers, so that library cannot be the reference: it would
share a misread setting. It would also hold the whole model in memory, where this holds one slice of one tensor.
Nothing here imports the code that rewrites a configuration. tests/contract holds the results against transformers 5.
"""


class NoReferenceError(Exception):
    """The reference cannot be run for this checkpoint here. The message says why."""
