"""Check that TensorRT's Python bindings match the library beside them. The builder image's build runs this."""

import sys

from enginefleet.serving.nvidia import libnvinfer_version


def matching_version() -> str:
    """The TensorRT version of this image. Exits, naming both versions, if bindings and library differ."""
    try:
        import tensorrt_bindings
    except ImportError as error:
        sys.exit(f"error: the TensorRT bindings do not load over this image's libnvinfer: {error}")
    bindings = ".".join(tensorrt_bindings.__version__.split(".")[:4])  # a wheel that was reissued adds ".post1"
    try:
        library = libnvinfer_version(int(bindings.split(".")[0]))
    except OSError as error:
        library = f"another major version ({error})"
    if library != bindings:
        sys.exit(f"error: the TensorRT bindings are {bindings}, but this image's libnvinfer is {library}")
    return library


if __name__ == "__main__":
    print(f"TensorRT {matching_version()}")
