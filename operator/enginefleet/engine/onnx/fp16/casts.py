"""Put the precision into the graph, where strongly typed builds expect it."""

from collections import ChainMap

import onnx

from enginefleet.engine.onnx.fp16.operands import may_be_computed
from enginefleet.engine.onnx.fp16.precision import SHAPE_READERS, MixedPrecision
from enginefleet.engine.onnx.graph.nodes import key_of, subgraphs
from enginefleet.engine.onnx.graph.normalize import Names, drop_unused_constants, replace_nodes
from enginefleet.engine.onnx.shapes.info import GraphInfo

_FLOAT, _HALF = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16


def insert_casts(model: onnx.ModelProto, info: GraphInfo, precision: MixedPrecision) -> frozenset[str]:
    """A tensor keeps its name, in the type in which it is made. Every graph keeps its input and output types.

    Returns the constants that are to be stored in FP16.
    """
    caster = _Caster(model, info, precision)
    caster.convert(model.graph, ChainMap())
    model.graph.initializer.extend(caster.copies.values())
    drop_unused_constants(model)
    return precision.half_constants | {tensor.name for tensor in caster.copies.values()}


class _Caster:
    def __init__(self, model: onnx.ModelProto, info: GraphInfo, precision: MixedPrecision) -> None:
        self._info, self._precision, self._names = info, precision, Names(model.graph)
        self._halves = set(precision.half_constants)
        self.copies: dict[str, onnx.TensorProto] = {}
        """Of the FP32 constants that an FP16 node must get without a cast."""

    def convert(self, graph: onnx.GraphProto, casts: ChainMap[str, str]) -> None:
        """`casts` has each tensor's copy in the other type, where this graph can see one."""
        outputs = {value.name for value in graph.output}
        nodes: list[onnx.NodeProto] = []
        for node in graph.node:
            half_inputs = self._precision.half_inputs.get(key_of(node), ())
            for index, name in enumerate(node.input):
                if (index in half_inputs) == (name in self._halves) or node.op_type in SHAPE_READERS:
                    continue
                if index in half_inputs and name in self._info.constants and not may_be_computed(node, index):
                    node.input[index] = self._half_copy(name)
                else:
                    node.input[index] = self._other(name, casts, nodes)
            for body in subgraphs(node):
                self.convert(body, casts.new_child())
            nodes.append(node)
            for index, name in enumerate(node.output if half_inputs else ()):
                if name in outputs and self._info.element_type(name) == _FLOAT:
                    node.output[index] = casts[name] = self._names.like(f"{name}/fp16")
                    nodes.append(_cast(casts[name], name, _FLOAT))
                elif self._info.element_type(name) == _FLOAT:
                    self._halves.add(name)
        for value in graph.output:
            if value.name in self._halves:  # a branch hands on what was made outside it
                value.name = self._other(value.name, casts, nodes)
        replace_nodes(graph, nodes)

    def _half_copy(self, name: str) -> str:
        if name not in self.copies:
            self.copies[name] = onnx.TensorProto()
            self.copies[name].CopyFrom(self._info.constants[name])
            self.copies[name].name = self._names.like(f"{name}/fp16")
        return self.copies[name].name

    def _other(self, name: str, casts: ChainMap[str, str], nodes: list[onnx.NodeProto]) -> str:
        if name not in casts:
            kind, suffix = (_FLOAT, "fp32") if name in self._halves else (_HALF, "fp16")
            casts[name] = self._names.like(f"{name}/{suffix}")
            nodes.append(_cast(name, casts[name], kind))
        return casts[name]


def _cast(source: str, target: str, kind: int) -> onnx.NodeProto:
    return onnx.helper.make_node("Cast", [source], [target], f"{target}/Cast", to=kind)
