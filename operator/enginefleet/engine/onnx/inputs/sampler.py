"""Supplies a request of any shape, from the user's samples if there are any, and otherwise from generated values."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from enginefleet.api.interface import Tensor
from enginefleet.api.spec.build import SampleTensor
from enginefleet.engine.arrays import Arrays, Shapes
from enginefleet.engine.onnx.inputs.generator import InputGenerator, ValueStyle
from enginefleet.engine.onnx.inputs.sample_files import numpy_type


class Sampler:
    """The source of a graph's test inputs. `samples` has the user's: those in the manifest, then those from a file."""

    def __init__(
        self,
        model: onnx.ModelProto,
        inputs: Sequence[Tensor],
        inline: Sequence[Mapping[str, SampleTensor]] = (),
        from_file: Sequence[Arrays] = (),
    ) -> None:
        self._generator = InputGenerator(model, inputs)
        types = {tensor.name: numpy_type(tensor) for tensor in inputs}
        written = [{name: np.reshape(t.data, t.shape).astype(types[name]) for name, t in s.items()} for s in inline]
        self.samples = [*written, *from_file]

    @property
    def scalable(self) -> set[str]:
        """The inputs that stay valid when they are multiplied by a large or a small factor."""
        return self._generator.signals

    def attempts(self, shapes: Shapes) -> Iterator[tuple[ValueStyle, Arrays]]:
        """Yields the most realistic request of these shapes, and then others, in case the graph cannot take it."""
        for style in (
            (ValueStyle.SUGGESTED,) if self.samples else (ValueStyle.SUGGESTED, ValueStyle.PLAIN, ValueStyle.POSITIVE)
        ):
            yield style, self.at(shapes, style)

    def at(self, shapes: Shapes, style: ValueStyle = ValueStyle.SUGGESTED) -> Arrays:
        """Returns the samples, repeated or cut to these shapes, or generated values if there are no samples."""
        if not self.samples:
            return self.generated_at(shapes, style)
        inputs = {name: self._tiled(name, shape) for name, shape in shapes.items()}
        for name, array in inputs.items():
            if (longest := self._generator.longest(name, shapes)) is not None:
                np.minimum(array, longest, out=array, casting="unsafe")
        return inputs

    def unpadded_at(self, shapes: Shapes) -> Arrays:
        return self._generator.unpadded(self.at(shapes))

    def generated_at(self, shapes: Shapes, style: ValueStyle = ValueStyle.SUGGESTED, seed: int = 0) -> Arrays:
        return self._generator.draw(shapes, style, seed)

    def _tiled(self, name: str, shape: Sequence[int]) -> NDArray[Any]:
        def wrapped(array: NDArray[Any]) -> NDArray[Any]:
            sizes = [min(len(array), max(shape[0], 1)), *shape[1:]]
            if not array.size:  # such as the KV cache of a first step
                return np.zeros(sizes, array.dtype)
            return array[np.ix_(*(np.arange(want) % have for want, have in zip(sizes, array.shape, strict=True)))]

        rows = np.concatenate([wrapped(sample[name]) for sample in self.samples[: max(shape[0], 1)]])
        return rows[np.arange(shape[0]) % len(rows)]
