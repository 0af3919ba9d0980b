"""Derives a spec that serves a local Triton repository as closely as possible to how plain Triton does."""

from pathlib import Path

from enginefleet.api.names import API_VERSION
from enginefleet.api.schema import Json
from enginefleet.api.spec.repository import MAX_MODEL_OPTIONS, ONNX_RUNTIME, ModelOptions
from enginefleet.cli.validation.local_model import check_model
from enginefleet.cli.validation.offline import check_document
from enginefleet.cli.validation.problem import ManifestProblem, problem_of
from enginefleet.diagnosis import Failure
from enginefleet.engine.model_repository.config.instance_groups import is_cpu_only
from enginefleet.engine.model_repository.config.tensorrt_accelerator import accelerator_options
from enginefleet.engine.model_repository.source.layout import ModelDirectory, read_models

_UNCOMPILED = ModelOptions(backend="onnxruntime")


def repository_spec(directory: Path, storage_uri: str) -> tuple[Json, list[ManifestProblem], list[str]]:
    """Returns the spec, its problems and notes on what differs. What TensorRT cannot compile stays on ONNX Runtime."""
    base: Json = {"modelFormat": {"name": "triton"}, "storageUri": storage_uri}
    try:
        models = [model for model in read_models(directory) if model.graphs]
    except Failure as failure:
        return base, [problem_of(failure)], []
    # `models` has room for few entries, so those that keep a model on the CPU come first. A note names the rest.
    wanted = {model.name: _options_for(model) for model in sorted(models, key=lambda m: not is_cpu_only(m.config))}
    refused: dict[str, str] = {}
    while True:
        entries = {name: own.without_defaults() for name, own in wanted.items() if name not in refused}
        fitting = [entry for entry in entries.items() if entry[1]][: max(MAX_MODEL_OPTIONS - len(refused), 0)]
        options = dict(fitting) | {name: _UNCOMPILED.without_defaults() for name in refused}
        spec = base | ({"models": dict(sorted(options.items()))} if options else {})
        head = {"apiVersion": API_VERSION, "kind": "InferenceModel", "metadata": {"name": "models"}}
        parsed, problems = check_document(head | {"spec": spec})
        if problems:
            return spec, problems, []
        checked = check_model(parsed, directory)
        field = checked.problems[0].field if checked.problems else ""
        if name := next((name for name in wanted if field == f"spec.models.{name}"), None):
            refused[name] = f"an engine for {checked.problems[0].message}"
        elif name := next((name for name in wanted if field == f"spec.models.{name}.profiles"), None):
            wanted[name] = wanted[name].replace(profiles=None)
        else:
            on_cpu = [name for name, _ in fitting if wanted[name].backend == ONNX_RUNTIME]
            notes = [f"an engine for model {name!r}: its instance_group keeps it on the CPU" for name in on_cpu]
            return spec, checked.problems, [*refused.values(), *notes, *checked.repository.notes]


def _options_for(model: ModelDirectory) -> ModelOptions:
    return _UNCOMPILED if is_cpu_only(model.config) else accelerator_options(model.config)
