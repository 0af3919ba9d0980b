"""Checks that a runtime has the Triton backends that a repository's models need."""

from collections.abc import Collection, Mapping
from pathlib import Path

from enginefleet.api.spec.repository import ENSEMBLE, ModelOptions
from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.model_repository.served.onnx_runtime_config import onnx_runtime_config
from enginefleet.engine.model_repository.source.contents import RepositoryContents
from enginefleet.engine.model_repository.source.layout import PYTHON_FILE, ModelDirectory, naming_model

# The backends of NVIDIA's `-py3` image, which has had no TensorFlow backend since 25.03.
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


def check_image_backends(contents: RepositoryContents, options: Mapping[str, ModelOptions]) -> None:
    """Runs `check_backends` with the backends of the builder image, which is made from the serving image."""
    check_backends(contents, options, [path.name for path in _BACKENDS_DIRECTORY.glob("*")], "the runtime")


def check_backends(
    contents: RepositoryContents, options: Mapping[str, ModelOptions], backends: Collection[str], image: str
) -> None:
    """Raises unless an image with these backends can load each model that gets no engine."""
    compiled = {graph.model.name for graph in contents.compiled(options)}
    for model in (model for model in contents.models if model.name not in compiled):
        with naming_model(model.name):
            for graph in (graph for graph in contents.graphs if graph.model is model):
                onnx_runtime_config(graph)
            if model.backend not in (ENSEMBLE, *backends) and not _brings_its_backend(model):
                message = f"it needs the backend {model.backend!r}, and {image} has {', '.join(sorted(backends))}"
                raise Failure(Reason.BACKEND_MISSING, message)


def _brings_its_backend(model: ModelDirectory) -> bool:
    library = model.config.runtime or f"libtriton_{model.backend}.so"
    # Triton looks for a backend that is written in Python only in the image.
    places = {library, *(f"{version}/{library}" for version in model.versions)}
    return library != PYTHON_FILE and not places.isdisjoint(model.files)
