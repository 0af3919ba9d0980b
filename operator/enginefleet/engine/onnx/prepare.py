"""All that precedes the compiler: read a graph, decide, and write the graph that TensorRT is to parse."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import onnx

from enginefleet.api.interface import DYNAMIC, Tensor
from enginefleet.api.spec.build import EngineOptions
from enginefleet.diagnosis import FieldFailure
from enginefleet.engine.onnx.batching.row_independence import why_rows_mix
from enginefleet.engine.onnx.fp16.casts import insert_casts
from enginefleet.engine.onnx.fp16.keep_fp32 import kept_nodes
from enginefleet.engine.onnx.fp16.precision import MixedPrecision, choose_precision
from enginefleet.engine.onnx.graph.loading import graph_inputs
from enginefleet.engine.onnx.graph.nodes import in_execution_order
from enginefleet.engine.onnx.graph.normalize import drop_unused_constants, normalize
from enginefleet.engine.onnx.graph.opsets import with_supported_opset
from enginefleet.engine.onnx.graph.quantization import with_float_biases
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

Shapes = Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class GraphAnalysis:
    source: Path
    inputs: list[Tensor]
    model: onnx.ModelProto
    axes: InputAxes
    kept: set[str]
    """The nodes that `build.keepFp32` names."""


def prepare(source: Path, options: EngineOptions, directory: Path, fixed: Shapes | None = None) -> BuildDecisions:
    """Writes MODEL_FILE and its weights into `directory`. The result depends on nothing but these arguments."""
    with analyse(source, options, directory, fixed) as analysis:
        model, info = analysis.model, analysis.axes.info
        decisions, halved = decide(analysis, options), frozenset[str]()
        if options.precision == "fp16":
            activations = measure(analysis, decisions)
            precision = _precision(analysis, activations)
            halved = insert_casts(model, info, precision)
            decisions = decisions.replace(fp32_nodes=precision.fp32_nodes, loud_rows=activations.loud_rows)
        elif any(info.element_type(name) == onnx.TensorProto.FLOAT16 for name in info.types):
            decisions = decisions.replace(loud_rows=measure(analysis, decisions).loud_rows)
        save(model, directory / MODEL_FILE, halved)
    return decisions


def measure(analysis: GraphAnalysis, decisions: BuildDecisions) -> "Survey":
    from enginefleet.engine.onnx.fp16.calibration.activations import survey  # `validate` does without ONNX Runtime

    return survey(analysis.model, analysis.inputs, analysis.axes, decisions.profiles)


def _precision(analysis: GraphAnalysis, activations: "Survey") -> MixedPrecision:
    """From the rules and the measured ranges, and then from what that choice does to the outputs."""
    from enginefleet.engine.onnx.fp16.calibration.sensitivity import sensitive_nodes

    model, info, loud = analysis.model, analysis.axes.info, activations.near_overflow
    precision = choose_precision(model, info, analysis.kept, loud)
    sensitive = sensitive_nodes(model, precision, activations.typical) if activations.typical else set()
    return choose_precision(model, info, analysis.kept | sensitive, loud) if sensitive else precision


@contextmanager
def analyse(
    source: Path, options: EngineOptions, scratch: Path | None = None, fixed: Shapes | None = None
) -> Iterator[GraphAnalysis]:
    """`fixed` gives inputs narrower shapes than the graph does."""
    inputs = check_onnx_file(source)
    with TemporaryDirectory(dir=scratch) as temporary:
        written = load_structure(source, Path(temporary, "weights"))
        if fixed:
            _narrow(written, fixed)
            inputs = graph_inputs(written)
        nodes = [
            onnx.NodeProto(name=node.name, op_type=node.op_type, output=node.output)
            for node in in_execution_order(written.graph)
        ]
        model = normalize(with_supported_opset(written))
        check_nodes(model)
        with_float_biases(model, source.parent)
        with_scalars_as_vectors(model)
        drop_unused_constants(model)
        axes = find_axes(model, infer_types(model), inputs)
        yield GraphAnalysis(source, inputs, model, axes, kept_nodes(nodes, model, options.keep_fp32))


def _narrow(model: onnx.ModelProto, fixed: Shapes) -> None:
    for value in model.graph.input:
        for axis, size in zip(value.type.tensor_type.shape.dim, fixed.get(value.name, ()), strict=False):
            if size != DYNAMIC:
                axis.dim_value = size


def decide(analysis: GraphAnalysis, options: EngineOptions) -> BuildDecisions:
    """The profiles, and whether rows mix."""
    model, inputs = analysis.model, analysis.inputs
    written, probe = profiles_from_spec(inputs, options), ShapeProbe(analysis.source, model, inputs)

    def on(axes: InputAxes) -> BuildDecisions:
        deriver = ProfileDeriver(axes, inputs, options, probe)
        profiles = [deriver.complete(profile, index) for index, profile in enumerate(written)]
        return BuildDecisions(
            profiles=profiles,
            derived_inputs=[tensor.name for tensor in inputs if any(tensor.name not in given for given in written)],
            between=[shapes for profile in profiles for shapes in deriver.between(profile)],
            why_rows_mix=why_rows_mix(model, axes),
        )

    try:
        decisions = on(analysis.axes)
    except FieldFailure as failure:
        try:  # axes may share a name by mistake
            decisions = on(find_axes(model, analysis.axes.info.types, inputs, trust_names=False))
        except FieldFailure:
            raise failure from None
    check_batch_limit(decisions.profiles, options.max_batch_size)
    return decisions
