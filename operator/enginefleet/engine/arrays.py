"""The NumPy form of an inference request or response, and helpers for its shapes."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Arrays = dict[str, NDArray[Any]]
"""The tensors of one request or response, by name."""
Shapes = Mapping[str, Sequence[int]]
"""The shape of each tensor, by name."""
Infer = Callable[[Arrays], Arrays]
"""A function that runs a model on one request."""


def shapes_of(arrays: Arrays) -> Shapes:
    return {name: list(array.shape) for name, array in arrays.items()}


def value_count(shapes: Shapes) -> int:
    return sum(math.prod(shape) for shape in shapes.values())


def repeat_rows(arrays: Arrays, rows: int) -> Arrays:
    """Returns the arrays with their first axis cycled or cut to `rows`."""
    return {name: array[np.arange(rows) % len(array)] for name, array in arrays.items()}
