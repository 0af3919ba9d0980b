"""The verification step of an ONNX model, run as a subprocess: `python -m enginefleet.engine.onnx.verify`.

It serves the plan from a local Triton, so the plan, its generated config.pbtxt and this node's GPU are tested together.
It then runs the accuracy check, and measures speed and GPU memory.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

from enginefleet.api.interface import Interface, Measurements
from enginefleet.api.spec.build import QUANTIZED
from enginefleet.diagnosis import Failure
from enginefleet.engine.arrays import Arrays, Shapes, repeat_rows
from enginefleet.engine.load_curve import with_shape
from enginefleet.engine.onnx.accuracy.check import AccuracyCheck, TritonDispatch, cheapest_profile
from enginefleet.engine.onnx.accuracy.comparator import OutputComparator
from enginefleet.engine.onnx.accuracy.error_origin import first_wrong_tensor
from enginefleet.engine.onnx.accuracy.loss_check import LossCheck
from enginefleet.engine.onnx.accuracy.metrics.tolerance import computes_in_fp16, default_tolerance
from enginefleet.engine.onnx.accuracy.quantization_error import QuantizedGraph, quantized_graph, reference_for
from enginefleet.engine.onnx.accuracy.reference import OnnxRuntimeSession
from enginefleet.engine.onnx.graph.loading import read_inlined
from enginefleet.engine.onnx.inputs.inline_samples import check_samples
from enginefleet.engine.onnx.inputs.sample_files import read_sample_file
from enginefleet.engine.onnx.inputs.sampler import Sampler
from enginefleet.engine.onnx.interface import describe_interface, published_decisions, stored_decisions
from enginefleet.engine.onnx.prepare import prepare, save_with_pairs
from enginefleet.engine.profiles.class_overrides import as_published
from enginefleet.engine.step import run_task
from enginefleet.engine.task import (
    MODEL_FILE,
    NETWORK_FILE,
    PLAN_FILE,
    VERIFIED_FILE,
    Network,
    Task,
    VerificationResult,
    stored_build,
)
from enginefleet.engine.triton.batching import check_preferred_batches
from enginefleet.engine.triton.config import CONFIG_FILE, render_config
from enginefleet.engine.triton.gpu_memory import GpuMemoryMeter
from enginefleet.engine.triton.profile_selection import cuda_graph_shapes, shapes_by_profile, timed_shapes
from enginefleet.engine.triton.repository import Launch, Repository
from enginefleet.engine.triton.request_size import largest_json_bytes
from enginefleet.engine.triton.server import ServedModel, TritonError, serve
from enginefleet.engine.triton.timing import Batches, averaged, measure

_MAX_TIMED_BYTES = 128 << 20  # of inputs and outputs in flight; the client and Triton each hold several copies


def verify(task: Task, directory: Path) -> None:
    (directory / VERIFIED_FILE).write_text(verify_plan(task, directory).model_dump_json(by_alias=True))


def verify_plan(task: Task, directory: Path) -> VerificationResult:
    """Raises unless the plan passes. Returns the repository, interface and measurements to publish."""
    assert task.engine is not None
    revision, validation, source = task.revision, task.revision.validation, task.graph
    network = Network.model_validate_json((task.engine / NETWORK_FILE).read_bytes())
    decisions = stored_decisions(task)
    check_samples(network.inputs, validation)
    from_file = read_sample_file(task.samples_file, network.inputs) if validation.samples_uri else []

    graph = read_inlined(source)
    sampler = Sampler(graph, network.inputs, validation.samples, from_file)
    tolerance = validation.max_relative_error or default_tolerance(graph, revision.engine)
    in_fp16, quantized = computes_in_fp16(graph, revision.engine), quantized_graph(source, graph)
    if is_quantized := revision.engine.precision in QUANTIZED:
        # The held-out rows get the user's limits. The other requests look for a broken engine, and so may be as far
        # off as the same pairs are on a CPU.
        (paired := directory / "paired").mkdir(exist_ok=True)
        quantized = QuantizedGraph(save_with_pairs(source, revision.engine, decisions, paired), is_from_recipe=True)
        tolerance = max(tolerance, default_tolerance(graph, revision.engine))
    comparator = OutputComparator(source, graph, tolerance, in_fp16=in_fp16, quantized=quantized)
    loss_check = LossCheck(graph, validation, sampler.samples, network.inputs, is_quantized=is_quantized)
    del graph
    reference = reference_for(source, None if is_quantized else quantized) if validation.compare_outputs else None

    @cache
    def rows_agree() -> bool:
        assert reference
        return reference.treats_rows_apart(sampler, cheapest_profile(decisions, decisions.profiles[0]))

    agree = rows_agree if reference else None
    interface = describe_interface(network, decisions, revision.triton, agree)
    reported = interface
    if published := published_decisions(task, directory):
        reported = as_published(interface, describe_interface(network, published, revision.triton, agree))
    if interface.joining and interface.joining.reason:
        print(f"Dynamic batching is off: {interface.joining.reason}")
    check_preferred_batches(interface.max_batch_size, revision.triton)
    by_profile = shapes_by_profile(interface, decisions.between, partial(_graph_takes, reference, sampler, interface))
    repository = Repository(
        texts={f"{task.model}/{CONFIG_FILE}": render_config(task.model, interface, revision.triton, by_profile)},
        engine_files={f"{task.model}/1/{PLAN_FILE}": PLAN_FILE},
        launch=Launch(largest_request_bytes=largest_json_bytes([interface])),
    )

    instances, memory_meter = revision.triton.instance_count, GpuMemoryMeter()
    dispatch = TritonDispatch(by_profile, cuda_graph_shapes(interface, revision.triton), instances)
    with serve(repository, task, directory) as client:
        model = ServedModel(client, task.model, interface)
        trace = partial(_trace, task, directory, comparator.max_quantization_error if quantized else tolerance)
        check = AccuracyCheck(
            model.infer, reference, sampler, comparator, decisions, interface, trace, TritonError, dispatch=dispatch
        )
        style = check.run()
        loss_check.run(model.infer, reference.run if reference else None, published or decisions)
        # Every class is timed at the published shapes, so that their speeds can be compared.
        usual = timed_shapes(reported, (published or decisions).between, revision.triton)
        timed = [sampler.at(shapes, style) for shapes in usual]
        speeds = _measure(model, interface, timed, instances, steady=task.steady)
        memory_meter.record_peak()

    # The check may have skipped the largest shapes or some instances, so the compiler's estimate counts too.
    expected = stored_build(task).gpu_bytes(instances)
    found = loss_check.added_to(check.measurements()).model_dump(exclude_none=True)
    measurements = speeds.replace(**found, memory_mib=memory_meter.needed_mib(expected))
    reported = reported.replace(comparisons=loss_check.descriptions(comparator.descriptions()))
    return VerificationResult(repository=repository, interface=reported, measurements=measurements)


def _measure(
    model: ServedModel, interface: Interface, timed: Sequence[Arrays], instances: int, *, steady: bool
) -> Measurements:
    """Times each of the requests. The shape and the curve are the first one's."""
    usual, timings = timed[0], []
    for inputs in reversed(timed):  # the curve comes last, since a batch that fails may break the server
        rows = len(next(iter(inputs.values()))) if interface.max_batch_size else 1
        batches = _batches(model, interface, inputs, rows, instances) if inputs is usual else None
        request = model.sender(inputs)
        timings.append(measure(request, model.compute_stats, rows, instances, steady=steady, batches=batches))
    measured = averaged(timings[::-1])
    shape = ", ".join(f"{name} {'x'.join(map(str, array.shape))}" for name, array in usual.items())
    return measured.replace(speed=measured.speed and with_shape(measured.speed, shape))


def _batches(model: ServedModel, interface: Interface, inputs: Arrays, rows: int, instances: int) -> Batches | None:
    """Returns the batches that rows like this request's form, as far as the host's memory safely holds them."""
    if not (interface.joining and interface.joining.enabled) or interface.max_batch_size < 2:
        return None
    size = sum(array.nbytes for array in (*inputs.values(), *model.infer(inputs).values()))
    most = max(min(interface.max_batch_size, _MAX_TIMED_BYTES * rows // max(size * instances, 1)), 1)
    return Batches(most, lambda count: model.sender(repeat_rows(inputs, count)))


def _graph_takes(reference: OnnxRuntimeSession | None, sampler: Sampler, interface: Interface, shapes: Shapes) -> bool:
    """Whether the original graph runs at these shapes.

    Without a reference to try, only a profile's `opt` shapes at another batch size are known to work.
    """
    if not reference:
        usual = (all(p[name].opt[1:] == shape[1:] for name, shape in shapes.items()) for p in interface.accepted_shapes)
        return bool(interface.max_batch_size) and any(usual)
    if interface.max_batch_size:
        shapes = {name: [1, *shape[1:]] for name, shape in shapes.items()}
    for _, inputs in sampler.attempts(shapes):
        with suppress(Failure):
            return bool(reference.run(inputs))
    return False


def _trace(task: Task, directory: Path, tolerance: float, inputs: Arrays, output: str) -> str:
    """Says where a wrong output began. The prepared graph is not stored with the plan, so it is prepared again."""
    source = task.graph
    if task.revision.engine.precision in QUANTIZED:  # every tensor after the first pair is off
        return ""
    with TemporaryDirectory(dir=directory) as scratch:
        try:
            prepare(source, task.revision.engine, Path(scratch), task.fixed_shapes)
            return first_wrong_tensor(source, Path(scratch, MODEL_FILE), inputs, output, tolerance)
        except Exception as error:  # the verdict stands without its explanation
            print(f"The wrong output could not be traced ({type(error).__name__})")
            return ""


if __name__ == "__main__":
    run_task(verify, TritonError)
