"""The output shapes of the operators that compute sizes, or that demand something of them.

ONNX's own inference only hands sizes on, which is enough for the others.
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

_TO_THE_END = 2**24  # exporters spell it with any large number


def _with(shape: Shape, axis: int, size: Size) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _sizes(step: OpView, index: int) -> list[Size]:
    """The values of an input that spells a shape. Where they come from data, only their number is known."""
    if step.facts.value(step.inputs[index]) is not None:
        return list(step.value(index).flat)
    return [unknown() for _ in range(min(step.shape(index)[0], 64))]


def _norm(step: OpView) -> list[Shape]:
    shape = step.shape()
    if step.operator in ("LayerNormalization", "RMSNormalization"):
        return [step.broadcast(shape, step.shape(1))]
    if step.operator in ("BatchNormalization", "InstanceNormalization"):
        return [_with(shape, 1, step.same(shape[1], step.shape(1)[0]))]
    return [shape]


def _matmul(step: OpView) -> list[Shape]:
    a, b = step.shapes()
    step.same(a[-1], b[-2] if len(b) > 1 else b[0])
    return [(*step.broadcast(a[:-2], b[:-2]), *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))]


def _gemm(step: OpView) -> list[Shape]:
    a, b = (step.shape(index)[:: -1 if step.attribute(flag) else 1] for index, flag in enumerate(("transA", "transB")))
    step.same(a[1], b[0])
    return [step.broadcast((a[0], b[1]), step.shape(2) if step.has(2) else ())]


def _einsum(step: OpView) -> list[Shape]:
    operands, arrow, result = step.attribute("equation").decode().replace(" ", "").replace("...", ".").partition("->")
    sizes: dict[str, Shape] = {}
    for letters, shape in zip(operands.split(","), step.shapes(), strict=True):
        spare, axis = len(shape) - len(letters), 0
        for letter in letters:
            width = 1 + spare if letter == "." else 1
            sizes[letter] = step.broadcast(sizes.get(letter, ()), shape[axis : axis + width])
            axis += width
    kept = result if arrow else sorted(letter for letter in sizes if letter == "." or operands.count(letter) == 1)
    return [tuple(size for letter in kept for size in sizes[letter])]


def _window(step: OpView) -> list[Shape]:
    """Convolutions and pools."""
    batch, channels, *lengths = step.shape()
    count, groups, kernel = len(lengths), step.attribute("group", 1), step.attribute("kernel_shape")
    is_transposed = step.operator == "ConvTranspose"
    if step.operator not in POOLS:
        first, second, *kernel = step.shape(1)
        step.same(channels, first if is_transposed else second * groups)
        channels = second * groups if is_transposed else first
    strides, dilations = (step.attribute(name, [1] * count) for name in ("strides", "dilations"))
    pads, sizes = step.attribute("pads", [0] * 2 * count), []
    for axis, (length, stride) in enumerate(zip(lengths, strides, strict=True)):
        overhang = (kernel[axis] - 1) * dilations[axis] + 1 - pads[axis] - pads[axis + count]
        if step.attribute("auto_pad", b"").startswith(b"SAME"):
            size = length * stride if is_transposed else divide_up(length, stride)
        elif is_transposed:
            size = (length - 1) * stride + overhang + step.attribute("output_padding", [0] * count)[axis]
        else:
            size = (divide_up if step.attribute("ceil_mode") else divide)(length - overhang, stride) + 1
        step.at_most(1, size)
        sizes.append(size)
    return [(batch, channels, *step.attribute("output_shape", sizes)[-count:])] * 2


def _recurrent(step: OpView) -> list[Shape]:
    batch_axis = 0 if step.attribute("layout") else 1
    shape, (directions, _, width), hidden = step.shape(), step.shape(1), step.shape(2)[2]
    step.same(shape[2], width)
    batch, time = shape[batch_axis], shape[1 - batch_axis]
    state = (directions, batch, hidden) if batch_axis else (batch, directions, hidden)
    for index in filter(step.has, (5, 6)):
        for given, needed in zip(step.shape(index), state, strict=True):
            step.same(given, needed)
    return [(time, *state) if batch_axis else (batch, time, directions, hidden), state, state]


def _concat(step: OpView) -> list[Shape]:
    axis, (result, *others) = step.axis(), step.shapes()
    for shape in others:
        pairs = enumerate(zip(result, shape, strict=True))
        result = tuple(a + b if index == axis else step.same(a, b) for index, (a, b) in pairs)
    if all(shape[axis:] == (1,) for shape in step.shapes()):
        step.facts.columns[step.node.output[0]] = step.inputs
    return [result]


def _split(step: OpView) -> list[Shape]:
    shape, axis, count = step.shape(), step.axis(), len(step.node.output)
    parts = step.setting("split", 1)
    if not parts:
        part = divide_up(shape[axis], count)
        parts = [part] * (count - 1) + [shape[axis] - part * (count - 1) if step.attribute("num_outputs") else part]
        step.at_most(1, parts[-1])
    step.same(sum(parts), shape[axis])
    return [_with(shape, axis, part) for part in parts]


def _slice(step: OpView) -> list[Shape]:
    shape, starts, ends = step.shape(), step.setting("starts", 1), step.setting("ends", 2)
    axes, strides = step.setting("axes", 3, range(len(starts))), step.setting("steps", 4, [1] * len(starts))
    for axis, start, end, stride in zip(axes, starts, ends, strides, strict=True):
        length = shape[axis]
        low, high = (0, length) if stride > 0 else (-1, length - 1)
        span = _place(end, length, low, high) - _place(start, length, low, high)
        size = divide_up(span if stride > 0 else -span, abs(stride))
        step.at_most(0, size)
        shape = _with(shape, axis % len(shape), size if isinstance(size, Formula) else max(size, 0))
    return [shape]


def _place(index: Size, length: Size, low: Size, high: Size) -> Size:
    if not isinstance(index, Formula) and abs(index) >= _TO_THE_END:
        return high if index > 0 else low
    from_the_end = larger(length + index, low) if least(index) < 0 else low
    return choose(is_below(index, 0), from_the_end, smaller(index, high))


def _reshape(step: OpView) -> list[Shape]:
    wanted, given = _sizes(step, 1), list(step.shape())
    if not step.attribute("allowzero"):
        wanted = [given[axis] if size == 0 else size for axis, size in enumerate(wanted)]
    stated = []
    for size in wanted:
        if size in given:
            given.remove(size)
        elif size != -1:
            stated.append(size)
    total, part = math.prod(given), math.prod(stated)
    rest = divide(total, part) if -1 in wanted else 1
    step.same(total, part * rest)
    return [tuple(rest if size == -1 else size for size in wanted)]


def _flatten(step: OpView) -> list[Shape]:
    shape, axis = step.shape(), step.attribute("axis", 1)
    return [(math.prod(shape[:axis]), math.prod(shape[axis:]))]


def _squeeze(step: OpView) -> list[Shape]:
    shape, axes = step.shape(), step.setting("axes", 1)
    if not axes and any(isinstance(size, Formula) for size in shape):
        raise NotInferableError  # the rank depends on the request
    dropped = [axis % len(shape) for axis in axes] if axes else [axis for axis, size in enumerate(shape) if size == 1]
    for axis in dropped:
        step.same(shape[axis], 1)
    return [tuple(size for axis, size in enumerate(shape) if axis not in dropped)]


def _unsqueeze(step: OpView) -> list[Shape]:
    shape, axes = list(step.shape()), step.setting("axes", 1)
    for axis in sorted(axis % (len(shape) + len(axes)) for axis in axes):
        shape.insert(axis, 1)
    return [tuple(shape)]


def _gather(step: OpView) -> list[Shape]:
    shape, axis = step.shape(), step.axis()
    if (top := step.facts.tops.get(step.inputs[1])) is not None:
        step.at_most(top + 1, shape[axis])
    elif (indices := step.facts.value(step.inputs[1])) is not None:
        for index in indices.flat:
            step.at_most(index + 1 if isinstance(index, Formula) or index >= 0 else -index, shape[axis])
    return [(*shape[:axis], *step.shape(1), *shape[axis + 1 :])]


def _gather_nd(step: OpView) -> list[Shape]:
    (shape, indices), skipped = step.shapes(), step.attribute("batch_dims", 0)
    for size, column in zip(shape[skipped:], step.facts.columns.get(step.inputs[1], ()), strict=False):
        if column in step.facts.tops:
            step.at_most(step.facts.tops[column] + 1, size)
    return [(*indices[:-1], *shape[skipped + indices[-1] :])]


def _pad(step: OpView) -> list[Shape]:
    shape, pads = list(step.shape()), step.setting("pads", 1)
    axes = step.setting("axes", 3, range(len(shape)))
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        if step.attribute("mode") == b"reflect":
            step.at_most(larger(before, after) + 1, shape[axis])
        shape[axis] += before + after
    return [tuple(shape)]


def _resize(step: OpView) -> list[Shape]:
    shape = list(step.shape())
    axes = step.attribute("axes", range(len(shape)))
    if step.attribute("keep_aspect_ratio_policy", b"stretch") != b"stretch":
        raise NotInferableError
    if step.has(3):
        sizes = _sizes(step, 3)
    else:
        scales = step.setting("scales", 2 if step.has(2) else 1)
        sizes = [floor(shape[axis] * scale) for axis, scale in zip(axes, scales, strict=True)]
    for axis, size in zip(axes, sizes, strict=True):
        step.at_most(1, size)
        shape[axis] = size
    return [tuple(shape)]


def _range(step: OpView) -> list[Shape]:
    start, limit, delta = (step.value(index).item() for index in range(3))
    if delta in (1, -1):
        return [(-floor((start - limit) * delta),)]
    return [(-divide(start - limit, delta),)]


def _top_k(step: OpView) -> list[Shape]:
    shape, axis = step.shape(), step.axis(-1)
    count = step.value(1).item() if step.has(1) else step.attribute("k")
    step.at_most(count, shape[axis])
    return [_with(shape, axis, count)] * 2


def _blocks(step: OpView) -> list[Shape]:
    (batch, channels, *sides), block = step.shape(), step.attribute("blocksize")
    if step.operator == "DepthToSpace":
        return [(batch, divide(channels, block**2), *(side * block for side in sides))]
    for side in sides:
        step.same(side, divide(side, block) * block)
    return [(batch, channels * block**2, *(divide(side, block) for side in sides))]


def _stft(step: OpView) -> list[Shape]:
    (batch, length, _), hop = step.shape(), step.value(1).item()
    frame = step.value(3).item() if step.has(3) else step.shape(2)[0]
    step.at_most(frame, length)
    return [(batch, divide(length - frame, hop) + 1, frame // 2 + 1 if step.attribute("onesided", 1) else frame, 2)]


SHAPE_RULES: dict[str, Callable[[OpView], list[Shape]]] = {
    **dict.fromkeys(POINTWISE | SOFTMAXES | {"CumSum", "Trilu"}, lambda step: [step.shape()] * 2),
    **dict.fromkeys(BROADCASTING, lambda step: [step.broadcast(*step.shapes())]),
    **dict.fromkeys(NORMS | {"BatchNormalization"}, _norm),
    **dict.fromkeys(POOLS | {"Conv", "ConvTranspose"}, _window),
    **dict.fromkeys(RECURRENT, _recurrent),
    "Concat": _concat,
    "ConstantOfShape": lambda step: [tuple(_sizes(step, 0))],
    "DepthToSpace": _blocks,
    "Einsum": _einsum,
    "Expand": lambda step: [step.broadcast(step.shape(), tuple(_sizes(step, 1)))],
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
    "SpaceToDepth": _blocks,
    "Split": _split,
    "Squeeze": _squeeze,
    "STFT": _stft,
    "Tile": lambda step: [tuple(a * b for a, b in zip(step.shape(), _sizes(step, 1), strict=True))],
    "TopK": _top_k,
    "Unsqueeze": _unsqueeze,
    "Upsample": _resize,
}
