"""Prepares an ONNX model for the compiler: analyses it, chooses profiles and precision, and writes the new graph."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import onnx

from enginefleet.api.calibration import Recipe
from enginefleet.api.interface import DYNAMIC, Tensor
from enginefleet.api.spec.build import QUANTIZED, EngineOptions
from enginefleet.diagnosis import Failure, FieldFailure, Reason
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
from enginefleet.engine.onnx.qdq.layers import Layer, find_layers, with_opset_for_pairs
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


def prepare(
    source: Path, options: EngineOptions, directory: Path, fixed: Shapes | None = None, recipe: Recipe | None = None
) -> BuildDecisions:
    """Writes MODEL_FILE and its weights into `directory`, and returns what was decided.

    The result depends only on the arguments, so every node prepares a model alike. INT8 and FP8 need a `recipe`.
    """
    ranges = _ranges(recipe, options.precision) if options.precision in QUANTIZED else None
    with analyse(source, options, directory, fixed) as analysis:
        model, info = analysis.model, analysis.axes.info
        decisions, halved = decide(analysis, options), frozenset[str]()
        if options.converts_to_fp16:
            analysis = for_pairs(analysis) if ranges else analysis
            activations = measure(analysis, decisions)
            precision = calibrated_precision(analysis, activations)
            layers = find_layers(analysis.model) if ranges else []
            model, halved = with_casts(analysis.model, analysis.axes.info, precision)
            decisions = decisions.replace(fp32_nodes=precision.fp32_nodes, loud_rows=activations.outlier_rows)
            if ranges:
                allowed = [may_be_quantized(layer, analysis, precision) for layer in layers]
                decisions = decisions.replace(ranges=_only(ranges, allowed))
                _write_pairs(model, layers, options, decisions, in_fp16=True)
        elif any(info.element_type(name) == onnx.TensorProto.FLOAT16 for name in info.types):
            decisions = decisions.replace(loud_rows=measure(analysis, decisions).outlier_rows)
        save(model, directory / MODEL_FILE, halved)
    return decisions


def save_with_pairs(source: Path, options: EngineOptions, decisions: BuildDecisions, directory: Path) -> Path:
    """Writes the graph with an engine's pairs but without its conversion to FP16, and returns the file."""
    with analyse(source, options, directory) as analysis:
        model = with_opset_for_pairs(analysis.model)
        _write_pairs(model, find_layers(model), options, decisions, in_fp16=False)
        save(model, directory / MODEL_FILE)
    return directory / MODEL_FILE


def for_pairs(analysis: GraphAnalysis) -> GraphAnalysis:
    """Returns the analysis of the graph in an opset in which it can be quantized."""
    model = with_opset_for_pairs(analysis.model)
    return replace(analysis, model=model, axes=find_axes(model, infer_types(model), analysis.inputs))


def may_be_quantized(layer: Layer, analysis: GraphAnalysis, precision: MixedPrecision) -> bool:
    """Whether the layer computes in FP16. One that needs FP32 would fare still worse in eight bits."""
    was_fp16 = layer.stored.data_type == onnx.TensorProto.FLOAT16 and layer.key not in analysis.keep_fp32
    return was_fp16 or layer.key in precision.half_inputs


def _ranges(recipe: Recipe | None, precision: str | None) -> list[float]:
    if recipe and recipe.problem:
        raise Failure(Reason(recipe.problem.reason), recipe.problem.message)
    if not (recipe and any(recipe.ranges)):
        raise Failure(Reason.UNSUPPORTED_QUANTIZATION, f"the model has not been calibrated for {precision}")
    return recipe.ranges


def _only(ranges: list[float], allowed: list[bool]) -> list[float]:
    """Leaves out the layers that need FP32, which can be more at a GPU class's own shapes than in the calibration."""
    if len(ranges) != len(allowed):
        message = f"the calibration is for {len(ranges)} layers with weights, but the graph has {len(allowed)}"
        raise Failure(Reason.UNSUPPORTED_QUANTIZATION, message)
    return [extent * is_allowed for extent, is_allowed in zip(ranges, allowed, strict=True)]


def _write_pairs(
    model: onnx.ModelProto, layers: list[Layer], options: EngineOptions, decisions: BuildDecisions, *, in_fp16: bool
) -> None:
    from enginefleet.engine.onnx.qdq.pairs import PairWriter

    PairWriter(layers).write(model, str(options.precision), decisions.ranges, in_fp16=in_fp16)


def measure(analysis: GraphAnalysis, decisions: BuildDecisions) -> "Activations":
    """Runs the graph in FP32 on generated inputs, to find the values that come close to FP16's limit."""
    # Imported late, because `validate` works without ONNX Runtime.
    from enginefleet.engine.onnx.fp16.calibration.activations import measure_activations

    return measure_activations(analysis.model, analysis.inputs, analysis.axes, decisions.profiles)


def calibrated_precision(analysis: GraphAnalysis, activations: "Activations") -> MixedPrecision:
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
