"""Runs the accuracy check on a CPU, with a second ONNX file in the engine's place, for `enginefleet compare`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnxruntime

from enginefleet.api.interface import DYNAMIC, Measurements, Tensor
from enginefleet.api.model import ModelSpec
from enginefleet.api.spec.build import QUANTIZED
from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.arrays import Arrays, shapes_of
from enginefleet.engine.onnx.accuracy.check import AccuracyCheck, cheapest_profile
from enginefleet.engine.onnx.accuracy.comparator import OutputComparator
from enginefleet.engine.onnx.accuracy.error_origin import ON_THE_CPU_IT_IS_RIGHT, first_wrong_tensor, round_every_result
from enginefleet.engine.onnx.accuracy.loss_check import LossCheck
from enginefleet.engine.onnx.accuracy.metrics.tolerance import computes_in_fp16, default_tolerance
from enginefleet.engine.onnx.accuracy.output_stats import OutputStats
from enginefleet.engine.onnx.accuracy.quantization_error import QuantizedGraph, quantized_graph, reference_for
from enginefleet.engine.onnx.accuracy.reference import OnnxRuntimeSession
from enginefleet.engine.onnx.graph.loading import check_external_data, graph_inputs, read_inlined
from enginefleet.engine.onnx.graph.upcast import has_type
from enginefleet.engine.onnx.inputs.inline_samples import check_samples
from enginefleet.engine.onnx.inputs.sample_files import numpy_type, read_sample_file
from enginefleet.engine.onnx.inputs.sampler import Sampler
from enginefleet.engine.onnx.interface import describe_interface
from enginefleet.engine.onnx.model_check import check_onnx_file
from enginefleet.engine.onnx.prepare import analyse, decide, measure
from enginefleet.engine.task import Network

_FATAL = 4


@dataclass(frozen=True)
class FileComparison:
    """The result of comparing two files. `outputs` and `descriptions` are by output name."""

    measurements: Measurements
    outputs: dict[str, OutputStats]
    descriptions: dict[str, str]
    failures: list[Failure]
    warnings: list[str]


class RequestError(Failure):
    """The second file fails on a request that the original answers."""


def compare_files(original: Path, other: Path, spec: ModelSpec, samples: Path | None) -> FileComparison:
    """Checks `other` as if it were an engine of `original`. Raises only if the two cannot be compared at all."""
    onnxruntime.set_default_logger_severity(_FATAL)  # what matters comes back as an exception
    with _naming_file(original):
        inputs, graph = check_onnx_file(original), read_inlined(original)
    with _naming_file(other):
        other_graph = read_inlined(other)
        check_external_data(other_graph, other.parent)
        warnings = _check_interface(inputs, graph, other_graph) + _why_not_built(other)
        in_fp16, quantized = has_type(other_graph, onnx.TensorProto.FLOAT16), quantized_graph(other, other_graph)
        engine = FileAsEngine(other, [value.name for value in graph.graph.output], in_fp16)
    check_samples(inputs, spec.validation)
    from_file = read_sample_file(samples, inputs, f"the file {samples}") if samples else []
    sampler = Sampler(graph, inputs, spec.validation.samples, from_file)
    with _naming_file(original), analyse(original, spec.build) as analysis:
        reference = _load(lambda: reference_for(original, quantized_graph(original, graph)))
        decisions = decide(analysis, spec.build)
        if in_fp16:
            decisions = decisions.replace(loud_rows=measure(analysis, decisions).outlier_rows)

    # Under int8, fp8 or auto, a quantized file is judged as a recipe's engine is, and any other file as it is.
    is_calibrated = spec.build.precision in (*QUANTIZED, "auto")
    options = spec.build.replace(precision=None) if is_calibrated else spec.build
    usual = max(default_tolerance(model, options) for model in (graph, other_graph))
    tolerance = spec.validation.max_relative_error or usual
    if as_recipe := bool(is_calibrated and quantized):
        quantized, tolerance = QuantizedGraph(other, is_from_recipe=True), max(tolerance, usual)
    loss_check = LossCheck(graph, spec.validation, sampler.samples, inputs, is_quantized=as_recipe)
    in_fp16 = in_fp16 or computes_in_fp16(graph, options)
    comparator = OutputComparator(original, graph, tolerance, in_fp16=in_fp16, quantized=quantized)
    outputs = [Tensor(name=value.name, datatype="", shape=[DYNAMIC]) for value in graph.graph.output]
    interface = describe_interface(
        Network(inputs=inputs, outputs=outputs),
        decisions,
        spec.triton,
        lambda: reference.treats_rows_apart(sampler, cheapest_profile(decisions, decisions.profiles[0])),
    )

    def trace(request: Arrays, output: str) -> str:
        """Matches tensors by name, which is meaningful only for an FP16 copy of the same graph."""
        if in_fp16 and not quantized:
            with suppress(Exception):  # the verdict stands without its explanation
                found = first_wrong_tensor(original, other, request, output, tolerance)
                return "" if found == ON_THE_CPU_IT_IS_RIGHT else found
        return ""

    failures: dict[str, Failure] = {}
    check = AccuracyCheck(
        engine.infer, reference, sampler, comparator, decisions, interface, trace, RequestError, failures
    )
    try:
        check.run(takes_any_shape=True)
        loss_check.run(engine.infer, reference.run, decisions)
    except Failure as failure:
        if failure.reason is not Reason.ACCURACY_LOSS:
            raise
        failures[""] = failure
    for name, fault in loss_check.faults.items():
        comparator.stats[name].fault = comparator.stats[name].fault or fault
    descriptions = loss_check.descriptions(comparator.descriptions())
    return FileComparison(
        loss_check.added_to(check.measurements()), comparator.stats, descriptions, [*failures.values()], warnings
    )


class FileAsEngine:
    """A file on ONNX Runtime, with FP16 results rounded as a GPU would round them."""

    def __init__(self, path: Path, outputs: Sequence[str], in_fp16: bool, called: str | None = None) -> None:
        """`called` is how a message refers to the file, by default by its path."""
        self._name, self._outputs, edited = called or path, outputs, None
        if in_fp16:
            round_every_result(edited := read_inlined(path))
        self._reference = _load(lambda: OnnxRuntimeSession(path, edited, optimize=not in_fp16))

    def infer(self, inputs: Arrays) -> Arrays:
        try:
            answer = self._reference.run(inputs)
        except Failure as failure:
            cause = " ".join(str(failure.__cause__).split())
            message = f"{self._name} fails on inputs of shapes {shapes_of(inputs)}, which the original takes: {cause}"
            raise RequestError(Reason.ACCURACY_LOSS, message) from None
        return {name: answer[name] for name in self._outputs}


def _load(load: Callable[[], OnnxRuntimeSession]) -> OnnxRuntimeSession:
    """Loads a session. A failure omits the usual advice to turn the comparison off, which is of no use here."""
    try:
        return load()
    except Failure as failure:
        cause = " ".join(str(failure.__cause__ or failure.message).split())
        raise Failure(Reason.INVALID_GRAPH, f"ONNX Runtime cannot load it: {cause}") from None


@contextmanager
def _naming_file(path: Path) -> Iterator[None]:
    try:
        yield
    except Failure as failure:
        raise Failure(failure.reason, f"{path}: {failure.message}") from None


def _check_interface(inputs: Sequence[Tensor], original: onnx.ModelProto, other: onnx.ModelProto) -> list[str]:
    """Raises unless `other` takes the original's requests and has its outputs. Returns warnings for the rest."""
    ours, theirs = {t.name: t for t in inputs}, {t.name: t for t in graph_inputs(other)}
    if ours.keys() != theirs.keys():
        raise Failure(Reason.INVALID_GRAPH, f"its inputs are {list(theirs)}, but the original's are {list(ours)}")
    wanted, given = ([value.name for value in model.graph.output] for model in (original, other))
    if not set(wanted) <= set(given):
        raise Failure(Reason.INVALID_GRAPH, f"its outputs are {given}, but the original's are {wanted}")
    notes = [f"The original has no output {name!r}, so it was not compared" for name in given if name not in wanted]
    for name, own in ours.items():
        its = theirs[name]
        sizes = zip(own.shape, its.shape, strict=False)
        if len(own.shape) != len(its.shape) or any(a != b and DYNAMIC not in (a, b) for a, b in sizes):
            message = f"its input {name!r} has the shape {its.shape}, but the original's has {own.shape}"
            raise Failure(Reason.INVALID_GRAPH, message)
        if own.datatype != its.datatype:
            difference = f"input {name!r} is {its.datatype}, but the original's is {own.datatype}"
            if numpy_type(own).kind != numpy_type(its).kind:
                raise Failure(Reason.INVALID_GRAPH, f"its {difference}")
            notes.append(f"Its {difference}, so clients would have to change")
    return notes


def _why_not_built(path: Path) -> list[str]:
    """Returns a warning if a cluster would refuse to build this file."""
    try:
        check_onnx_file(path)
    except Failure as failure:
        if failure.reason is Reason.CORRUPT_ONNX:
            raise
        return [f"A cluster would not build {path}. {failure.reason.value}: {failure.message}"]
    return []
