"""Reads a whole repository, and refuses what Triton would. No weights are kept in memory."""

import posixpath
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from enginefleet.api.interface import DYNAMIC, ModelInterface, Tensor
from enginefleet.api.spec.repository import ENSEMBLE, ONNX_RUNTIME, ModelOptions, RepositoryModel
from enginefleet.engine.model_repository.config.ensembles import check_ensemble, check_no_cycle
from enginefleet.engine.model_repository.config.instance_groups import engine_instances
from enginefleet.engine.model_repository.config.pbtxt import client_tensor, invalid, named_files, sequence_idle_seconds
from enginefleet.engine.model_repository.source.graphs import ModelGraph, read_graphs
from enginefleet.engine.model_repository.source.layout import PYTHON, ModelDirectory, naming_model, read_models

_OWN_DIRECTORY = "$$TRITON_MODEL_DIRECTORY/"


@dataclass(frozen=True)
class RepositoryContents:
    """A repository's models, and the graph of each served version of its ONNX models."""

    root: Path
    models: list[ModelDirectory]
    graphs: list[ModelGraph]

    def members(self) -> list[RepositoryModel]:
        """Returns what a revision records of each model."""
        return [
            RepositoryModel(
                name=model.name,
                backend=model.backend,
                graphs={str(g.version): g.digest(self.root) for g in self.graphs if g.model is model} or None,
                instances=count if model.graphs and (count := engine_instances(model.config)) > 1 else None,
            )
            for model in self.models
        ]

    def compiled(self, options: Mapping[str, ModelOptions]) -> list[ModelGraph]:
        """Returns the graphs that get an engine: all but those that `spec.models` leaves on ONNX Runtime."""
        kept = {name for name, own in options.items() if own.backend == ONNX_RUNTIME}
        return [graph for graph in self.graphs if graph.model.name not in kept]

    def interfaces(self) -> dict[str, ModelInterface]:
        """Returns each model's interface as its files give it, before any engine is built."""
        newest = {graph.model.name: graph for graph in self.graphs}
        return {model.name: _interface(model, newest.get(model.name)) for model in self.models}

    def check_ensembles(self, interfaces: Mapping[str, ModelInterface]) -> None:
        check_no_cycle(interfaces)
        for model in (model for model in self.models if model.backend == ENSEMBLE):
            with naming_model(model.name):
                check_ensemble(model.config, interfaces[model.name], interfaces)


def read_repository(root: Path) -> RepositoryContents:
    models, graphs = read_models(root), []
    for model in models:
        with naming_model(model.name):
            graphs += read_graphs(root, model)
            _check_named_files(root, model, [other.name for other in models])
    contents = RepositoryContents(root, models, graphs)
    contents.check_ensembles(contents.interfaces())
    return contents


def entry_model(name: str, models: Sequence[ModelInterface]) -> ModelInterface:
    """Returns the model that clients most likely call: the one of this name, or else an outermost ensemble or model."""
    steps = {step for model in models for step in model.steps or []}
    return min(models, key=lambda model: (model.name != name, model.name in steps, model.backend != ENSEMBLE))


def _interface(model: ModelDirectory, graph: ModelGraph | None) -> ModelInterface:
    config = model.config
    is_implied = bool(graph and graph.is_batched and not config.max_batch_size)

    def stated(entries: Sequence[object]) -> list[Tensor]:
        tensors = (client_tensor(config, entry) for entry in entries)
        if graph and graph.fixed_batch:
            return [tensor.replace(shape=[graph.fixed_batch, *tensor.shape[1:]]) for tensor in tensors]
        return [tensor.replace(shape=[DYNAMIC] * is_implied + tensor.shape) for tensor in tensors]

    inputs, outputs = stated(config.input), stated(config.output)
    if graph:  # Triton completes these from the graph
        known = {tensor.name: tensor for tensor in (*graph.inputs, *graph.outputs)}
        inputs, outputs = (
            [t if entry.data_type and entry.dims else known.get(entry.name, t) for entry, t in zip(*side, strict=True)]
            for side in ((config.input, inputs), (config.output, outputs))
        )
        inputs, outputs = inputs or graph.inputs, outputs or graph.outputs
    return ModelInterface(
        name=model.name,
        backend=model.backend,
        versions=model.versions,
        steps=list(dict.fromkeys(step.model_name for step in config.ensemble_scheduling.step)) or None,
        inputs=inputs,
        outputs=outputs,
        max_batch_size=config.max_batch_size,
        sequence_idle_seconds=sequence_idle_seconds(config),
        decoupled=config.model_transaction_policy.decoupled or None,
    )


def _check_named_files(root: Path, model: ModelDirectory, names: Collection[str]) -> None:
    if missing := [name for name in named_files(model.config) if name not in model.files]:
        raise invalid(f"its configuration names the file {missing[0]!r}, which is not in its directory")
    packed = model.config.parameters.get("EXECUTION_ENV_PATH")
    if model.backend == PYTHON and packed and packed.string_value.startswith(_OWN_DIRECTORY):
        path = posixpath.normpath(f"{model.name}/{packed.string_value.removeprefix(_OWN_DIRECTORY)}")
        is_in_pod = path.partition("/")[0] in names or ("/" not in path and (root / path).is_file())
        if not (is_in_pod and (root / path).exists()):
            raise invalid(f"its EXECUTION_ENV_PATH is {path!r}, which is neither in a model nor a file beside them")
