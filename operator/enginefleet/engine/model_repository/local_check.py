"""Checks a repository for `validate` and `import`: what a cluster would refuse, and what would differ in a pod."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from enginefleet.api.model import ModelSpec
from enginefleet.api.spec.repository import ONNX_RUNTIME, TENSORRT, ModelOptions
from enginefleet.diagnosis import Failure, FieldFailure, Reason
from enginefleet.engine.model_repository.config.fields import field_notes
from enginefleet.engine.model_repository.config.instance_groups import instance_notes
from enginefleet.engine.model_repository.config.tensorrt_accelerator import accelerator_notes
from enginefleet.engine.model_repository.notes.files import file_notes
from enginefleet.engine.model_repository.notes.shapes import batch_notes, profile_notes
from enginefleet.engine.model_repository.report import ModelListing, Note, RepositoryReport, sentences
from enginefleet.engine.model_repository.served.backends import STOCK_BACKENDS, check_backends
from enginefleet.engine.model_repository.served.files import unchanged_files
from enginefleet.engine.model_repository.served.onnx_runtime_batching import graphs_of, why_rows_may_mix
from enginefleet.engine.model_repository.source.contents import read_repository
from enginefleet.engine.model_repository.source.graphs import ModelGraph
from enginefleet.engine.model_repository.source.layout import ModelDirectory, naming_model
from enginefleet.engine.model_repository.source.pruning import served_graph
from enginefleet.engine.model_repository.source.python_syntax import check_python_syntax
from enginefleet.engine.onnx.inputs.inline_samples import check_samples
from enginefleet.engine.onnx.local_check import checked_decisions, skipped_checks

_NOT_FOR_TENSORRT = (
    Reason.UNSUPPORTED_OPERATOR,
    Reason.UNSUPPORTED_DATA_TYPE,
    Reason.UNSUPPORTED_QUANTIZATION,
    Reason.MISSING_OPTIMIZATION_PROFILE,
)


def check_repository(spec: ModelSpec, path: Path) -> Iterator[str | RepositoryReport]:
    """Raises what a cluster would. Otherwise yields a line for each check that was skipped, and then the report."""
    contents, options = read_repository(path), spec.models or {}
    # The backends of any other runtime are known only in the cluster.
    is_stock = spec.runtimes == ["default"]
    check_backends(
        contents, options, STOCK_BACKENDS if is_stock else [m.backend for m in contents.models], "NVIDIA's Triton image"
    )
    graphs = contents.compiled(options)
    compiled = {graph.model.name for graph in graphs}
    for model in contents.models:
        with naming_model(model.name):
            check_python_syntax(path, model, is_stock_image=is_stock)

    pod, notes = unchanged_files(contents, compiled, {}), defaultdict[str | None, list[Note]](list)
    for graph in graphs:
        with naming_model(graph.model.name):
            notes[graph.model.name] += _check_engine(spec, path, graph)
    for model in contents.models:
        with naming_model(model.name):
            notes[model.name] += _config_notes(path, model, pod.source_files, for_engine=model.name in compiled)
    for name, note in file_notes(contents, compiled, pod):
        notes[name].append(note)

    yield from skipped_checks() if graphs else ()
    yield RepositoryReport(
        [ModelListing(m.name, TENSORRT if m.name in compiled else m.backend, m.versions) for m in contents.models],
        [text for m in contents.models for text in sentences(notes[m.name], f"model {m.name!r}: ")]
        + sentences(notes[None]),
    )


def _check_engine(spec: ModelSpec, root: Path, graph: ModelGraph) -> list[Note]:
    """Raises if no engine can be built from the graph. Otherwise returns notes on how the engine will differ."""
    field, own = f"spec.models.{graph.model.name}", (spec.models or {}).get(graph.model.name) or ModelOptions()
    graph_spec = spec.replace(
        build=graph.engine_options(spec.build, own), validation=graph.validation(spec.validation, own)
    )
    try:
        graph.check_compilable()
        with TemporaryDirectory() as scratch:
            decisions = checked_decisions(graph_spec, served_graph(graph, root, Path(scratch)), graph.fixed_shapes)
        check_samples(graph.inputs, graph_spec.validation)
    except Failure as failure:
        if failure.reason is Reason.INVALID_PROFILE and own.profiles:
            raise FieldFailure(failure.reason, f"{field}.profiles", failure.message) from None
        if failure.reason not in _NOT_FOR_TENSORRT:
            raise
        message = f"{failure.message}. With `backend: {ONNX_RUNTIME}` here, it is served unchanged"
        raise FieldFailure(failure.reason, field, message) from None
    return [
        *accelerator_notes(graph.model.config, graph_spec.build),
        *batch_notes(graph, decisions.why_rows_mix, for_engine=True),
        *profile_notes(graph, decisions.profiles, decisions.derived_inputs),
    ]


def _config_notes(root: Path, model: ModelDirectory, files: Collection[str], *, for_engine: bool) -> Iterator[Note]:
    yield from instance_notes(model.config, for_engine=for_engine)
    yield from field_notes(model.config, files, for_engine=for_engine)
    policy = model.config.version_policy
    if absent := sorted({*policy.specific.versions} - {*model.versions}):
        yield Note("version_policy", f"version {absent[0]} has no files, so it is not served")
    elif model.config.HasField("version_policy") and not policy.WhichOneof("policy_choice"):
        yield Note("version_policy", "an empty one serves only the latest version here: for all, write `all {}` in it")
    if model.was_plan and not for_engine:
        yield Note("backend", "ONNX Runtime serves its graph, without the settings of TensorRT's backend")
    for graph in () if for_engine else graphs_of(root, model):
        with TemporaryDirectory() as scratch:
            reason = why_rows_may_mix(root, graph, Path(scratch)) if graph.is_batched is not False else None
        yield from batch_notes(graph, reason, for_engine=False)
