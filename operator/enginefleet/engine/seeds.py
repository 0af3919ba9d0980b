"""Invented values for a graph's inputs, the same on every node."""

import math
import re
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from enginefleet.api.network import DYNAMIC, Tensor
from enginefleet.engine.sample_files import Arrays, numpy_type

Shapes = Mapping[str, Sequence[int]]

_KEEP_VALUES = {"Cast", "Expand", "Flatten", "Identity", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"}

# Words in an input's name.
_IMAGE = {"image", "images", "img", "imgs", "pixel", "pixels", "rgb", "bgr", "photo", "picture"}
_RAW = {"pixels", "raw"}
_PREPROCESSED = {"values", "normalized", "normalised", "embeds", "embeddings", "features", "feats", "latents"}
_AUDIO = {"audio", "wav", "wave", "waveform", "waveforms", "pcm", "speech"}
_LENGTH = {"len", "lens", "length", "lengths"}
_SIZE = {"size", "sizes", "shape", "height", "width"}
_SAMPLE_RATE = {"sr", "samplerate"}
_TIMESTEP = {"timestep", "timesteps"}
_FACTOR = {"scale", "scales", "factor", "speed", "temperature", "ratio", "gain", "sigma"}
_THRESHOLD = {"threshold", "thresh"}

_BRIGHTEST, _IMAGE_SIDE, _TIMESTEPS = 255, 640, 1000
_LOUDEST, _HERTZ, _LONG_RECORDING = 32_767, 16_000, 480_000


class Style(Enum):
    PLAIN = auto()
    """Noise, and ones. Engines of conversion 1 passed on exactly these."""
    SUGGESTED = auto()
    """At the scale that an input's name, type and use suggest."""
    LARGE = auto()
    """The same, with the larger of two readings: pixels up to 255, 16-bit sound, lengths in audio samples."""
    POSITIVE = auto()
    """For a graph that takes logarithms or roots of its inputs."""


class Seeds:
    def __init__(self, model: onnx.ModelProto, inputs: Sequence[Tensor]) -> None:
        self._inputs = {tensor.name: tensor for tensor in inputs}
        self._words = {tensor.name: _words(tensor.name) for tensor in inputs}
        self._table_rows = {tensor.name: _smallest_table(model.graph, tensor.name) for tensor in inputs}
        self._scaled_down = _inputs_scaled_as_pixels(model.graph)
        self._takes_logarithms = any(node.op_type == "Log" for node in model.graph.node)
        self._counts_samples = {
            value.name
            for value in model.graph.input
            if any("samples" in _words(axis.dim_param) for axis in value.type.tensor_type.shape.dim[1:])
        }

    @property
    def signals(self) -> set[str]:
        """The floating-point inputs that are no indices, lengths or masks."""
        floats = (name for name, tensor in self._inputs.items() if numpy_type(tensor).kind not in "biu")
        return {n for n in floats if not (self._table_rows[n] or self._is_length(n) or "mask" in n.lower())}

    def draw(self, shapes: Shapes, style: Style, seed: int = 0) -> Arrays:
        random = np.random.default_rng(seed)
        drawn = {}
        for name, shape in shapes.items():
            values = None if style in (Style.PLAIN, Style.POSITIVE) else self._suggested(name, shapes, style, random)
            values = self._plain(name, shape, random) if values is None else values
            if style is Style.POSITIVE and values.dtype == np.float32:
                values = random.uniform(0.1, 0.9, shape)
            drawn[name] = values.astype(numpy_type(self._inputs[name]))
        return drawn

    def longest(self, name: str, shapes: Shapes) -> int | None:
        """For an input that holds lengths: the size of the dynamic axis that they most likely measure."""
        if not self._is_length(name):
            return None
        for other in self._inputs.values():
            if axes := [axis for axis, size in enumerate(other.shape) if axis and size == DYNAMIC]:
                return shapes[other.name][axes[-1]]
        return None

    def _is_length(self, name: str) -> bool:
        return bool(self._words[name] & _LENGTH) and self._inputs[name].shape[1:] in ([], [1])

    def _plain(self, name: str, shape: Sequence[int], random: np.random.Generator) -> NDArray[Any]:
        kind, rows = numpy_type(self._inputs[name]), self._table_rows[name]
        if "mask" in name.lower() or kind == np.bool_:
            return _padded_mask(shape, random)
        if not np.issubdtype(kind, np.integer):
            return random.standard_normal(shape, dtype=np.float32)
        if "position" in name.lower():
            return np.broadcast_to(np.arange(shape[-1]) % (rows or shape[-1] or 1), shape)
        if rows:
            return random.integers(0, rows, shape)
        if kind.itemsize == 1:  # pixels or quantized values
            return random.integers(np.iinfo(kind).min, np.iinfo(kind).max, shape, endpoint=True)
        return np.ones(shape)  # valid as an index, a length, a count or a divisor

    def _suggested(self, name: str, shapes: Shapes, style: Style, random: np.random.Generator) -> NDArray[Any] | None:
        tensor, words, shape = self._inputs[name], self._words[name], shapes[name]
        kind = numpy_type(tensor)
        is_whole = kind.kind in "iu"
        if "mask" in name.lower() or kind.itemsize == 1:
            return None
        if rows := self._table_rows[name]:
            return None if is_whole else random.integers(0, rows, shape)
        if self._is_length(name):
            return self._lengths(name, shapes, style, random)
        if len(shape) <= 2 and (setting := _setting(words, shape, is_whole, random)) is not None:
            return setting
        return self._signal(name, shape, style, random)

    def _signal(
        self, name: str, shape: Sequence[int], style: Style, random: np.random.Generator
    ) -> NDArray[Any] | None:
        tensor, words = self._inputs[name], self._words[name]
        is_whole = numpy_type(tensor).kind in "iu"
        if name in self._scaled_down or (words & _IMAGE and not words & _PREPROCESSED):
            is_raw = is_whole or name in self._scaled_down or words & _RAW or style is Style.LARGE
            pixels = random.integers(0, _BRIGHTEST, shape, np.uint8, endpoint=True)
            return pixels if is_raw else pixels.astype(np.float32) / _BRIGHTEST
        if "bytes" in words and is_whole:
            return random.integers(0, 256, shape)
        if (words & _AUDIO or name in self._counts_samples) and not words & _PREPROCESSED and not is_whole:
            # A graph that takes logarithms works at any level, so its users may well send 16-bit values.
            loudest = _LOUDEST if style is Style.LARGE and self._takes_logarithms else 1
            return np.clip(random.standard_normal(shape, dtype=np.float32) / 4, -1, 1) * loudest
        return random.uniform(0.8, 1.2, shape) if tensor.shape == [1] and not is_whole else None

    def _lengths(self, name: str, shapes: Shapes, style: Style, random: np.random.Generator) -> NDArray[Any]:
        longest = self.longest(name, shapes)
        if longest is None:
            fixed = max((size for shape in shapes.values() for size in shape[1:]), default=1)
            longest = _LONG_RECORDING if style is Style.LARGE else fixed
        lengths = random.integers((longest + 1) // 2, longest, shapes[name], endpoint=True)
        lengths[:1] = longest  # graphs often size their masks by the longest row
        return lengths


def _setting(words: set[str], shape: Sequence[int], is_whole: bool, random: np.random.Generator) -> NDArray[Any] | None:
    if words & _SAMPLE_RATE or ("rate" in words and words & {"sample", "sampling"}):
        return np.full(shape, _HERTZ)
    if words & _TIMESTEP:
        return random.integers(0, _TIMESTEPS, shape)
    if words & _SIZE and math.prod(shape[1:]) <= 4 and "batch" not in words:
        return np.full(shape, _IMAGE_SIDE)
    if words & _THRESHOLD and not is_whole:
        return np.full(shape, 0.5)
    return random.uniform(0.8, 1.2, shape) if words & _FACTOR and not is_whole else None


def _words(name: str) -> set[str]:
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)}


def _padded_mask(shape: Sequence[int], random: np.random.Generator) -> NDArray[Any]:
    """Ones, then padding, as a tokenizer makes them. A row of zeros would make attention meaningless."""
    width = shape[-1]
    lengths = random.integers((width + 1) // 2, width, (*shape[:-1], 1), endpoint=True)
    return np.arange(width) < lengths


def _constants(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    return tensors | {n.output[0]: n.attribute[0].t for n in graph.node if n.op_type == "Constant"}


def _smallest_table(graph: onnx.GraphProto, name: str) -> int | None:
    """The size of the smallest embedding table that this input indexes."""
    tables = {table: tensor.dims for table, tensor in _constants(graph).items()}
    aliases, sizes = {name}, []
    for node in graph.node:
        if node.op_type in _KEEP_VALUES and node.input[0] in aliases:
            aliases.add(node.output[0])
        elif node.op_type in ("Cast", "DequantizeLinear", "Identity") and node.input[0] in tables:
            tables[node.output[0]] = tables[node.input[0]]
        elif node.op_type == "Gather" and node.input[1] in aliases and tables.get(node.input[0]):
            axis = next((attribute.i for attribute in node.attribute if attribute.name == "axis"), 0)
            sizes.append(tables[node.input[0]][axis])
    return min(sizes, default=None)


def _inputs_scaled_as_pixels(graph: onnx.GraphProto) -> set[str]:
    """The inputs that the graph first divides by 255, or by half of it."""
    constants = _constants(graph)
    origins, found = {value.name: value.name for value in graph.input}, set()
    for node in graph.node:
        if not node.input or node.input[0] not in origins:
            continue
        if node.op_type in _KEEP_VALUES:
            origins[node.output[0]] = origins[node.input[0]]
        elif node.op_type in ("Div", "Mul") and (by := constants.get(node.input[1])) is not None:
            if math.prod(by.dims) != 1 or by.data_type != by.FLOAT or by.data_location == by.EXTERNAL:
                continue
            value = onnx.numpy_helper.to_array(by).item()
            divisors = (_BRIGHTEST, _BRIGHTEST / 2)
            if any(math.isclose(value, d if node.op_type == "Div" else 1 / d, rel_tol=1e-3) for d in divisors):
                found.add(origins[node.input[0]])
    return found
