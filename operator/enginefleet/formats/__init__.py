"""All that differs between model formats. Sharing, caching, rollout and diagnosis know only `Format`."""

from enginefleet.formats.base import Format
from enginefleet.formats.llm import TensorrtLlm
from enginefleet.formats.onnx import Onnx

FORMATS: dict[str, Format] = {"onnx": Onnx(), "tensorrt-llm": TensorrtLlm()}
