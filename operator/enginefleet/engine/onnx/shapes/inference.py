"""Infers each tensor's symbolic shape, and each node's constraints on the inputs' axes, in one pass over a graph."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np
import onnx

from enginefleet.engine.onnx.graph.nodes import all_graphs, all_nodes, constants_of, opset_of, schema_of
from enginefleet.engine.onnx.inputs.name_hints import InputKind, guess_input_kind
from enginefleet.engine.onnx.shapes.info import MAX_PROPAGATED_VALUES, GraphInfo, NotInferableError, OpView, Shape
from enginefleet.engine.onnx.shapes.rules import SHAPE_RULES
from enginefleet.engine.onnx.shapes.symbolic import Formula, Size, symbols_of, unknown
from enginefleet.engine.onnx.shapes.value_propagation import choose, upper_bound_of, value_of

# A rule raises these when it gets a formula where it needs a number, or an invalid node. Its result is then unknown.
INFERENCE_ERRORS = (NotInferableError, ArithmeticError, LookupError, TypeError, ValueError)
_ONNX_ERRORS = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError, ValueError)


def infer_types(model: onnx.ModelProto) -> dict[str, onnx.TypeProto]:
    """Returns each tensor's type, as ONNX infers it.

    It first removes the exporter's `value_info` from the model, which often holds the sizes of the one run that was
    traced. Only that of custom operators' outputs is kept, since ONNX cannot infer those.
    """
    opset = opset_of(model)
    custom = {name for node in all_nodes(model) if not schema_of(node, opset) for name in node.output}
    for graph in all_graphs(model.graph):
        kept = onnx.GraphProto(value_info=[value for value in graph.value_info if value.name in custom])
        graph.ClearField("value_info")
        graph.value_info.extend(kept.value_info)
    with suppress(*_ONNX_ERRORS):
        model = onnx.shape_inference.infer_shapes(model)
    graphs = list(all_graphs(model.graph))
    types = {value.name: value.type for graph in graphs for value in (*graph.value_info, *graph.input, *graph.output)}
    return types | {
        name: onnx.helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
        for name, tensor in constants_of(model).items()
    }


def infer_shapes(model: onnx.ModelProto, types: dict[str, onnx.TypeProto], inputs: Mapping[str, Shape]) -> GraphInfo:
    """Propagates the given input shapes, which may be symbolic, through the graph."""
    info = GraphInfo(opset_of(model), types, constants_of(model))
    info.shapes = {name: tuple(tensor.dims) for name, tensor in info.constants.items()} | dict(inputs)
    for name, shape in inputs.items():
        if guess_input_kind(name) is InputKind.MASK or info.element_type(name) == onnx.TensorProto.BOOL:
            info.upper_bounds[name] = 1
        elif guess_input_kind(name) is InputKind.POSITIONS and symbols_of(*shape[1:]):
            info.upper_bounds[name] = shape[-1] - 1
    _walk(model.graph, info)
    return info


def possible_branches(op: OpView) -> list[onnx.GraphProto]:
    """Returns the branches of an If that may run: both, unless its condition is a known constant."""
    both = [op.attribute("then_branch"), op.attribute("else_branch")]
    with suppress(*INFERENCE_ERRORS):
        if not isinstance(condition := op.value().item(), Formula):
            return [both[not condition]]
    return both


def carried_count(op: OpView) -> int:
    """Returns how many inputs of a Loop or Scan are not scanned. Loop's trip count and condition are among them."""
    return len(op.inputs) - int(op.attribute("num_scan_inputs", 0))


def _walk(graph: onnx.GraphProto, info: GraphInfo) -> None:
    for node in graph.node:
        op = OpView(node, info)
        shapes: Sequence[Shape | None] = []
        rule = _CONTROL_RULES.get(op.operator) or SHAPE_RULES.get(op.operator)
        with suppress(*INFERENCE_ERRORS):
            shapes = rule(op) if rule else []
        for name, shape in zip(node.output, shapes or _infer_with_onnx(op), strict=False):
            if shape is not None:
                info.shapes[name] = shape
        with suppress(*INFERENCE_ERRORS):
            shape = info.shapes[node.output[0]]
            if not symbols_of(*shape) and math.prod(shape) <= MAX_PROPAGATED_VALUES:
                info.values[node.output[0]] = np.array(value_of(op, shape), object).reshape(shape)
        with suppress(*INFERENCE_ERRORS):
            info.upper_bounds[node.output[0]] = upper_bound_of(op)


def _infer_with_onnx(op: OpView) -> list[Shape | None]:
    """Infers a node's output shapes with ONNX's own rules, which see each formula as a named dimension."""
    info, names = op.info, [name for name in op.inputs if name]
    formulas = {repr(size): size for name in names for size in info.shapes.get(name, ()) if isinstance(size, Formula)}
    found: dict[str, onnx.TypeProto] = {}
    if schema := schema_of(op.node, info.opset):
        with suppress(*INFERENCE_ERRORS, *_ONNX_ERRORS):
            types = {name: _as_type(info, name) for name in names}
            data = {name: _as_tensor(info, name) for name in names if _is_number(info, name)}
            opsets = [onnx.helper.make_opsetid("", info.opset)]
            found = onnx.shape_inference.infer_node_outputs(schema, op.node, types, data, opset_imports=opsets)
    results = [found.get(name, info.types.get(name, onnx.TypeProto())).tensor_type for name in op.node.output]
    return [
        tuple(d.dim_value or formulas.get(d.dim_param) or unknown() for d in result.shape.dim)
        if result.HasField("shape")
        else None
        for result in results
    ]


def _as_type(info: GraphInfo, name: str) -> onnx.TypeProto:
    shape = [repr(size) if isinstance(size, Formula) else int(size) for size in info.shapes[name]]
    return onnx.helper.make_tensor_type_proto(info.element_type(name), shape)


def _is_number(info: GraphInfo, name: str) -> bool:
    return (value := info.value(name)) is not None and not symbols_of(*value.flat)


def _as_tensor(info: GraphInfo, name: str) -> onnx.TensorProto:
    return onnx.numpy_helper.from_array(
        info.values[name].astype(onnx.helper.tensor_dtype_to_np_dtype(info.element_type(name)))
    )


def _if(op: OpView) -> list[Shape | None]:
    info, possible = op.info, possible_branches(op)
    condition, constraints = info.value(op.inputs[0]), info.constraints
    if condition is not None and len(possible) > 1:
        info.constraints = {}  # the shapes choose the branch, so its constraints need not always hold
    for branch in possible:
        _walk(branch, info)
    info.constraints = constraints

    def either(a: Size, b: Size) -> Size:
        return a if a == b else unknown() if condition is None else choose(condition.item(), a, b)

    shapes: list[Shape | None] = []
    for name, first, last in zip(op.node.output, possible[0].output, possible[-1].output, strict=True):
        a, b = info.shapes.get(first.name), info.shapes.get(last.name)
        shapes.append(tuple(map(either, a, b)) if a is not None and b is not None and len(a) == len(b) else None)
        if len(possible) == 1 and first.name in info.values:
            info.values[name] = info.values[first.name]
    return shapes


def _loop(op: OpView) -> list[Shape | None]:
    info, body, count = op.info, op.attribute("body"), carried_count(op)
    entering: list[Shape] = [(), ()] if op.operator == "Loop" else []
    skipped = len(entering)  # Loop's body takes a counter and a condition, and gives a condition
    entering += map(op.shape, range(skipped, count))
    trips = info.value(op.inputs[0]) if skipped else None
    iterations, slices = trips.item() if trips is not None and symbols_of(trips.item()) else unknown(), []
    for index in range(count, len(op.inputs)):
        shape = list(op.shape(index))
        iterations = op.require_equal(iterations, shape.pop(scan_axis(op, "input", index - count)))
        slices.append(tuple(shape))
    results = [value.name for value in body.output][skipped // 2 :]
    _walk_body(body, [*entering, *slices], info)
    stable = [
        tuple(a if a == b else unknown() for a, b in zip(shape, info.shapes[name], strict=True))
        for shape, name in zip(entering[skipped:], results, strict=False)
    ]
    if stable != entering[skipped:]:
        _walk_body(body, [*entering[:skipped], *stable, *slices], info)
    shapes: list[Shape | None] = [*stable]
    for index, name in enumerate(results[len(stable) :]):
        axis = scan_axis(op, "output", index) % (len(info.shapes[name]) + 1)
        shapes.append((*info.shapes[name][:axis], iterations, *info.shapes[name][axis:]))
    return shapes


def scan_axis(op: OpView, side: str, index: int) -> int:
    """Returns the axis along which a Scan slices an input or stacks an output. `side` is "input" or "output"."""
    axes = op.attribute(f"scan_{side}_axes")
    return int(axes[index]) if axes else 0


def _walk_body(body: onnx.GraphProto, shapes: Sequence[Shape], info: GraphInfo) -> None:
    info.shapes.update(zip((value.name for value in body.input), shapes, strict=True))
    _walk(body, info)


_CONTROL_RULES = {"If": _if, "Loop": _loop, "Scan": _loop}
