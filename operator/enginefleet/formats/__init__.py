"""Everything that differs between model formats. Sharing, caching, rollout and diagnosis know only `Format`."""

from enginefleet.formats.base import Format
from enginefleet.formats.llm import TensorrtLlm
from enginefleet.formats.onnx import Onnx
from enginefleet.formats.repository import TritonRepository

FORMATS: dict[str, Format] = {"onnx": Onnx(), "triton": TritonRepository(), "tensorrt-llm": TensorrtLlm()}
