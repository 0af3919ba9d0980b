"""Checks that a builder image has the compiler versions that its runtime declares in the chart."""

from enginefleet.api.runtime import Runtime
from enginefleet.api.schema import Json


def version_mismatch(described: Json, runtime: Runtime) -> str | None:
    """Returns a message if a version differs. `described` comes from `builder_image.describe_image`."""
    versions = (
        ("TensorRT-LLM", described["tensorrt_llm"], runtime.tensorrt_llm_version),
        ("TensorRT", described["tensorrt"], runtime.tensorrt_version),
    )
    for library, found, declared in versions:
        if found != declared:
            return f"the builder image has {library} {found or 'none'}, but the chart says {declared or 'none'}"
    return None
