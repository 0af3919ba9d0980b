"""Gives the output shapes of the operators that compute new sizes or constrain their inputs' sizes.

ONNX's own inference only passes symbolic sizes through unchanged, which is enough for the other operators.
"""

import math
from collections.abc import Callable

from enginefleet.engine.onnx.graph.operator_families import BROADCASTING, NORMS, POINTWISE, POOLS, RECURRENT, SOFTMAXES
from enginefleet.engine.onnx.shapes.info import NotInferableError, OpView, Shape
from enginefleet.engine.onnx.shapes.symbolic import (
    Formula,
    Size,
    divide,
    divide_up,
    floor,
    larger,
    least,
    smaller,
    unknown,
)
from enginefleet.engine.onnx.shapes.value_propagation import choose, is_below

_TO_THE_END = 2**24  # exporters write "slice to the end" as any large number


def _with_size(shape: Shape, axis: int, size: Size) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _shape_input(op: OpView, index: int) -> list[Size]:
    """Returns the values of an input that holds a shape. If they depend on data, only their number is known."""
    if op.info.value(op.inputs[index]) is not None:
        return list(op.value(index).flat)
    return [unknown() for _ in range(min(op.shape(index)[0], 64))]


def _norm(op: OpView) -> list[Shape]:
    shape = op.shape()
    if op.operator in ("LayerNormalization", "RMSNormalization"):
        return [op.broadcast(shape, op.shape(1))]
    if op.operator in ("BatchNormalization", "InstanceNormalization"):
        return [_with_size(shape, 1, op.require_equal(shape[1], op.shape(1)[0]))]
    return [shape]


def _matmul(op: OpView) -> list[Shape]:
    a, b = op.shapes()
    op.require_equal(a[-1], b[-2] if len(b) > 1 else b[0])
    return [(*op.broadcast(a[:-2], b[:-2]), *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))]


def _gemm(op: OpView) -> list[Shape]:
    a, b = (op.shape(index)[:: -1 if op.attribute(flag) else 1] for index, flag in enumerate(("transA", "transB")))
    op.require_equal(a[1], b[0])
    return [op.broadcast((a[0], b[1]), op.shape(2) if op.has(2) else ())]


def _einsum(op: OpView) -> list[Shape]:
    operands, arrow, result = op.attribute("equation").decode().replace(" ", "").replace("...", ".").partition("->")
    sizes: dict[str, Shape] = {}
    for letters, shape in zip(operands.split(","), op.shapes(), strict=True):
        spare, axis = len(shape) - len(letters), 0
        for letter in letters:
            width = 1 + spare if letter == "." else 1
            sizes[letter] = op.broadcast(sizes.get(letter, ()), shape[axis : axis + width])
            axis += width
    kept = result if arrow else sorted(letter for letter in sizes if letter == "." or operands.count(letter) == 1)
    return [tuple(size for letter in kept for size in sizes[letter])]


def _conv_or_pool(op: OpView) -> list[Shape]:
    batch, channels, *lengths = op.shape()
    count, groups, kernel = len(lengths), op.attribute("group", 1), op.attribute("kernel_shape")
    is_transposed = op.operator == "ConvTranspose"
    if op.operator not in POOLS:
        first, second, *kernel = op.shape(1)
        op.require_equal(channels, first if is_transposed else second * groups)
        channels = second * groups if is_transposed else first
    strides, dilations = (op.attribute(name, [1] * count) for name in ("strides", "dilations"))
    pads, sizes = op.attribute("pads", [0] * 2 * count), []
    for axis, (length, stride) in enumerate(zip(lengths, strides, strict=True)):
        overhang = (kernel[axis] - 1) * dilations[axis] + 1 - pads[axis] - pads[axis + count]
        if op.attribute("auto_pad", b"").startswith(b"SAME"):
            size = length * stride if is_transposed else divide_up(length, stride)
        elif is_transposed:
            size = (length - 1) * stride + overhang + op.attribute("output_padding", [0] * count)[axis]
        else:
            size = (divide_up if op.attribute("ceil_mode") else divide)(length - overhang, stride) + 1
        op.require_at_most(1, size)
        sizes.append(size)
    return [(batch, channels, *op.attribute("output_shape", sizes)[-count:])] * 2


def _recurrent(op: OpView) -> list[Shape]:
    batch_axis = 0 if op.attribute("layout") else 1
    shape, (directions, _, width), hidden = op.shape(), op.shape(1), op.shape(2)[2]
    op.require_equal(shape[2], width)
    batch, time = shape[batch_axis], shape[1 - batch_axis]
    state = (directions, batch, hidden) if batch_axis else (batch, directions, hidden)
    for index in filter(op.has, (5, 6)):
        for given, needed in zip(op.shape(index), state, strict=True):
            op.require_equal(given, needed)
    return [(time, *state) if batch_axis else (batch, time, directions, hidden), state, state]


def _concat(op: OpView) -> list[Shape]:
    axis, (result, *others) = op.axis(), op.shapes()
    for shape in others:
        pairs = enumerate(zip(result, shape, strict=True))
        result = tuple(a + b if index == axis else op.require_equal(a, b) for index, (a, b) in pairs)
    if all(shape[axis:] == (1,) for shape in op.shapes()):
        op.info.columns[op.node.output[0]] = op.inputs
    return [result]


def _split(op: OpView) -> list[Shape]:
    shape, axis, count = op.shape(), op.axis(), len(op.node.output)
    parts = op.attribute_or_input("split", 1)
    if not parts:
        part = divide_up(shape[axis], count)
        parts = [part] * (count - 1) + [shape[axis] - part * (count - 1) if op.attribute("num_outputs") else part]
        op.require_at_most(1, parts[-1])
    op.require_equal(sum(parts), shape[axis])
    return [_with_size(shape, axis, part) for part in parts]


def _slice(op: OpView) -> list[Shape]:
    shape, starts, ends = op.shape(), op.attribute_or_input("starts", 1), op.attribute_or_input("ends", 2)
    axes, strides = (
        op.attribute_or_input("axes", 3, range(len(starts))),
        op.attribute_or_input("steps", 4, [1] * len(starts)),
    )
    for axis, start, end, stride in zip(axes, starts, ends, strides, strict=True):
        length = shape[axis]
        low, high = (0, length) if stride > 0 else (-1, length - 1)
        span = _clamped_index(end, length, low, high) - _clamped_index(start, length, low, high)
        size = divide_up(span if stride > 0 else -span, abs(stride))
        op.require_at_most(0, size)
        shape = _with_size(shape, axis % len(shape), size if isinstance(size, Formula) else max(size, 0))
    return [shape]


def _clamped_index(index: Size, length: Size, low: Size, high: Size) -> Size:
    if not isinstance(index, Formula) and abs(index) >= _TO_THE_END:
        return high if index > 0 else low
    from_the_end = larger(length + index, low) if least(index) < 0 else low
    return choose(is_below(index, 0), from_the_end, smaller(index, high))


def _reshape(op: OpView) -> list[Shape]:
    wanted, given = _shape_input(op, 1), list(op.shape())
    if not op.attribute("allowzero"):
        wanted = [given[axis] if size == 0 else size for axis, size in enumerate(wanted)]
    stated = []
    for size in wanted:
        if size in given:
            given.remove(size)
        elif size != -1:
            stated.append(size)
    total, part = math.prod(given), math.prod(stated)
    rest = divide(total, part) if -1 in wanted else 1
    op.require_equal(total, part * rest)
    return [tuple(rest if size == -1 else size for size in wanted)]


def _flatten(op: OpView) -> list[Shape]:
    shape, axis = op.shape(), op.attribute("axis", 1)
    return [(math.prod(shape[:axis]), math.prod(shape[axis:]))]


def _squeeze(op: OpView) -> list[Shape]:
    shape, axes = op.shape(), op.attribute_or_input("axes", 1)
    if not axes and any(isinstance(size, Formula) for size in shape):
        raise NotInferableError  # the rank depends on the request
    dropped = [axis % len(shape) for axis in axes] if axes else [axis for axis, size in enumerate(shape) if size == 1]
    for axis in dropped:
        op.require_equal(shape[axis], 1)
    return [tuple(size for axis, size in enumerate(shape) if axis not in dropped)]


def _unsqueeze(op: OpView) -> list[Shape]:
    shape, axes = list(op.shape()), op.attribute_or_input("axes", 1)
    for axis in sorted(axis % (len(shape) + len(axes)) for axis in axes):
        shape.insert(axis, 1)
    return [tuple(shape)]


def _gather(op: OpView) -> list[Shape]:
    shape, axis = op.shape(), op.axis()
    if (bound := op.info.upper_bounds.get(op.inputs[1])) is not None:
        op.require_at_most(bound + 1, shape[axis])
    elif (indices := op.info.value(op.inputs[1])) is not None:
        for index in indices.flat:
            op.require_at_most(index + 1 if isinstance(index, Formula) or index >= 0 else -index, shape[axis])
    return [(*shape[:axis], *op.shape(1), *shape[axis + 1 :])]


def _gather_nd(op: OpView) -> list[Shape]:
    (shape, indices), skipped = op.shapes(), op.attribute("batch_dims", 0)
    for size, column in zip(shape[skipped:], op.info.columns.get(op.inputs[1], ()), strict=False):
        if column in op.info.upper_bounds:
            op.require_at_most(op.info.upper_bounds[column] + 1, size)
    return [(*indices[:-1], *shape[skipped + indices[-1] :])]


def _pad(op: OpView) -> list[Shape]:
    shape, pads = list(op.shape()), op.attribute_or_input("pads", 1)
    axes = op.attribute_or_input("axes", 3, range(len(shape)))
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        if op.attribute("mode") == b"reflect":
            op.require_at_most(larger(before, after) + 1, shape[axis])
        shape[axis] += before + after
    return [tuple(shape)]


def _resize(op: OpView) -> list[Shape]:
    shape = list(op.shape())
    axes = op.attribute("axes", range(len(shape)))
    if op.attribute("keep_aspect_ratio_policy", b"stretch") != b"stretch":
        raise NotInferableError
    if op.has(3):
        sizes = _shape_input(op, 3)
    else:
        scales = op.attribute_or_input("scales", 2 if op.has(2) else 1)
        sizes = [floor(shape[axis] * scale) for axis, scale in zip(axes, scales, strict=True)]
    for axis, size in zip(axes, sizes, strict=True):
        op.require_at_most(1, size)
        shape[axis] = size
    return [tuple(shape)]


def _range(op: OpView) -> list[Shape]:
    start, limit, delta = (op.value(index).item() for index in range(3))
    if delta in (1, -1):
        return [(-floor((start - limit) * delta),)]
    return [(-divide(start - limit, delta),)]


def _top_k(op: OpView) -> list[Shape]:
    shape, axis = op.shape(), op.axis(-1)
    count = op.value(1).item() if op.has(1) else op.attribute("k")
    op.require_at_most(count, shape[axis])
    return [_with_size(shape, axis, count)] * 2


def _depth_and_space(op: OpView) -> list[Shape]:
    (batch, channels, *sides), block = op.shape(), op.attribute("blocksize")
    if op.operator == "DepthToSpace":
        return [(batch, divide(channels, block**2), *(side * block for side in sides))]
    for side in sides:
        op.require_equal(side, divide(side, block) * block)
    return [(batch, channels * block**2, *(divide(side, block) for side in sides))]


def _stft(op: OpView) -> list[Shape]:
    (batch, length, _), hop = op.shape(), op.value(1).item()
    frame = op.value(3).item() if op.has(3) else op.shape(2)[0]
    op.require_at_most(frame, length)
    return [(batch, divide(length - frame, hop) + 1, frame // 2 + 1 if op.attribute("onesided", 1) else frame, 2)]


SHAPE_RULES: dict[str, Callable[[OpView], list[Shape]]] = {
    **dict.fromkeys(POINTWISE | SOFTMAXES | {"CumSum", "Trilu"}, lambda op: [op.shape()] * 2),
    **dict.fromkeys(BROADCASTING, lambda op: [op.broadcast(*op.shapes())]),
    **dict.fromkeys(NORMS | {"BatchNormalization"}, _norm),
    **dict.fromkeys(POOLS | {"Conv", "ConvTranspose"}, _conv_or_pool),
    **dict.fromkeys(RECURRENT, _recurrent),
    "Concat": _concat,
    "ConstantOfShape": lambda op: [tuple(_shape_input(op, 0))],
    "DepthToSpace": _depth_and_space,
    "Einsum": _einsum,
    "Expand": lambda op: [op.broadcast(op.shape(), tuple(_shape_input(op, 1)))],
    "Flatten": _flatten,
    "Gather": _gather,
    "GatherND": _gather_nd,
    "Gemm": _gemm,
    "MatMul": _matmul,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Resize": _resize,
    "Slice": _slice,
    "SpaceToDepth": _depth_and_space,
    "Split": _split,
    "Squeeze": _squeeze,
    "STFT": _stft,
    "Tile": lambda op: [tuple(a * b for a, b in zip(op.shape(), _shape_input(op, 1), strict=True))],
    "TopK": _top_k,
    "Unsqueeze": _unsqueeze,
    "Upsample": _resize,
}
