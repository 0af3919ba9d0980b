"""Finds the padding in a request. Its values mean nothing, so they count neither for a range nor as an error."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from enginefleet.engine.arrays import Arrays
from enginefleet.engine.onnx.inputs.name_hints import InputKind, guess_input_kind


def token_masks(inputs: Arrays) -> Arrays:
    """Returns each input that is a tokenizer's attention mask, as booleans that are true for real tokens."""
    return {name: array != 0 for name, array in inputs.items() if _is_attention_mask(name, array)}


def real_tokens(masks: Arrays, shape: tuple[int, ...]) -> NDArray[np.bool_] | None:
    """Returns which places on a tensor's first two axes are real tokens, or None if no mask has their shape."""
    fitting = [mask for mask in masks.values() if mask.shape == shape[:2]]
    return np.any(fitting, axis=0) if fitting else None


def _is_attention_mask(name: str, array: NDArray[Any]) -> bool:
    # PyTorch's `key_padding_mask` is true for the padding.
    if guess_input_kind(name) is not InputKind.MASK or "pad" in name.lower() or array.ndim != 2 or not array.size:
        return False
    real = array == 1
    is_one_run = (real[:, 1:] != real[:, :-1]).sum(axis=1) <= 1
    return bool((real | (array == 0)).all() and real.any(axis=1).all() and is_one_run.all())
