"""Finds the inputs' independent dynamic axes, expresses the other axes in terms of them, and classifies each."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import reduce
from operator import or_

import onnx

from enginefleet.api.interface import DYNAMIC, Tensor
from enginefleet.engine.onnx.graph.nodes import attribute, in_execution_order, operator
from enginefleet.engine.onnx.inputs.name_hints import SOUNDS, InputKind, guess_input_kind, suggests
from enginefleet.engine.onnx.shapes.inference import infer_shapes
from enginefleet.engine.onnx.shapes.info import Constraint, GraphInfo, Shape
from enginefleet.engine.onnx.shapes.symbolic import Size, least, name_of, substitute, symbol, symbols_of, terms_of

_MAX_ROUNDS = 4
_BATCH = re.compile(r"batch|^(n|b|bs)$", re.IGNORECASE)
_LENGTH = re.compile(r"seq|len|time|token|frame|sample|step|height|width|^t$", re.IGNORECASE)
_SIDE = re.compile(r"height|width|^(h|w)$", re.IGNORECASE)
_PAST = re.compile(r"past|cache", re.IGNORECASE)


class AxisKind(Enum):
    """What a dynamic axis stands for. The value is its default min, opt and max size.

    An axis that has several kinds in different inputs gets the one that is listed first.
    """

    BATCH = (1, 4, 8)
    PAST = (0, 128, 512)
    IMAGE_SIDE = (32, 224, 640)
    VOLUME_SIDE = (8, 32, 64)
    SOUND = (1600, 16000, 160000)
    SPECTRUM = (1, 500, 3000)
    LENGTH = (1, 128, 512)


@dataclass(frozen=True)
class InputAxes:
    """The inputs' shapes, with the shape inference that follows from them."""

    shapes: dict[str, Shape]
    """Each input's shape, in terms of the independent axes."""
    kinds: dict[str, AxisKind]
    """The kind of each independent axis."""
    info: GraphInfo


def find_axes(
    model: onnx.ModelProto, types: dict[str, onnx.TypeProto], inputs: Sequence[Tensor], *, trust_names: bool = True
) -> InputAxes:
    """Infers the graph's shapes repeatedly, each time eliminating the axes that its constraints tie to others.

    With `trust_names`, axes that have the same name in the file are taken to be equal.
    """
    labels = {value.name: [dim.dim_param for dim in value.type.tensor_type.shape.dim] for value in model.graph.input}
    cache_axes = _cache_axes(model, inputs)
    kinds = {
        (tensor.name, axis): _guess_kind(tensor, labels[tensor.name], axis, (tensor.name, axis) in cache_axes)
        for tensor in inputs
        for axis, size in enumerate(tensor.shape)
        if size == DYNAMIC
    }
    names = {
        place: _usable_label(labels[place[0]][place[1]], trust_names) or f"{place[0]}[{place[1]}]" for place in kinds
    }
    never_empty = {names[place] for place, kind in kinds.items() if kind is not AxisKind.PAST}
    symbols = {name: symbol(name, int(name in never_empty)) for name in names.values()}
    symbols |= {name: total for name in symbols if (total := _sum_in_label(name, symbols))}
    shapes = {
        t.name: tuple(symbols[names[t.name, axis]] if size == DYNAMIC else size for axis, size in enumerate(t.shape))
        for t in inputs
    }
    info = infer_shapes(model, types, shapes)
    batches = {names[place] for place, kind in kinds.items() if kind is AxisKind.BATCH}
    for _ in range(_MAX_ROUNDS):
        if not (dependent := _dependent_axes(list(info.constraints), batches)):
            break
        shapes = {name: tuple(substitute(size, dependent) for size in shape) for name, shape in shapes.items()}
        info = infer_shapes(model, types, shapes)

    free = {name: AxisKind.LENGTH for shape in shapes.values() for size in shape for name in sorted(symbols_of(size))}
    for (tensor, axis), kind in kinds.items():
        if (name := name_of(shapes[tensor][axis])) and not (kind is AxisKind.PAST and name in never_empty):
            free[name] = min(free[name], kind, key=list(AxisKind).index)
    return InputAxes(shapes, free, info)


def _usable_label(label: str, trust_names: bool) -> str | None:
    """Returns an axis's name, unless it is a placeholder that some exporters give to every axis."""
    return label if trust_names and re.search(r"[^\W\d]", label) and label.lower() not in ("none", "unk") else None


def _sum_in_label(label: str, symbols: Mapping[str, Size]) -> Size | None:
    """Returns the sum that a name such as `past_length + length` stands for, if its terms are axes too."""
    parts = [part.strip() for part in label.split("+")]
    return sum(symbols[part] for part in parts) if len(parts) > 1 and set(parts) <= symbols.keys() else None


def _guess_kind(tensor: Tensor, labels: Sequence[str], axis: int, is_cache: bool) -> AxisKind:
    label, rank = labels[axis], len(tensor.shape)
    is_signal = tensor.datatype not in ("INT64", "BOOL")
    is_sound = guess_input_kind(tensor.name, rank) in SOUNDS or suggests(label, InputKind.SOUND)
    is_sound = is_sound and is_signal and not _LENGTH.search(tensor.name)
    is_sound = is_sound and axis == rank - 1 and all(size in (1, 2, DYNAMIC) for size in tensor.shape)
    leads = axis == 0 and not (is_sound or _LENGTH.search(label) or any(map(_BATCH.search, labels)))
    if leads or "batch" in label.lower() or (axis == 0 and _BATCH.search(label)):
        return AxisKind.BATCH
    if is_sound:
        return AxisKind.SOUND
    if is_cache or (_PAST.search(label or tensor.name) and "+" not in label):
        return AxisKind.PAST
    sides, has_colours = tensor.shape[1:].count(DYNAMIC), not {1, 3}.isdisjoint(tensor.shape[:2] + tensor.shape[-1:])
    if rank == 5 and sides > 2:
        return AxisKind.VOLUME_SIDE
    if guess_input_kind(tensor.name, rank) is InputKind.SPECTRUM:
        return AxisKind.SPECTRUM
    if _SIDE.search(label) or (is_signal and rank >= 4 and (sides > 1 or has_colours)):
        return AxisKind.IMAGE_SIDE
    return AxisKind.IMAGE_SIDE if is_signal and rank == 3 and sides > 1 and has_colours else AxisKind.LENGTH


def _cache_axes(model: onnx.ModelProto, inputs: Sequence[Tensor]) -> set[tuple[str, int]]:
    """Returns the axes along which the graph appends to an input what it computed from another, as to a KV cache."""
    ranks = {tensor.name: len(tensor.shape) for tensor in inputs}
    sources = {name: 1 << index for index, name in enumerate(ranks)}  # a bit for each input
    places = set()
    for node in in_execution_order(model.graph):
        is_pair = operator(node) == "Concat" and len(node.input) == 2 and node.input[0] in ranks
        if is_pair and sources.get(node.input[1], 0) & ~sources[node.input[0]]:
            places.add((node.input[0], attribute(node, "axis", 0) % ranks[node.input[0]]))
        sources.update(dict.fromkeys(node.output, reduce(or_, (sources.get(name, 0) for name in node.input), 0)))
    return places


def _dependent_axes(constraints: list[Constraint], batches: set[str]) -> dict[str, Size]:
    """Returns a formula for each axis that follows from others.

    An axis that only has to be long enough, such as a mask's, gets exactly that length.
    """
    dependent: dict[str, Size] = {}
    for constraint in sorted(constraints, key=lambda constraint: not constraint.is_equality):
        left, right = substitute(constraint.left, dependent), substitute(constraint.right, dependent)
        is_between_lengths = symbols_of(left) and batches.isdisjoint(symbols_of(left, right))
        if not (constraint.is_equality or is_between_lengths):
            continue
        found = [
            solution for solution in _solutions(left - right) if constraint.is_equality or solution[0] == name_of(right)
        ]
        if found:
            name, size = max(found, key=lambda solution: least(solution[1]))
            dependent = {other: substitute(value, {name: size}) for other, value in dependent.items()} | {name: size}
    return dependent


def _solutions(zero: Size) -> Iterator[tuple[str, Size]]:
    """Yields each way to solve `zero == 0` for one axis, as a formula that grows with the other axes."""
    for term, factor in terms_of(zero):
        if len(term) == 1 and abs(factor) == 1 and (name := term[0].key) in term[0].symbols:
            size = symbol(name) - zero * factor
            grows = all(factor > 0 for term, factor in terms_of(size) if term)
            if name not in symbols_of(size) and grows and (symbols_of(size) or size > 0):
                yield name, size
