"""Prepares an ONNX model for the compiler: analyses it, chooses profiles and precision, and writes the new graph."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import onnx

from enginefleet.api.interface import DYNAMIC, Tensor
from enginefleet.api.spec.build import EngineOptions
from enginefleet.diagnosis import FieldFailure
from enginefleet.engine.arrays import Shapes
from enginefleet.engine.onnx.batching.row_independence import why_rows_mix
from enginefleet.engine.onnx.fp16.casts import with_casts
from enginefleet.engine.onnx.fp16.keep_fp32 import kept_nodes
from enginefleet.engine.onnx.fp16.precision import MixedPrecision, choose_precision
from enginefleet.engine.onnx.graph.loading import graph_inputs
from enginefleet.engine.onnx.graph.nodes import in_execution_order
from enginefleet.engine.onnx.graph.normalize import normalize
from enginefleet.engine.onnx.graph.opsets import with_supported_opset
from enginefleet.engine.onnx.graph.quantized_biases import with_float_biases
from enginefleet.engine.onnx.graph.scalars import with_scalars_as_vectors
from enginefleet.engine.onnx.graph.validity import check_nodes
from enginefleet.engine.onnx.graph.weights import load_structure, save
from enginefleet.engine.onnx.model_check import check_onnx_file
from enginefleet.engine.onnx.profiles.derive import ProfileDeriver
from enginefleet.engine.onnx.profiles.probe import ShapeProbe
from enginefleet.engine.onnx.shapes.axes import InputAxes, find_axes
from enginefleet.engine.onnx.shapes.inference import infer_types
from enginefleet.engine.profiles.from_spec import check_batch_limit, profiles_from_spec
from enginefleet.engine.task import MODEL_FILE, BuildDecisions

if TYPE_CHECKING:
    from enginefleet.engine.onnx.fp16.calibration.activations import Activations


@dataclass(frozen=True)
class GraphAnalysis:
    """A normalized graph with its inferred shapes."""

    source: Path
    inputs: list[Tensor]
    model: onnx.ModelProto
    axes: InputAxes
    keep_fp32: set[str]
    """The keys of the nodes that `build.keepFp32` matches."""


def prepare(source: Path, options: EngineOptions, directory: Path, fixed: Shapes | None = None) -> BuildDecisions:
    """Writes MODEL_FILE and its weights into `directory`, and returns what was decided.

    The result depends only on the arguments, so every node prepares a model alike.
    """
    with analyse(source, options, directory, fixed) as analysis:
        model, info = analysis.model, analysis.axes.info
        decisions, halved = decide(analysis, options), frozenset[str]()
        if options.precision == "fp16":
            activations = measure(analysis, decisions)
            precision = _calibrated_precision(analysis, activations)
            model, halved = with_casts(model, info, precision)
            decisions = decisions.replace(fp32_nodes=precision.fp32_nodes, loud_rows=activations.outlier_rows)
        elif any(info.element_type(name) == onnx.TensorProto.FLOAT16 for name in info.types):
            decisions = decisions.replace(loud_rows=measure(analysis, decisions).outlier_rows)
        save(model, directory / MODEL_FILE, halved)
    return decisions


def measure(analysis: GraphAnalysis, decisions: BuildDecisions) -> "Activations":
    """Runs the graph in FP32 on generated inputs, to find the values that come close to FP16's limit."""
    # Imported late, because `validate` works without ONNX Runtime.
    from enginefleet.engine.onnx.fp16.calibration.activations import measure_activations

    return measure_activations(analysis.model, analysis.inputs, analysis.axes, decisions.profiles)


def _calibrated_precision(analysis: GraphAnalysis, activations: "Activations") -> MixedPrecision:
    """Chooses FP16 nodes by the rules and measured ranges, then drops those whose rounding harms the outputs."""
    from enginefleet.engine.onnx.fp16.calibration.sensitivity import sensitive_nodes

    model, info, near_overflow = analysis.model, analysis.axes.info, activations.near_overflow
    precision = choose_precision(model, info, analysis.keep_fp32, near_overflow)
    sensitive = sensitive_nodes(model, precision, activations.typical) if activations.typical else set()
    return choose_precision(model, info, analysis.keep_fp32 | sensitive, near_overflow) if sensitive else precision


@contextmanager
def analyse(
    source: Path, options: EngineOptions, scratch: Path | None = None, fixed: Shapes | None = None
) -> Iterator[GraphAnalysis]:
    """Checks, loads and normalizes a model, and infers its shapes. Its weights are readable until the context ends.

    `fixed` sets dynamic axes of the inputs to fixed sizes.
    """
    inputs = check_onnx_file(source)
    with TemporaryDirectory(dir=scratch) as temporary:
        model = load_structure(source, Path(temporary, "weights"))
        if fixed:
            _fix_input_shapes(model, fixed)
            inputs = graph_inputs(model)
        original_nodes = [
            onnx.NodeProto(name=node.name, op_type=node.op_type, output=node.output)
            for node in in_execution_order(model.graph)
        ]
        model = normalize(with_supported_opset(model))
        check_nodes(model)
        model = with_scalars_as_vectors(with_float_biases(model, source.parent))
        axes = find_axes(model, infer_types(model), inputs)
        yield GraphAnalysis(source, inputs, model, axes, kept_nodes(original_nodes, model, options.keep_fp32))


def _fix_input_shapes(model: onnx.ModelProto, fixed: Shapes) -> None:
    for value in model.graph.input:
        for axis, size in zip(value.type.tensor_type.shape.dim, fixed.get(value.name, ()), strict=False):
            if size != DYNAMIC:
                axis.dim_value = size


def decide(analysis: GraphAnalysis, options: EngineOptions) -> BuildDecisions:
    """Completes the optimization profiles, and finds out whether the rows of a batch affect each other."""
    model, inputs = analysis.model, analysis.inputs
    from_spec, probe = profiles_from_spec(inputs, options), ShapeProbe(analysis.source, model, inputs)

    def decide_with(axes: InputAxes) -> BuildDecisions:
        deriver = ProfileDeriver(axes, inputs, options, probe)
        profiles = [deriver.complete(profile, index) for index, profile in enumerate(from_spec)]
        return BuildDecisions(
            profiles=profiles,
            derived_inputs=[tensor.name for tensor in inputs if any(tensor.name not in given for given in from_spec)],
            between=[shapes for profile in profiles for shapes in deriver.between(profile)],
            why_rows_mix=why_rows_mix(model, axes),
        )

    try:
        decisions = decide_with(analysis.axes)
    except FieldFailure as failure:
        try:  # the exporter may have given unrelated axes one name
            decisions = decide_with(find_axes(model, analysis.axes.info.types, inputs, trust_names=False))
        except FieldFailure:
            raise failure from None
    check_batch_limit(decisions.profiles, options.max_batch_size)
    return decisions
