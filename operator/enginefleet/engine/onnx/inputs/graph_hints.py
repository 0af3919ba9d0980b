"""Finds what a graph first does with each input, which often says more about the input than its name does."""

import math
from collections import defaultdict
from collections.abc import Iterator, Set
from contextlib import suppress

import onnx

from enginefleet.engine.onnx.graph.nodes import attribute, constants_of, in_execution_order, subgraphs
from enginefleet.engine.onnx.graph.operator_families import DATA_MOVEMENT, family

MAX_PIXEL = 255

_KEEP_VALUES = DATA_MOVEMENT - {"Gather", "GatherElements", "Split"} | {"Cast"}
# Exporters wrap negative ids and clamp large ones, and some models keep several ids in one input.
_KEEP_IDS = DATA_MOVEMENT | family("Abs Cast Clip Concat Max Min Mod Where")
_SMALL = 64  # the number of values up to which a constant may be a shape


class InputUsage:
    """The first uses of a graph's inputs. The model need not be normalized, so it may have Constant nodes."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._model, self._nodes = model, list(in_execution_order(model.graph))
        self._constants = constants_of(model)
        self._constants |= {n.output[0]: n.attribute[0].t for n in self._nodes if _is_constant_tensor(n)}
        self._readers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        for node in self._nodes:
            for name in node.input:
                self._readers[name].append(node)
        self._shapes = self._constant_shapes()

    def table_rows(self, node: onnx.NodeProto) -> int | None:
        """Returns the number of rows that a Gather from weights can pick, however those were reshaped or scaled."""
        if node.op_type != "Gather" or not (shape := self._shapes.get(node.input[0])):
            return None
        return shape[attribute(node, "axis", 0) % len(shape)] or None

    def lookups(self, name: str) -> list[onnx.NodeProto]:
        """Returns the Gather nodes that use this input's values as row indices of a table."""
        return [node for node, index in self._reached(name, _KEEP_IDS) if index == 1 and self.table_rows(node)]

    def smallest_table(self, name: str) -> int | None:
        return min(filter(None, map(self.table_rows, self.lookups(name))), default=None)

    def is_scaled_as_pixels(self, name: str) -> bool:
        """Whether the graph first divides the input by 255, or by half of that."""
        for node, index in self._reached(name, _KEEP_VALUES):
            if index or node.op_type not in ("Div", "Mul") or (by := self._constants.get(node.input[1])) is None:
                continue
            if math.prod(by.dims) == 1 and by.data_type == by.FLOAT and by.data_location != by.EXTERNAL:
                value, divisors = onnx.numpy_helper.to_array(by).item(), (MAX_PIXEL, MAX_PIXEL / 2)
                if any(math.isclose(value, d if node.op_type == "Div" else 1 / d, rel_tol=1e-3) for d in divisors):
                    return True
        return False

    def is_filtered_as_sound(self, name: str) -> bool:
        """Whether the input goes into an STFT, or into a one-dimensional convolution of one channel."""
        for node, index in self._reached(name, _KEEP_VALUES | {"Pad"}):
            kernel = self._shapes.get(node.input[1], []) if node.op_type == "Conv" else []
            if not index and (node.op_type == "STFT" or (len(kernel) == 3 and kernel[1] == 1)):
                return True
        return False

    def _reached(self, name: str, through: Set[str]) -> Iterator[tuple[onnx.NodeProto, int]]:
        """Yields each node that gets the input's values through these operators, with the index of its input."""
        pending, seen = [name], {name}
        while pending:
            for node in self._readers[alias := pending.pop()]:
                index = list(node.input).index(alias)
                yield node, index
                is_data = (
                    index > 0 if node.op_type == "Where" else not index or node.op_type in ("Concat", "Max", "Min")
                )
                if node.op_type in through and is_data:
                    pending += [output for output in node.output if output not in seen]
                    seen.update(node.output)

    def _constant_shapes(self) -> dict[str, list[int]]:
        """Returns the shapes of the weights and of all that is computed from them alone, without large values."""
        shapes = {name: list(tensor.dims) for name, tensor in self._constants.items()}
        known, graph = {"", *shapes}, onnx.GraphProto()
        for node in self._nodes:
            if known.issuperset(node.input) and not (subgraphs(node) or _is_constant_tensor(node)):
                graph.node.append(node)
                known.update(node.output)
        for name in sorted({name for node in graph.node for name in node.input} & shapes.keys()):
            tensor = self._constants[name]
            if math.prod(tensor.dims) <= _SMALL and tensor.data_location != tensor.EXTERNAL:
                graph.initializer.append(tensor)
                graph.initializer[-1].name = name
            else:
                graph.input.append(onnx.helper.make_tensor_value_info(name, tensor.data_type, tensor.dims))
        with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            part = onnx.ModelProto(graph=graph, ir_version=8, opset_import=self._model.opset_import)
            for value in onnx.shape_inference.infer_shapes(part, data_prop=True).graph.value_info:
                shapes[value.name] = [axis.dim_value for axis in value.type.tensor_type.shape.dim]
        return shapes


def _is_constant_tensor(node: onnx.NodeProto) -> bool:
    return node.op_type == "Constant" and bool(node.attribute) and node.attribute[0].HasField("t")
