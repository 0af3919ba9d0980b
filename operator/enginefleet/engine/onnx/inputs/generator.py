"""Invented values for a graph's inputs, the same on every node."""

import math
from collections.abc import Sequence
from enum import Enum, auto
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from enginefleet.api.interface import DYNAMIC, Tensor
from enginefleet.engine.arrays import Arrays, Shapes
from enginefleet.engine.onnx.inputs.graph_hints import MAX_PIXEL, InputUsage
from enginefleet.engine.onnx.inputs.name_hints import IMAGES, SOUNDS, InputKind, guess_input_kind, suggests
from enginefleet.engine.onnx.inputs.sample_files import numpy_type
from enginefleet.engine.onnx.inputs.synthetic_media import SAMPLE_RATE, pictures, speech

_IMAGE_SIDE, _TIMESTEPS = 640, 1000
_LOUDEST, _LONG_RECORDING = 32_767, 480_000
_QUIET = 0.05
_SMALLEST_SIDE, _SHORTEST_SOUND = 16, 256
_MEAN_PIXEL, _PIXEL_DEVIATION = 0.45, 0.225  # ImageNet's


class ValueStyle(Enum):
    PLAIN = auto()
    """Noise, and ones, for a graph that cannot take what its inputs suggest."""
    SUGGESTED = auto()
    """At the scale that an input's name, type and use suggest."""
    LARGE = auto()
    """The same, with the larger of two readings: pixels up to 255, 16-bit sound, lengths in audio samples."""
    POSITIVE = auto()
    """For a graph that takes logarithms or roots of its inputs."""


class InputGenerator:
    def __init__(self, model: onnx.ModelProto, inputs: Sequence[Tensor]) -> None:
        uses = InputUsage(model)
        labels = {
            value.name: [dim.dim_param for dim in value.type.tensor_type.shape.dim] for value in model.graph.input
        }
        self._inputs = {tensor.name: tensor for tensor in inputs}
        self._meanings = {tensor.name: _meaning(tensor, labels.get(tensor.name, []), uses) for tensor in inputs}
        self._table_rows = {tensor.name: uses.smallest_table(tensor.name) for tensor in inputs}
        self._takes_logarithms = any(node.op_type == "Log" for node in model.graph.node)

    @property
    def signals(self) -> set[str]:
        """The floating-point inputs that are no indices, lengths or masks."""
        floats = (name for name, tensor in self._inputs.items() if numpy_type(tensor).kind not in "biu")
        return {n for n in floats if not (self._table_rows[n] or self._is_length(n) or self._is_mask(n))}

    def draw(self, shapes: Shapes, style: ValueStyle, seed: int = 0) -> Arrays:
        random = np.random.default_rng(seed)
        drawn = {}
        for name, shape in shapes.items():
            values = (
                None
                if style in (ValueStyle.PLAIN, ValueStyle.POSITIVE)
                else self._suggested(name, shapes, style, random)
            )
            values = self._plain(name, shape, random) if values is None else values
            if style is ValueStyle.POSITIVE and values.dtype == np.float32:
                values = random.uniform(0.1, 0.9, shape)
            drawn[name] = values.astype(numpy_type(self._inputs[name]))
        return drawn

    def unpadded(self, inputs: Arrays) -> Arrays:
        """With masks that hide nothing, and lengths that leave nothing out."""
        named = (name for name in inputs if self._is_mask(name) or self._is_length(name))
        return inputs | {name: np.full_like(inputs[name], inputs[name].max(initial=0)) for name in named}

    def longest(self, name: str, shapes: Shapes) -> int | None:
        """For an input that holds lengths: the size of the dynamic axis that they most likely measure."""
        if not self._is_length(name):
            return None
        for other in self._inputs.values():
            if axes := [axis for axis, size in enumerate(other.shape) if axis and size == DYNAMIC]:
                return shapes[other.name][axes[-1]]
        return None

    def _is_length(self, name: str) -> bool:
        return self._meanings[name] is InputKind.LENGTH and self._inputs[name].shape[1:] in ([], [1])

    def _is_mask(self, name: str) -> bool:
        return self._meanings[name] is InputKind.MASK

    def _plain(self, name: str, shape: Sequence[int], random: np.random.Generator) -> NDArray[Any]:
        kind, rows = numpy_type(self._inputs[name]), self._table_rows[name]
        if self._is_mask(name) or kind == np.bool_:
            return _padded_mask(shape, random)
        if not np.issubdtype(kind, np.integer):
            return random.standard_normal(shape, dtype=np.float32)
        if self._meanings[name] is InputKind.POSITIONS:
            return np.broadcast_to(np.arange(shape[-1]) % (rows or shape[-1] or 1), shape)
        if rows:
            return random.integers(0, rows, shape)
        if kind.itemsize == 1:  # pixels or quantized values
            return random.integers(np.iinfo(kind).min, np.iinfo(kind).max, shape, endpoint=True)
        return np.ones(shape)  # valid as an index, a length, a count or a divisor

    def _suggested(
        self, name: str, shapes: Shapes, style: ValueStyle, random: np.random.Generator
    ) -> NDArray[Any] | None:
        tensor, meaning, shape = self._inputs[name], self._meanings[name], shapes[name]
        kind = numpy_type(tensor)
        is_whole = kind.kind in "iu"
        if self._is_mask(name) or kind in (np.bool_, np.int8):
            return None
        if rows := self._table_rows[name]:
            return None if is_whole else random.integers(0, rows, shape)
        if meaning in IMAGES:
            return _image(InputKind.RAW_IMAGE if is_whole else meaning, shape, style, random)
        if kind == np.uint8:
            return None
        if self._is_length(name):
            return self._lengths(name, shapes, style, random)
        if meaning in SOUNDS and not is_whole:
            return self._sound(meaning, shape, style, random)
        if (setting := _setting(meaning, shape, is_whole, random)) is not None:
            return setting
        return random.uniform(0.8, 1.2, shape) if tensor.shape == [1] and not is_whole else None

    def _sound(
        self, meaning: InputKind, shape: Sequence[int], style: ValueStyle, random: np.random.Generator
    ) -> NDArray[Any]:
        is_wave = max(shape) >= _SHORTEST_SOUND and sum(size > 2 for size in shape[1:]) <= 1
        sound = speech(shape, random) if is_wave else np.clip(random.standard_normal(shape, np.float32) / 4, -1, 1)
        if meaning is InputKind.NORMALIZED_SOUND:
            return np.asarray(sound / (sound.std() or 1) if sound.size > 1 else sound)
        if len(shape) > 1:  # most recordings are far from full scale
            sound[1::2] *= _QUIET
        # A graph that takes logarithms works at any level, so its users may well send 16-bit values.
        return sound * (_LOUDEST if style is ValueStyle.LARGE and self._takes_logarithms else 1)

    def _lengths(self, name: str, shapes: Shapes, style: ValueStyle, random: np.random.Generator) -> NDArray[Any]:
        longest = self.longest(name, shapes)
        if longest is None:
            fixed = max((size for shape in shapes.values() for size in shape[1:]), default=1)
            longest = _LONG_RECORDING if style is ValueStyle.LARGE else fixed
        lengths = random.integers((longest + 1) // 2, longest, shapes[name], endpoint=True)
        lengths[:1] = longest  # graphs often size their masks by the longest row
        return lengths


def _meaning(tensor: Tensor, labels: Sequence[str], uses: InputUsage) -> InputKind:
    """Where the name says nothing, the input's use, its axes' names or its shape may."""
    named = guess_input_kind(tensor.name, len(tensor.shape))
    if named is not InputKind.MASK and uses.is_scaled_as_pixels(tensor.name):
        return InputKind.RAW_IMAGE
    if named in (InputKind.UNKNOWN, InputKind.SOUND) and _is_shaped_as_pictures(tensor):  # DETR calls them `samples`
        return InputKind.NORMALIZED_IMAGE
    if named is not InputKind.UNKNOWN:
        return named
    if any(suggests(label, InputKind.SOUND) for label in labels[1:]):
        return InputKind.SOUND
    return InputKind.NORMALIZED_SOUND if uses.is_filtered_as_sound(tensor.name) else named


def _is_shaped_as_pictures(tensor: Tensor) -> bool:
    if len(tensor.shape) != 4 or tensor.datatype in ("INT32", "INT64"):
        return False
    _, first, middle, last = tensor.shape
    return any(
        colours in (1, 3) and all(side == DYNAMIC or side >= _SMALLEST_SIDE for side in (middle, other))
        for colours, other in ((first, last), (last, first))
    )


def _image(meaning: InputKind, shape: Sequence[int], style: ValueStyle, random: np.random.Generator) -> NDArray[Any]:
    pixels = pictures(shape, random) if len(shape) > 2 else random.random(shape, np.float32)
    if meaning is InputKind.NORMALIZED_IMAGE:
        return (pixels - _MEAN_PIXEL) / _PIXEL_DEVIATION
    return np.rint(pixels * MAX_PIXEL) if meaning is InputKind.RAW_IMAGE or style is ValueStyle.LARGE else pixels


def _setting(
    meaning: InputKind, shape: Sequence[int], is_whole: bool, random: np.random.Generator
) -> NDArray[Any] | None:
    if meaning is InputKind.SAMPLE_RATE:
        return np.full(shape, SAMPLE_RATE)
    if meaning is InputKind.TIMESTEP and len(shape) <= 2:
        return random.integers(0, _TIMESTEPS, shape)
    if meaning is InputKind.SIZE and math.prod(shape[1:]) <= 4:
        return np.full(shape, _IMAGE_SIDE)
    if meaning is InputKind.BYTES and is_whole:
        return random.integers(0, 256, shape)
    if meaning is InputKind.THRESHOLD and not is_whole:
        return np.full(shape, 0.5)
    return random.uniform(0.8, 1.2, shape) if meaning is InputKind.FACTOR and not is_whole else None


def _padded_mask(shape: Sequence[int], random: np.random.Generator) -> NDArray[Any]:
    """Ones, then padding, as a tokenizer makes them. A row of zeros would make attention meaningless."""
    width = shape[-1]
    lengths = random.integers((width + 1) // 2, width, (*shape[:-1], 1), endpoint=True)
    return np.arange(width) < lengths
