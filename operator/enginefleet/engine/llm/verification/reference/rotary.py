"""Implements rotary position embeddings (RoPE) for the reference."""

import math

import numpy as np
from numpy.typing import NDArray

from enginefleet.engine.llm.checkpoint.files import Json
from enginefleet.engine.llm.verification.reference import NoReferenceError
from enginefleet.engine.llm.verification.reference.weights import Floats

_Doubles = NDArray[np.float64]
_ORIGINAL = "original_max_position_embeddings"


class RotaryEmbedding:
    def __init__(self, rope: Json, head_size: int, context: int, positions: list[int]) -> None:
        frequencies, scale = _frequencies(rope, int(head_size * rope["partial_rotary_factor"]), context)
        angles = np.outer(positions, frequencies)
        self._cos, self._sin = ((scale * part).astype(np.float32) for part in (np.cos(angles), np.sin(angles)))

    def __call__(self, heads: Floats) -> Floats:
        """Rotates queries or keys of the shape [heads, tokens, head size]."""
        cos, sin, half = self._cos, self._sin, self._cos.shape[1]
        first, second, rest = np.split(heads, [half, 2 * half], axis=-1)
        return np.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)


def _frequencies(rope: Json, width: int, context: int) -> tuple[_Doubles, float]:
    """Returns the rotation frequencies, and the factor by which queries and keys are scaled."""
    plain = float(rope["rope_theta"]) ** -(np.arange(0, width, 2) / width)
    match kind := rope.get("rope_type") or rope.get("type") or "default":
        case "default" | "dynamic" if "alpha" not in rope:  # dynamic scaling begins beyond the context length
            return plain, 1.0
        case "linear":
            return plain / rope["factor"], 1.0
        case "llama3":
            low, high = rope["low_freq_factor"], rope["high_freq_factor"]
            turns = rope.get(_ORIGINAL, context) * plain / (2 * math.pi)
            kept = np.clip((turns - low) / max(high - low, 1e-9), 0, 1)
            return plain * (kept + (1 - kept) / rope["factor"]), 1.0
        case "yarn":
            return _yarn(rope, plain, context)
    # longrope is left out, because libraries disagree on the length at which its second set of factors applies.
    raise NoReferenceError(f"the reference does not compute the rope type {kind}")


def _yarn(rope: Json, plain: _Doubles, context: int) -> tuple[_Doubles, float]:
    original = rope.get(_ORIGINAL, context)
    factor = rope.get("factor", context / original)

    def pair_with(turns: float) -> float:
        return len(plain) * math.log(original / (2 * math.pi * turns)) / math.log(rope["rope_theta"])

    def growth(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    low, high = pair_with(rope.get("beta_fast", 32)), pair_with(rope.get("beta_slow", 1))
    if rope.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * len(plain) - 1)
    stretched = np.clip((np.arange(len(plain)) - low) / (high - low or 0.001), 0, 1)
    scale = growth(1)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        scale = growth(rope["mscale"]) / growth(rope["mscale_all_dim"])
    return plain * (1 - stretched + stretched / factor), rope.get("attention_factor", scale)
