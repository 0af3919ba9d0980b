"""All that differs between model formats. Sharing, caching, rollout and diagnosis know only `ModelFormat`."""

from enginefleet.formats.base import ModelFormat
from enginefleet.formats.llm import TensorrtLlm
from enginefleet.formats.onnx import Onnx

FORMATS: dict[str, ModelFormat] = {"onnx": Onnx(), "tensorrt-llm": TensorrtLlm()}
