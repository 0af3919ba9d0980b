"""Decides whether dynamic batching is safe for an ONNX model that is served unchanged, without an engine.

It is safe only if the graph shows that no row of a batch affects another.
"""

from dataclasses import dataclass, replace
from pathlib import Path

from enginefleet.api.interface import DYNAMIC, LONGEST_REASON, BatchingStatus
from enginefleet.engine.model_repository.config.batching import disable_batching
from enginefleet.engine.model_repository.config.pbtxt import (
    NO_BATCH_AXIS,
    Config,
    complete_tensor_config,
    copy_of,
    invalid,
    is_ragged,
)
from enginefleet.engine.model_repository.served.onnx_runtime_config import onnx_runtime_config
from enginefleet.engine.model_repository.source.graphs import ModelGraph, read_graphs
from enginefleet.engine.model_repository.source.layout import ModelDirectory
from enginefleet.engine.onnx.batching.row_independence import why_rows_mix
from enginefleet.engine.onnx.graph.normalize import normalize
from enginefleet.engine.onnx.graph.weights import load_structure
from enginefleet.engine.onnx.shapes.axes import find_axes
from enginefleet.engine.onnx.shapes.inference import infer_types
from enginefleet.engine.triton.config import CONFIG_FILE

_OPENVINO = "openvino"
_DEFAULT_BATCH = 4  # the `max_batch_size` that Triton's auto-completion sets


@dataclass(frozen=True)
class BatchingDecision:
    """Whether a model's requests are batched, and the configuration that ensures it."""

    joining: BatchingStatus
    max_batch_size: int
    config: Config | None = None
    """The configuration that replaces the saved one, or None if that stays."""


def graphs_of(root: Path, model: ModelDirectory) -> list[ModelGraph]:
    """Returns the graph of each served version, or none for a model that is not ONNX."""
    if model.backend == _OPENVINO and (file := model.config.default_model_filename).endswith(".onnx"):
        model = replace(model, graphs={version: f"{version}/{file}" for version in model.versions})
    return read_graphs(root, model)


def decide_batching(root: Path, graphs: list[ModelGraph], scratch: Path) -> BatchingDecision:
    """Allows batching only if it is safe in every version, since Triton has one configuration for them all."""
    if (loadable := onnx_runtime_config(graphs[-1])) == graphs[-1].model.config:
        return _decide(root, graphs, scratch)
    model = replace(graphs[-1].model, config=loadable)
    decision = _decide(root, [replace(graph, model=model) for graph in graphs], scratch)
    return replace(decision, config=decision.config or loadable)


def _decide(root: Path, graphs: list[ModelGraph], scratch: Path) -> BatchingDecision:
    saved = graphs[-1].model.config
    is_complete = bool(saved.input and saved.output)
    config = copy_of(saved) if is_complete else _completed([_as_loaded(root, graph) for graph in graphs])
    if not config.max_batch_size:
        return BatchingDecision(NO_BATCH_AXIS, 0, None if config == saved else config)
    for graph in graphs:
        if reason := why_rows_may_mix(root, graph, scratch):
            disable_batching(config)
            reason = f"in version {graph.version}, {reason}" if len(graphs) > 1 else reason
            return BatchingDecision(
                BatchingStatus(enabled=False, reason=reason[:LONGEST_REASON]), config.max_batch_size, config
            )
    if is_complete and not saved.WhichOneof("scheduling_choice"):
        joining = BatchingStatus(enabled=False, reason=f"its {CONFIG_FILE} has no dynamic_batching")
        return BatchingDecision(joining, config.max_batch_size)
    return BatchingDecision(BatchingStatus(enabled=True), config.max_batch_size)


def _as_loaded(root: Path, graph: ModelGraph) -> ModelGraph:
    """Returns the graph with the output shapes that ONNX Runtime infers, since Triton goes by those."""
    import onnxruntime  # `validate` does without it

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.disable_prepacking", "1")
    try:
        session = onnxruntime.InferenceSession(root / graph.file, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # it may need a GPU, or a library of operators
        if shapeless := [tensor.name for tensor in graph.outputs if not tensor.shape]:
            message = f"{graph.file} gives no shape for {shapeless[0]!r}, and does not load on a CPU"
            raise invalid(f"{message}: state its inputs and outputs in {CONFIG_FILE}") from error
        return graph
    shapes = {out.name: [n if isinstance(n, int) else DYNAMIC for n in out.shape] for out in session.get_outputs()}
    return replace(graph, outputs=[tensor.replace(shape=shapes[tensor.name]) for tensor in graph.outputs])


def _completed(graphs: list[ModelGraph]) -> Config:
    """Returns the configuration with the inputs, outputs and batch size that ONNX Runtime's backend would fill in."""
    newest, config = graphs[-1], copy_of(graphs[-1].model.config)
    could_batch = [graph.has_dynamic_first_axis for graph in graphs]
    if not (config.max_batch_size or any(could_batch)):
        return config
    if not config.platform:
        config.backend = config.backend or newest.model.backend
    if newest.is_batched is not False and all(could_batch):
        config.max_batch_size = config.max_batch_size or _DEFAULT_BATCH
    for entries, tensors in ((config.input, newest.inputs), (config.output, newest.outputs)):
        for tensor in [] if entries else tensors:
            complete_tensor_config(entries.add(name=tensor.name), tensor, config.max_batch_size > 0)
    return config


def why_rows_may_mix(root: Path, graph: ModelGraph, scratch: Path) -> str | None:
    """Says why one row may affect another, or returns None.

    It skips TensorRT's limits on types and operators, which may be the reason that the model has no engine.
    """
    if is_ragged(graph.model.config):
        return "the graph does not show where one request of a ragged batch ends"
    if graph.model.config.cc_model_filenames:
        return "the files that cc_model_filenames names are not analysed"
    try:
        model = normalize(load_structure(root / graph.file, scratch / "weights"))
        return why_rows_mix(model, find_axes(model, infer_types(model), graph.inputs))
    except Exception as error:  # its backend may well run it
        return f"the graph cannot be analysed ({type(error).__name__}: {error})"
