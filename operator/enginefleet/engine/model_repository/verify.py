"""The verification step of a model repository: `python -m enginefleet.engine.model_repository.verify`.

Each plan passes the accuracy check by itself. Then Triton loads them all, with the configurations that pods will have.
The other models may hold the tenant's code, so they first run in the tenant's own pod.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from textwrap import shorten

from enginefleet.api.interface import (
    LONGEST_REASON,
    Interface,
    Measurements,
    ModelInterface,
    Signature,
    Speed,
    SpeedBasis,
)
from enginefleet.api.spec.repository import ENSEMBLE
from enginefleet.engine.load_curve import chained, with_shape
from enginefleet.engine.model_repository.config.batching import narrowed_ensembles
from enginefleet.engine.model_repository.config.pbtxt import Config
from enginefleet.engine.model_repository.graph_tasks import task_of, working_on
from enginefleet.engine.model_repository.served import onnx_runtime_batching
from enginefleet.engine.model_repository.served.backends import check_image_backends
from enginefleet.engine.model_repository.served.engine_config import engine_config, engine_interface
from enginefleet.engine.model_repository.served.files import engine_files, merge_files, unchanged_files
from enginefleet.engine.model_repository.source.contents import RepositoryContents, entry_model, read_repository
from enginefleet.engine.model_repository.source.layout import naming_model
from enginefleet.engine.onnx.verify import verify_plan
from enginefleet.engine.step import run_task
from enginefleet.engine.task import VERIFIED_FILE, Task, VerificationResult, stored_build
from enginefleet.engine.triton.gpu_memory import GpuMemoryMeter
from enginefleet.engine.triton.request_size import largest_json_bytes
from enginefleet.engine.triton.server import TritonError, serve


def verify(task: Task, directory: Path) -> None:
    contents, options = read_repository(task.source), task.revision.models or {}
    check_image_backends(contents, options)
    graphs = contents.compiled(options)
    results: dict[str, list[VerificationResult]] = defaultdict(list)
    for graph in graphs:
        with working_on(graph, directory) as scratch:
            results[graph.model.name].append(verify_plan(task_of(graph, task, scratch), scratch))

    interfaces, configs = contents.interfaces(), {}
    for name, graph in {graph.model.name: graph for graph in graphs}.items():
        verified_interfaces = [result.interface for result in results[name]]
        configs[name] = engine_config(graph, verified_interfaces)
        interfaces[name] = engine_interface(graph, configs[name], verified_interfaces)
    edited = _decide_unchanged_batching(contents, configs, interfaces, directory)
    contents.check_ensembles(interfaces)

    engines, memory_meter = engine_files(graphs, configs, task.plan_keys), GpuMemoryMeter()
    expected_bytes = 0
    if graphs:
        with serve(engines, task, directory, copy_source=True):
            memory_meter.record_peak()
        expected_bytes = stored_build(task).needed_bytes(task.revision, task.plan_keys)
    entry = entry_model(task.model, list(interfaces.values()))
    signature = {name: getattr(entry, name) for name in Signature.model_fields}
    is_stateful = any(model.sequence_idle_seconds for model in interfaces.values())
    repository = merge_files(engines, unchanged_files(contents, configs, edited), is_stateful=is_stateful)
    launch = repository.launch.replace(largest_request_bytes=largest_json_bytes(interfaces.values()))
    verified = VerificationResult(
        repository=repository.replace(launch=launch),
        interface=Interface(entry=entry.name, models=list(interfaces.values()), **signature),
        measurements=_combined_measurements(results, configs).replace(
            **_coverage(contents, results), memory_mib=memory_meter.needed_mib(expected_bytes)
        ),
    )
    (directory / VERIFIED_FILE).write_text(verified.model_dump_json(by_alias=True))


def _decide_unchanged_batching(
    contents: RepositoryContents, compiled: Mapping[str, Config], interfaces: dict[str, ModelInterface], directory: Path
) -> dict[str, Config]:
    """Decides dynamic batching for the ONNX models that have no engine, and updates `interfaces` to match.

    Returns the configurations that must be edited for that, those of ensembles included.
    """
    edited: dict[str, Config] = {}
    for model in (model for model in contents.models if model.name not in compiled):
        with naming_model(model.name):
            graphs = onnx_runtime_batching.graphs_of(contents.root, model)
        if graphs:
            with working_on(graphs[-1], directory) as scratch:
                decision = onnx_runtime_batching.decide_batching(contents.root, graphs, scratch)
            interfaces[model.name] = interfaces[model.name].replace(
                joining=decision.joining, max_batch_size=decision.max_batch_size
            )
            edited |= {model.name: decision.config} if decision.config else {}
    ensembles = narrowed_ensembles({model.name: model.config for model in contents.models}, {**compiled, **edited})
    interfaces |= {name: interfaces[name].replace(max_batch_size=1) for name in ensembles}
    return edited | ensembles


def _coverage(
    contents: RepositoryContents, results: Mapping[str, Sequence[VerificationResult]]
) -> dict[str, str | bool | None]:
    """Returns the status fields that say what was and was not checked, over every version of every engine."""
    measured = [(name, result.measurements) for name, versions in results.items() for result in versions]
    others = [model.name for model in contents.models if model.name not in results and model.backend != ENSEMBLE]
    gaps = [f"the answers of the models that have no engine: {', '.join(others)}"] if others else []
    gaps += [f"{name}: {own.not_checked}" for name, own in measured if own.not_checked]
    return {
        "compared_with": _listed(own.compared_with for _, own in measured),
        "real_samples": all(own.real_samples for _, own in measured) if measured else None,
        "not_checked": _listed(gaps),
    }


def _listed(texts: Iterable[str | None]) -> str | None:
    return shorten("; ".join(dict.fromkeys(filter(None, texts))), LONGEST_REASON) or None


def _combined_measurements(
    results: Mapping[str, Sequence[VerificationResult]], configs: Mapping[str, Config]
) -> Measurements:
    """Returns the largest error, and the speed of a request that passes once through each model's newest engine."""
    own = [result.measurements for versions in results.values() for result in versions]
    newest = {name: versions[-1].measurements for name, versions in results.items()}
    speeds = {name: measured.speed for name, measured in newest.items() if measured.speed}
    return Measurements(
        relative_error=max((each.relative_error for each in own if each.relative_error is not None), default=None),
        cosine=min((each.cosine for each in own if each.cosine), default=None),
        top_class_agreement=min((each.top_class_agreement for each in own if each.top_class_agreement), default=None),
        latency_milliseconds=round(sum(measured.latency_milliseconds or 0 for measured in newest.values()), 2) or None,
        speed=_combined_speed(speeds, configs) if speeds else None,
    )


def _combined_speed(speeds: Mapping[str, Speed], configs: Mapping[str, Config]) -> Speed:
    worst = max((speed.basis for speed in speeds.values()), key=list(SpeedBasis).index)
    combined = Speed.of(1 / sum(1 / speed.requests_per_second for speed in speeds.values()), worst)
    # An engine is timed with a batcher if its graph allows one, but its own config.pbtxt may rule that out.
    curves = [
        speed.curve if configs[name].HasField("dynamic_batching") else speed.curve[:1]
        for name, speed in speeds.items()
        if speed.curve
    ]
    shape = "; ".join(f"{name}: {speed.shape}" for name, speed in speeds.items())
    batched = any(speed.batched and configs[name].HasField("dynamic_batching") for name, speed in speeds.items())
    return with_shape(combined, shape).replace(curve=chained(curves), batched=batched or None)


if __name__ == "__main__":
    run_task(verify, TritonError)
