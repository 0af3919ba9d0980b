"""Inserts the Cast nodes that make a graph compute in mixed precision. A strongly typed build follows them."""

from collections import ChainMap

import onnx
import onnx_ir as ir

from enginefleet.engine.onnx.fp16.operands import may_be_computed
from enginefleet.engine.onnx.fp16.precision import SHAPE_READERS, MixedPrecision
from enginefleet.engine.onnx.graph.rewriting import UniqueNames, add_initializer, insert_cast, new_node, to_ir, to_proto
from enginefleet.engine.onnx.shapes.info import GraphInfo

_FLOAT, _HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16


def with_casts(
    model: onnx.ModelProto, info: GraphInfo, precision: MixedPrecision
) -> tuple[onnx.ModelProto, frozenset[str]]:
    """Returns the converted model, and the names of the initializers that are to be stored in FP16.

    A tensor keeps its name, in the type in which it is made. Every graph keeps its input and output types.
    """
    edited = to_ir(model)
    inserter = _CastInserter(edited, info, precision)
    inserter.convert(edited.graph, ChainMap())
    converted = to_proto(edited)
    return converted, precision.half_constants | {str(copy.name) for copy in inserter.half_copies.values()}


class _CastInserter:
    def __init__(self, model: ir.Model, info: GraphInfo, precision: MixedPrecision) -> None:
        self._main, self._info, self._precision = model.graph, info, precision
        self._names = UniqueNames(model)
        self._half_tensors = set(precision.half_constants)
        self.half_copies: dict[ir.Value, ir.Value] = {}
        """A copy of each FP32 initializer that an FP16 node must get without a cast."""

    def convert(self, graph: ir.Graph, casts: ChainMap[ir.Value, ir.Value]) -> None:
        """Converts a graph and its subgraphs. `casts` maps a tensor to its cast, where this graph can see one."""
        for node in list(graph):
            key = next((value.name for value in node.outputs if value.name), "")
            half_inputs = self._precision.half_inputs.get(key, ())
            for index, value in enumerate(() if node.op_type in SHAPE_READERS else node.inputs):
                if value is None or (index in half_inputs) == (value.name in self._half_tensors):
                    continue
                if index in half_inputs and value.is_initializer() and not may_be_computed(node.op_type, index):
                    node.replace_input_with(index, self._half_copy(value))
                else:
                    node.replace_input_with(index, self._cast(value, graph, node, casts))
            for attribute in node.attributes.values():
                if attribute.type == ir.AttributeType.GRAPH:
                    self.convert(attribute.as_graph(), casts.new_child())
            if half_inputs:
                self._convert_outputs(node, casts)

    def _convert_outputs(self, node: ir.Node, casts: ChainMap[ir.Value, ir.Value]) -> None:
        for value in reversed(node.outputs):
            if self._info.element_type(name := str(value.name)) != _FLOAT:
                continue
            if value.is_graph_output():
                casts[insert_cast(value, _FLOAT, self._names.like(f"{name}/fp16"), f"{name}/Cast")] = value
            else:
                self._half_tensors.add(name)

    def _half_copy(self, weight: ir.Value) -> ir.Value:
        if weight not in self.half_copies:
            assert weight.const_value is not None
            name = self._names.like(f"{weight.name}/fp16")
            self.half_copies[weight] = add_initializer(self._main, name, weight.const_value)
        return self.half_copies[weight]

    def _cast(self, value: ir.Value, graph: ir.Graph, reader: ir.Node, casts: ChainMap[ir.Value, ir.Value]) -> ir.Value:
        if value not in casts:
            kind, suffix = (_FLOAT, "fp32") if value.name in self._half_tensors else (_HALF, "fp16")
            name = self._names.like(f"{value.name}/{suffix}")
            graph.insert_before(reader, cast := new_node("Cast", [value], name, f"{name}/Cast", to=kind))
            casts[value] = cast.outputs[0]
        return casts[value]
