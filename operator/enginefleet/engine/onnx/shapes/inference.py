"""Walk a graph once, and work out each tensor's shape and what each node demands of the inputs' axes."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np
import onnx

from enginefleet.engine.onnx.graph.nodes import all_graphs, all_nodes
from enginefleet.engine.onnx.graph.normalize import constants_of, opset_of, schema_of
from enginefleet.engine.onnx.inputs.name_hints import InputKind, guess_input_kind
from enginefleet.engine.onnx.shapes.info import MAX_PROPAGATED_VALUES, GraphInfo, NotInferableError, OpView, Shape
from enginefleet.engine.onnx.shapes.rules import SHAPE_RULES
from enginefleet.engine.onnx.shapes.symbolic import Formula, Size, symbols_of, unknown
from enginefleet.engine.onnx.shapes.value_propagation import choose, upper_bound_of, value_of

# A rule meets formulas where it needs numbers, and graphs that are wrong. Either way, its result is not known.
INFERENCE_ERRORS = (NotInferableError, ArithmeticError, LookupError, TypeError, ValueError)
_REFUSED = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError, ValueError)


def infer_types(model: onnx.ModelProto) -> dict[str, onnx.TypeProto]:
    """Drops the exporter's notes on inner tensors, which often hold the sizes of the one run that it traced."""
    opset = opset_of(model)
    foreign = {name for node in all_nodes(model) if not schema_of(node, opset) for name in node.output}
    for graph in all_graphs(model.graph):
        notes = onnx.GraphProto(value_info=[value for value in graph.value_info if value.name in foreign])
        graph.ClearField("value_info")
        graph.value_info.extend(notes.value_info)
    with suppress(*_REFUSED):
        model = onnx.shape_inference.infer_shapes(model)
    graphs = list(all_graphs(model.graph))
    types = {value.name: value.type for graph in graphs for value in (*graph.value_info, *graph.input, *graph.output)}
    return types | {
        name: onnx.helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
        for name, tensor in constants_of(model).items()
    }


def infer_shapes(model: onnx.ModelProto, types: dict[str, onnx.TypeProto], inputs: Mapping[str, Shape]) -> GraphInfo:
    facts = GraphInfo(opset_of(model), types, constants_of(model))
    facts.shapes = {name: tuple(tensor.dims) for name, tensor in facts.constants.items()} | dict(inputs)
    for name, shape in inputs.items():
        if guess_input_kind(name) is InputKind.MASK or facts.element_type(name) == onnx.TensorProto.BOOL:
            facts.tops[name] = 1
        elif guess_input_kind(name) is InputKind.POSITIONS and symbols_of(*shape[1:]):
            facts.tops[name] = shape[-1] - 1
    _walk(model.graph, facts)
    return facts


def possible_branches(step: OpView) -> list[onnx.GraphProto]:
    """Those of an If that may run."""
    both = [step.attribute("then_branch"), step.attribute("else_branch")]
    with suppress(*INFERENCE_ERRORS):
        if not isinstance(condition := step.value().item(), Formula):
            return [both[not condition]]
    return both


def carried_count(step: OpView) -> int:
    """How many of a loop's inputs pass from one round to the next. Loop's first two count among them."""
    return len(step.inputs) - int(step.attribute("num_scan_inputs", 0))


def _walk(graph: onnx.GraphProto, facts: GraphInfo) -> None:
    for node in graph.node:
        step = OpView(node, facts)
        shapes: Sequence[Shape | None] = []
        rule = _CONTROL_RULES.get(step.operator) or SHAPE_RULES.get(step.operator)
        with suppress(*INFERENCE_ERRORS):
            shapes = rule(step) if rule else []
        for name, shape in zip(node.output, shapes or _inferred(step), strict=False):
            if shape is not None:
                facts.shapes[name] = shape
        with suppress(*INFERENCE_ERRORS):
            shape = facts.shapes[node.output[0]]
            if not symbols_of(*shape) and math.prod(shape) <= MAX_PROPAGATED_VALUES:
                facts.values[node.output[0]] = np.array(value_of(step, shape), object).reshape(shape)
        with suppress(*INFERENCE_ERRORS):
            facts.tops[node.output[0]] = upper_bound_of(step)


def _inferred(step: OpView) -> list[Shape | None]:
    """By ONNX's own inference, to which a formula is just a name."""
    facts, names = step.facts, [name for name in step.inputs if name]
    formulas = {repr(size): size for name in names for size in facts.shapes.get(name, ()) if isinstance(size, Formula)}
    found: dict[str, onnx.TypeProto] = {}
    if schema := schema_of(step.node, facts.opset):
        with suppress(*INFERENCE_ERRORS, *_REFUSED):
            types = {name: _as_type(facts, name) for name in names}
            data = {name: _as_tensor(facts, name) for name in names if _is_number(facts, name)}
            opsets = [onnx.helper.make_opsetid("", facts.opset)]
            found = onnx.shape_inference.infer_node_outputs(schema, step.node, types, data, opset_imports=opsets)
    results = [found.get(name, facts.types.get(name, onnx.TypeProto())).tensor_type for name in step.node.output]
    return [
        tuple(d.dim_value or formulas.get(d.dim_param) or unknown() for d in result.shape.dim)
        if result.HasField("shape")
        else None
        for result in results
    ]


def _as_type(facts: GraphInfo, name: str) -> onnx.TypeProto:
    shape = [repr(size) if isinstance(size, Formula) else int(size) for size in facts.shapes[name]]
    return onnx.helper.make_tensor_type_proto(facts.element_type(name), shape)


def _is_number(facts: GraphInfo, name: str) -> bool:
    return (value := facts.value(name)) is not None and not symbols_of(*value.flat)


def _as_tensor(facts: GraphInfo, name: str) -> onnx.TensorProto:
    return onnx.numpy_helper.from_array(
        facts.values[name].astype(onnx.helper.tensor_dtype_to_np_dtype(facts.element_type(name)))
    )


def _if(step: OpView) -> list[Shape | None]:
    facts, possible = step.facts, possible_branches(step)
    condition, demands = facts.value(step.inputs[0]), facts.demands
    if condition is not None and len(possible) > 1:
        facts.demands = {}  # the shapes choose the branch, so what one demands need not always hold
    for branch in possible:
        _walk(branch, facts)
    facts.demands = demands

    def either(a: Size, b: Size) -> Size:
        return a if a == b else unknown() if condition is None else choose(condition.item(), a, b)

    shapes: list[Shape | None] = []
    for name, first, last in zip(step.node.output, possible[0].output, possible[-1].output, strict=True):
        a, b = facts.shapes.get(first.name), facts.shapes.get(last.name)
        shapes.append(tuple(map(either, a, b)) if a is not None and b is not None and len(a) == len(b) else None)
        if len(possible) == 1 and first.name in facts.values:
            facts.values[name] = facts.values[first.name]
    return shapes


def _loop(step: OpView) -> list[Shape | None]:
    facts, body, count = step.facts, step.attribute("body"), carried_count(step)
    entering: list[Shape] = [(), ()] if step.operator == "Loop" else []
    skipped = len(entering)  # Loop's body takes a counter and a condition, and gives a condition
    entering += map(step.shape, range(skipped, count))
    trips = facts.value(step.inputs[0]) if skipped else None
    rounds, slices = trips.item() if trips is not None and symbols_of(trips.item()) else unknown(), []
    for index in range(count, len(step.inputs)):
        shape = list(step.shape(index))
        rounds = step.same(rounds, shape.pop(scan_axis(step, "input", index - count)))
        slices.append(tuple(shape))
    results = [value.name for value in body.output][skipped // 2 :]
    _enter(body, [*entering, *slices], facts)
    steady = [
        tuple(a if a == b else unknown() for a, b in zip(shape, facts.shapes[name], strict=True))
        for shape, name in zip(entering[skipped:], results, strict=False)
    ]
    if steady != entering[skipped:]:
        _enter(body, [*entering[:skipped], *steady, *slices], facts)
    shapes: list[Shape | None] = [*steady]
    for index, name in enumerate(results[len(steady) :]):
        axis = scan_axis(step, "output", index) % (len(facts.shapes[name]) + 1)
        shapes.append((*facts.shapes[name][:axis], rounds, *facts.shapes[name][axis:]))
    return shapes


def scan_axis(step: OpView, side: str, index: int) -> int:
    axes = step.attribute(f"scan_{side}_axes")
    return int(axes[index]) if axes else 0


def _enter(body: onnx.GraphProto, shapes: Sequence[Shape], facts: GraphInfo) -> None:
    facts.shapes.update(zip((value.name for value in body.input), shapes, strict=True))
    _walk(body, facts)


_CONTROL_RULES = {"If": _if, "Loop": _loop, "Scan": _loop}
