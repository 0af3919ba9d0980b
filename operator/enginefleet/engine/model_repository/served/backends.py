"""The backends that a runtime has."""

from collections.abc import Mapping
from pathlib import Path

from enginefleet.api.spec.repository import ModelOptions
from enginefleet.engine.model_repository.source.contents import RepositoryContents

# Of the `-py3` image. TensorFlow's left it with 25.03.
STOCK_BACKENDS = (
    "dali",
    "fil",
    "identity",
    "onnxruntime",
    "openvino",
    "python",
    "pytorch",
    "repeat",
    "square",
    "tensorrt",
)
_BACKENDS_DIRECTORY = Path("/opt/tritonserver/backends")


def check_image(found: RepositoryContents, options: Mapping[str, ModelOptions]) -> None:
    """In the builder image, which is made from the image that serves."""
    found.check_carried(options, [path.name for path in _BACKENDS_DIRECTORY.glob("*")], "the runtime")
