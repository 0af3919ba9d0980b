"""A runtime, as the cluster's administrator defines it in the chart."""

from pydantic import Field

from enginefleet.api.schema import Schema


class Plugin(Schema):
    path: str
    """Where the library is in the builder image."""
    sha256: str = Field(pattern=r"^[0-9a-f]{64}$")
    """The checksum that the library must have."""


class Runtime(Schema):
    triton_image: str
    """The image of the serving pods."""
    tensorrt_version: str | None = Field(None, pattern=r"^[0-9]+(\.[0-9]+){3}$")
    """The TensorRT version in that image. It is absent only where TensorRT-LLM runs without TensorRT."""
    tensorrt_llm_version: str | None = None
    """The TensorRT-LLM version in that image. A runtime that has one serves only the format `tensorrt-llm`."""
    plugins: list[Plugin] = []
    """TensorRT plugin libraries that builds and pods load."""
