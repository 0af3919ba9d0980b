"""Checks that TensorRT's Python bindings match the image's libnvinfer. The builder image's Dockerfile runs this."""

import shutil
import sys

from enginefleet.engine.llm import image
from enginefleet.serving.nvidia import libnvinfer_version


def matching_version() -> str:
    """Returns the image's TensorRT version. Exits, naming both versions, if the bindings and the library differ."""
    try:
        import tensorrt_bindings
    except ImportError as error:
        sys.exit(f"error: the TensorRT bindings do not load over this image's libnvinfer: {error}")
    return _library_of(tensorrt_bindings.__version__)


def _library_of(bindings: str) -> str:
    bindings = bindings.partition(".post")[0]  # a wheel that was reissued adds ".post1"
    try:
        library = libnvinfer_version(int(bindings.split(".")[0]))
    except OSError as error:
        library = f"another major version ({error})"
    if bindings not in (library, library.rpartition(".")[0]):  # up to 10.7, a wheel has no build number
        sys.exit(f"error: the TensorRT bindings are {bindings}, but this image's libnvinfer is {library}")
    return library


def llm_tensorrt_version() -> str | None:
    """Returns the TensorRT version that a TensorRT-LLM image builds engines with, or None if it cannot build any."""
    if not shutil.which(image.BUILD_TOOL):
        return None
    if not (bindings := image.installed("tensorrt")):
        sys.exit(f"error: this image has {image.BUILD_TOOL}, but its python3 has no TensorRT bindings")
    return _library_of(bindings)


if __name__ == "__main__":
    if llm_version := image.installed("tensorrt_llm"):
        print(f"TensorRT-LLM {llm_version}, TensorRT {llm_tensorrt_version() or 'none'}")
    else:
        print(f"TensorRT {matching_version()}")
