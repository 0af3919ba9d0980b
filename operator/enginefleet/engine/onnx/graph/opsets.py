"""Converts a graph to an opset that ONNX Runtime reads. The `onnx` package, and so exporters, are often one ahead."""

from contextlib import suppress

import onnx
import onnx.inliner
import onnx.version_converter

from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.onnx.graph.loading import inlined
from enginefleet.engine.onnx.graph.nodes import all_nodes, describe_nodes, operator, opset_of, schema_of
from enginefleet.engine.onnx.graph.operator_support import plugin_nodes

# The newest versions that the ONNX Runtime in constraints.txt reads.
NEWEST_OPSET, NEWEST_IR = 28, 14
CONVERSION_ERRORS = (
    RuntimeError,
    onnx.checker.ValidationError,
    onnx.shape_inference.InferenceError,
    onnx.version_converter.ConvertError,
)


def is_too_new(model: onnx.ModelProto) -> bool:
    return opset_of(model) > NEWEST_OPSET or model.ir_version > NEWEST_IR


def with_supported_opset(model: onnx.ModelProto) -> onnx.ModelProto:
    """Returns the model in NEWEST_OPSET or an older opset. It may change and return the given object."""
    model.ir_version = min(model.ir_version, NEWEST_IR)
    if (opset := opset_of(model)) <= NEWEST_OPSET or plugin_nodes(model):  # no opset lets ONNX Runtime run a plugin
        return model
    with suppress(*CONVERSION_ERRORS):
        model = inlined(model)
        return onnx.version_converter.convert_version(model, NEWEST_OPSET)
    try:
        return onnx.version_converter.convert_version(_with_new_operators_expanded(model), NEWEST_OPSET)
    except CONVERSION_ERRORS as error:
        message = (
            f"the graph has opset {opset}, but ONNX Runtime, which checks every engine, reads up to {NEWEST_OPSET}."
            f" {_why_not_convertible(model, error)}: export it with opset {NEWEST_OPSET} or lower"
        )
        raise Failure(Reason.UNSUPPORTED_OPERATOR, message) from error


def _with_new_operators_expanded(model: onnx.ModelProto) -> onnx.ModelProto:
    """Replaces each newer operator by its function body, where ONNX defines one."""
    schemas = (schema_of(node, opset_of(model)) for node in all_nodes(model))
    newer = {("", schema.name) for schema in schemas if schema and schema.since_version > NEWEST_OPSET}
    typed = onnx.shape_inference.infer_shapes(model)  # a definition may depend on the operands' types
    return onnx.inliner.inline_selected_functions(typed, sorted(newer), inline_schema_functions=True)


def _why_not_convertible(model: onnx.ModelProto, error: Exception) -> str:
    def is_new(name: str) -> bool:
        return onnx.defs.has(name) and not onnx.defs.has(name, NEWEST_OPSET)

    if nodes := describe_nodes(node for node in all_nodes(model) if is_new(operator(node))):
        return f"Opset {NEWEST_OPSET} has no {nodes}"
    if opset_of(model) > (known := onnx.defs.onnx_opset_version()):
        return f"Only opsets up to {known} can be converted"
    return f"It cannot be converted ({str(error).rpartition('failed: ')[2].strip()})"
