"""Computes a checkpoint's logits in FP32 on the CPU, as a reference that is independent of the engine.

TensorRT-LLM reads checkpoints through the image's transformers, so a reference built on that library would share any
misread setting. It would also hold the whole model in memory, where this one holds one slice of one tensor. The
reference reads the original configuration, never the rewritten one. tests/contract compares its logits with
transformers 5.
"""


class NoReferenceError(Exception):
    """The reference cannot be run for this checkpoint here. The message says why."""
