"""Stands in for `tensorrt_bindings`: TensorRT-RTX's real parser and compiler, aimed at the visible GPU."""

from tensorrt_rtx_bindings import *  # noqa: F403

from .builder import Builder, OnnxParser  # noqa: F401
