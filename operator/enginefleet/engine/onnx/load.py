"""The load step of an ONNX model, run as a subprocess: `python -m enginefleet.engine.onnx.load`.

It serves the plan from a local Triton with one candidate setting, and measures its goodput, p99 and GPU memory.
"""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from enginefleet.api.interface import Interface
from enginefleet.engine.arrays import Arrays, repeat_rows, shapes_of
from enginefleet.engine.onnx.graph.loading import read_inlined
from enginefleet.engine.onnx.inputs.sample_files import read_sample_file
from enginefleet.engine.onnx.inputs.sampler import Sampler
from enginefleet.engine.onnx.interface import describe_interface, stored_decisions
from enginefleet.engine.profiles.from_spec import fits
from enginefleet.engine.step import run_task
from enginefleet.engine.task import LOAD_FILE, NETWORK_FILE, PLAN_FILE, LoadResult, Network, Task, stored_build
from enginefleet.engine.triton.config import CONFIG_FILE, render_config
from enginefleet.engine.triton.gpu_memory import GpuMemoryMeter
from enginefleet.engine.triton.load import LoadGenerator, Start
from enginefleet.engine.triton.repository import Repository
from enginefleet.engine.triton.server import ServedModel, TritonError, serve
from enginefleet.engine.tuning.sweep import best_load

_MAX_BYTES_IN_FLIGHT = 384 << 20  # of inputs and outputs; the client and Triton each hold several copies


def load(task: Task, directory: Path) -> None:
    (directory / LOAD_FILE).write_text(measure_load(task, directory).model_dump_json(by_alias=True))


def measure_load(task: Task, directory: Path) -> LoadResult:
    assert task.engine is not None
    assert task.load is not None
    options, validation, batched = task.revision.triton, task.revision.validation, task.load.batched
    network = Network.model_validate_json((task.engine / NETWORK_FILE).read_bytes())
    from_file = read_sample_file(task.samples_file, network.inputs) if validation.samples_uri else []
    sampler = Sampler(read_inlined(task.graph), network.inputs, validation.samples, from_file)
    interface = describe_interface(
        network, stored_decisions(task), options, lambda: batched or not options.dynamic_batching.enabled
    )
    repository = Repository(
        texts={f"{task.model}/{CONFIG_FILE}": render_config(task.model, interface, options, {})},
        engine_files={f"{task.model}/1/{PLAN_FILE}": PLAN_FILE},
    )

    instances, memory_meter = options.instance_count, GpuMemoryMeter()
    with serve(repository, task, directory) as client:
        model = ServedModel(client, task.model, interface)
        requests = _sample_requests(sampler.samples, interface) or [_usual_request(model, sampler, interface)]
        size = max(sum(array.nbytes for array in (*each.values(), *model.infer(each).values())) for each in requests)
        batch = interface.max_batch_size // _rows(requests[0]) if batched else 1

        def joined(count: int) -> list[Start]:
            return [model.starter(repeat_rows(each, count * _rows(each)) if count > 1 else each) for each in requests]

        capacity = max(min(batch * instances, _MAX_BYTES_IN_FLIGHT // max(2 * size, 1)), 1)
        generator = LoadGenerator(joined, model.compute_stats, batch, instances)
        generator.warm_up(capacity)
        best = best_load(generator.measure, capacity, task.load.max_latency_ms)
        memory_meter.record_peak()
    return LoadResult(**dict(best), memory_mib=memory_meter.needed_mib(stored_build(task).gpu_bytes(instances)))


def _sample_requests(samples: Sequence[Arrays], interface: Interface) -> list[Arrays]:
    """Returns a request from each of the user's samples whose own shapes the engine accepts."""
    requests = [repeat_rows(each, _least_rows(interface)) if interface.max_batch_size else each for each in samples]
    return [each for each in requests if any(fits(shapes_of(each), profile) for profile in interface.accepted_shapes)]


def _usual_request(model: ServedModel, sampler: Sampler, interface: Interface) -> Arrays:
    """Returns a request of the first profile's `opt` shapes, with values that the engine takes."""
    shapes = {name: shapes.opt for name, shapes in interface.accepted_shapes[0].items()}
    if interface.max_batch_size:
        shapes = {name: [_least_rows(interface), *shape[1:]] for name, shape in shapes.items()}
    *first_choices, last = [inputs for _, inputs in sampler.attempts(shapes)]
    for inputs in first_choices:
        with suppress(TritonError):
            model.infer(inputs)
            return inputs
    return last


def _least_rows(interface: Interface) -> int:
    """Returns the rows of a request: one, unless the first profile starts above that."""
    return next(iter(interface.accepted_shapes[0].values())).min[0]


def _rows(request: Arrays) -> int:
    return len(next(iter(request.values())))


if __name__ == "__main__":
    run_task(load, TritonError)
