"""Generates values for a graph's inputs. They are seeded, so every node gets the same.

Noise would be invalid for many inputs, and would miss overflows that real data causes. So each input gets values of the
kind that its name, its shape and its use in the graph suggest: token ids, a mask, an image, audio and so on.
"""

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
_MAX_16_BIT_SAMPLE, _LONG_RECORDING = 32_767, 480_000
_QUIET_GAIN = 0.05
_SMALLEST_SIDE, _SHORTEST_SOUND = 16, 256
_MEAN_PIXEL, _PIXEL_DEVIATION = 0.45, 0.225  # ImageNet's


class ValueStyle(Enum):
    """How the values of a request are generated."""

    PLAIN = auto()
    """Gaussian noise and ones, for a graph that cannot take the suggested values."""
    SUGGESTED = auto()
    """Values of the kind and scale that an input's name, type and use suggest."""
    LARGE = auto()
    """The larger of two plausible scales: pixels up to 255, 16-bit audio, lengths in audio samples."""
    POSITIVE = auto()
    """Positive values, for a graph that takes logarithms or roots of its inputs."""


class InputGenerator:
    """Generates requests for one graph."""

    def __init__(self, model: onnx.ModelProto, inputs: Sequence[Tensor]) -> None:
        usage = InputUsage(model)
        labels = {
            value.name: [dim.dim_param for dim in value.type.tensor_type.shape.dim] for value in model.graph.input
        }
        self._inputs = {tensor.name: tensor for tensor in inputs}
        self._kinds = {tensor.name: _input_kind(tensor, labels.get(tensor.name, []), usage) for tensor in inputs}
        self._table_rows = {tensor.name: usage.smallest_table(tensor.name) for tensor in inputs}
        self._takes_logarithms = any(node.op_type == "Log" for node in model.graph.node)

    @property
    def signals(self) -> set[str]:
        """The floating-point inputs that are not indices, lengths or masks."""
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
        """Returns the request with masks that hide nothing, and lengths that leave nothing out."""
        named = (name for name in inputs if self._is_mask(name) or self._is_length(name))
        return inputs | {name: np.full_like(inputs[name], inputs[name].max(initial=0)) for name in named}

    def longest(self, name: str, shapes: Shapes) -> int | None:
        """Returns, for an input that holds lengths, the size of the dynamic axis that they most likely measure."""
        if not self._is_length(name):
            return None
        for other in self._inputs.values():
            if axes := [axis for axis, size in enumerate(other.shape) if axis and size == DYNAMIC]:
                return shapes[other.name][axes[-1]]
        return None

    def _is_length(self, name: str) -> bool:
        return self._kinds[name] is InputKind.LENGTH and self._inputs[name].shape[1:] in ([], [1])

    def _is_mask(self, name: str) -> bool:
        return self._kinds[name] is InputKind.MASK

    def _plain(self, name: str, shape: Sequence[int], random: np.random.Generator) -> NDArray[Any]:
        dtype, rows = numpy_type(self._inputs[name]), self._table_rows[name]
        if self._is_mask(name) or dtype == np.bool_:
            return _padded_mask(shape, random)
        if not np.issubdtype(dtype, np.integer):
            return random.standard_normal(shape, dtype=np.float32)
        if self._kinds[name] is InputKind.POSITIONS:
            return np.broadcast_to(np.arange(shape[-1]) % (rows or shape[-1] or 1), shape)
        if rows:
            return random.integers(0, rows, shape)
        if dtype.itemsize == 1:  # pixels or quantized values
            return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, endpoint=True)
        return np.ones(shape)  # valid as an index, a length, a count or a divisor

    def _suggested(
        self, name: str, shapes: Shapes, style: ValueStyle, random: np.random.Generator
    ) -> NDArray[Any] | None:
        """Returns values of the input's kind, or None if plain values suit it."""
        tensor, kind, shape = self._inputs[name], self._kinds[name], shapes[name]
        dtype = numpy_type(tensor)
        is_integer = dtype.kind in "iu"
        if self._is_mask(name) or dtype in (np.bool_, np.int8):
            return None
        if rows := self._table_rows[name]:
            return None if is_integer else random.integers(0, rows, shape)
        if kind in IMAGES:
            return _image(InputKind.RAW_IMAGE if is_integer else kind, shape, style, random)
        if dtype == np.uint8:
            return None
        if self._is_length(name):
            return self._lengths(name, shapes, style, random)
        if kind in SOUNDS and not is_integer:
            return self._sound(kind, shape, style, random)
        if (setting := _setting(kind, shape, is_integer, random)) is not None:
            return setting
        return random.uniform(0.8, 1.2, shape) if tensor.shape == [1] and not is_integer else None

    def _sound(
        self, kind: InputKind, shape: Sequence[int], style: ValueStyle, random: np.random.Generator
    ) -> NDArray[Any]:
        is_wave = max(shape) >= _SHORTEST_SOUND and sum(size > 2 for size in shape[1:]) <= 1
        sound = speech(shape, random) if is_wave else np.clip(random.standard_normal(shape, np.float32) / 4, -1, 1)
        if kind is InputKind.NORMALIZED_SOUND:
            return np.asarray(sound / (sound.std() or 1) if sound.size > 1 else sound)
        if len(shape) > 1:  # most recordings are far from full scale
            sound[1::2] *= _QUIET_GAIN
        # A graph that takes logarithms works at any level, so its users may well send 16-bit values.
        return sound * (_MAX_16_BIT_SAMPLE if style is ValueStyle.LARGE and self._takes_logarithms else 1)

    def _lengths(self, name: str, shapes: Shapes, style: ValueStyle, random: np.random.Generator) -> NDArray[Any]:
        longest = self.longest(name, shapes)
        if longest is None:
            fixed = max((size for shape in shapes.values() for size in shape[1:]), default=1)
            longest = _LONG_RECORDING if style is ValueStyle.LARGE else fixed
        lengths = random.integers((longest + 1) // 2, longest, shapes[name], endpoint=True)
        lengths[:1] = longest  # graphs often size their masks by the longest row
        return lengths


def _input_kind(tensor: Tensor, labels: Sequence[str], usage: InputUsage) -> InputKind:
    """Guesses the kind from the input's name, and otherwise from its use, its shape or its axes' names."""
    named = guess_input_kind(tensor.name, len(tensor.shape))
    if named is not InputKind.MASK and usage.is_scaled_as_pixels(tensor.name):
        return InputKind.RAW_IMAGE
    if named in (InputKind.UNKNOWN, InputKind.SOUND) and _is_shaped_as_images(tensor):  # DETR calls them `samples`
        return InputKind.NORMALIZED_IMAGE
    if named is not InputKind.UNKNOWN:
        return named
    if any(suggests(label, InputKind.SOUND) for label in labels[1:]):
        return InputKind.SOUND
    return InputKind.NORMALIZED_SOUND if usage.is_filtered_as_sound(tensor.name) else named


def _is_shaped_as_images(tensor: Tensor) -> bool:
    if len(tensor.shape) != 4 or tensor.datatype in ("INT32", "INT64"):
        return False
    _, first, middle, last = tensor.shape
    return any(
        colours in (1, 3) and all(side == DYNAMIC or side >= _SMALLEST_SIDE for side in (middle, other))
        for colours, other in ((first, last), (last, first))
    )


def _image(kind: InputKind, shape: Sequence[int], style: ValueStyle, random: np.random.Generator) -> NDArray[Any]:
    pixels = pictures(shape, random) if len(shape) > 2 else random.random(shape, np.float32)
    if kind is InputKind.NORMALIZED_IMAGE:
        return (pixels - _MEAN_PIXEL) / _PIXEL_DEVIATION
    return np.rint(pixels * MAX_PIXEL) if kind is InputKind.RAW_IMAGE or style is ValueStyle.LARGE else pixels


def _setting(
    kind: InputKind, shape: Sequence[int], is_integer: bool, random: np.random.Generator
) -> NDArray[Any] | None:
    """Returns a typical value for a setting, such as a sample rate or a threshold, or None for another input."""
    if kind is InputKind.SAMPLE_RATE:
        return np.full(shape, SAMPLE_RATE)
    if kind is InputKind.TIMESTEP and len(shape) <= 2:
        return random.integers(0, _TIMESTEPS, shape)
    if kind is InputKind.SIZE and math.prod(shape[1:]) <= 4:
        return np.full(shape, _IMAGE_SIDE)
    if kind is InputKind.BYTES and is_integer:
        return random.integers(0, 256, shape)
    if kind is InputKind.THRESHOLD and not is_integer:
        return np.full(shape, 0.5)
    return random.uniform(0.8, 1.2, shape) if kind is InputKind.FACTOR and not is_integer else None


def _padded_mask(shape: Sequence[int], random: np.random.Generator) -> NDArray[Any]:
    """Returns ones and then padding, as a tokenizer does. A row of zeros would make attention meaningless."""
    width = shape[-1]
    lengths = random.integers((width + 1) // 2, width, (*shape[:-1], 1), endpoint=True)
    return np.arange(width) < lengths
