"""The verification child: `python -m enginefleet.engine.verify`.

It tests the plan, the generated configuration and this node's GPU in one step, through Triton itself.
"""

import statistics
import time
from pathlib import Path

from enginefleet.api.network import Interface, Measurements
from enginefleet.engine.accuracy import default_tolerance, judge
from enginefleet.engine.batching import largest_batch
from enginefleet.engine.child import run_task
from enginefleet.engine.graph import read_graph
from enginefleet.engine.profiles import check_samples, resolve_profiles
from enginefleet.engine.reference import Reference
from enginefleet.engine.repository import Repository
from enginefleet.engine.samples import Arrays, Sampler
from enginefleet.engine.task import (
    MODEL_FILE,
    NETWORK_FILE,
    PLAN_FILE,
    VERIFIED_FILE,
    Network,
    Task,
    Verified,
)
from enginefleet.engine.triton_config import render_config
from enginefleet.engine.triton_server import ServedModel, TritonError, serve

_TIMED_REQUESTS, _TIMING_SECONDS = 50, 0.5


def verify(task: Task, directory: Path) -> None:
    assert task.engine is not None
    revision = task.revision
    network = Network.model_validate_json((task.engine / NETWORK_FILE).read_bytes())
    profiles = resolve_profiles(network.inputs, revision.engine)
    check_samples(network.inputs, revision.validation)
    graph = read_graph(task.source / MODEL_FILE)
    sampler = Sampler(graph, network.inputs, revision.validation.samples)
    tolerance = revision.validation.max_relative_error or default_tolerance(graph, revision.engine)
    del graph
    reference = Reference(task.source / MODEL_FILE) if revision.validation.compare_outputs else None

    batch = largest_batch([*network.inputs, *network.outputs], profiles)
    if batch and reference and not reference.treats_rows_apart(sampler, profiles[0]):
        print("The first axis is dynamic, but its rows depend on each other, so Triton will not batch.")
        batch = 0
    interface = Interface(
        inputs=network.inputs, outputs=network.outputs, max_batch_size=batch, accepted_shapes=profiles
    )
    repository = Repository(
        texts={f"{task.model}/config.pbtxt": render_config(task.model, interface, revision.triton)},
        engine_files={f"{task.model}/1/{PLAN_FILE}": PLAN_FILE},
    )

    with serve(repository, task, directory) as client:
        model, errors = ServedModel(client, task.model, interface), []
        for case in sampler.cases(profiles):
            expected = reference.run(case.inputs) if reference else None
            error = judge(model.infer(case.inputs), expected, tolerance, case.label)
            print(f"Answered at {case.label}" + ("" if error is None else f", relative error {error:.3g}"))
            errors += [] if error is None else [error]
        usual = sampler.at({name: shapes.opt for name, shapes in profiles[0].items()})
        seconds = _time_requests(model, usual)

    items = len(next(iter(usual.values()))) if batch else 1
    measurements = Measurements(
        relative_error=float(f"{max(errors):.3g}") if errors else None,
        latency_milliseconds=round(statistics.median(seconds) * 1000, 2),
        throughput_per_second=round(items / statistics.mean(seconds), 1),
    )
    verified = Verified(repository=repository, interface=interface, measurements=measurements)
    (directory / VERIFIED_FILE).write_text(verified.model_dump_json(by_alias=True))


def _time_requests(model: ServedModel, inputs: Arrays) -> list[float]:
    seconds: list[float] = []
    while len(seconds) < _TIMED_REQUESTS and sum(seconds) < _TIMING_SECONDS:
        started = time.perf_counter()
        model.infer(inputs)
        seconds.append(time.perf_counter() - started)
    return seconds


if __name__ == "__main__":
    run_task(verify, TritonError)
