"""Reports the versions of TensorRT, TensorRT-LLM and CUDA in the builder image that this runs in."""

import os
import shutil
import sys
from importlib import metadata
from typing import Any

from enginefleet.engine.llm import image
from enginefleet.engine.tensorrt.bindings import llm_tensorrt_version, matching_version


def describe_image() -> dict[str, Any]:
    """Returns the versions. It loads TensorRT and exits if the image is broken, so run it in a subprocess."""
    if not shutil.which("tritonserver"):
        sys.exit("error: this image has no tritonserver on its PATH")
    if llm_version := image.installed("tensorrt_llm"):
        cuda = os.environ.get("CUDA_VERSION", "").partition(".")[0]  # NVIDIA's images export it
        major = int(cuda) if cuda.isdecimal() else 0
        return {"tensorrt": llm_tensorrt_version(), "tensorrt_llm": llm_version, "cuda_major": major}
    version = matching_version()
    # The bindings' distribution is named for the CUDA that it needs, such as tensorrt-cu13-bindings.
    names = " ".join(metadata.packages_distributions().get("tensorrt_bindings", [])).replace("_", "-")
    majors = [int(word[2:]) for word in names.split("-") if word.startswith("cu") and word[2:].isdecimal()]
    return {"tensorrt": version, "tensorrt_llm": None, "cuda_major": max(majors, default=0)}
