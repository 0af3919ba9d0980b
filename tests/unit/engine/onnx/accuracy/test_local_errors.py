"""Outputs like those of real models, each corrupted in many ways. Rounding passes, and no corrupted output does."""

from functools import cache

import numpy as np
import pytest

from enginefleet.engine.onnx.accuracy.metrics.criteria import Criteria
from enginefleet.engine.onnx.accuracy.metrics.tolerance import relative_error


def noise(*shape: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def sigmoid(logits):
    return 1 / (1 + np.exp(-logits))


def softmax(logits):
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def head(logits):
    """Returns a detector's output: four coordinates in pixels, and then the scores."""
    return np.concatenate([640 * sigmoid(logits[:, :4]), sigmoid(2 * logits[:, 4:] - 5)], axis=1)


def with_outliers(values):
    values = values.copy()
    values[..., [5, 77]] += 3000
    return values


# What a model's last layers make of standard normal values of this shape.
OUTPUTS = {
    "detector": (head, (2, 24, 900)),
    "one-class": (head, (2, 5, 900)),
    "four-classes": (head, (1, 8, 900)),
    "detections": (lambda x: head(x).transpose(0, 2, 1), (2, 6, 300)),
    "tokens": (lambda x: 3 * x - 90, (2, 48, 800)),
    "tokens-on-own-offsets": (lambda x: 3 * x - 70 + 25 * noise(2, 48, 1, seed=5), (2, 48, 800)),
    "close-logits": (lambda x: x - 70, (8, 100)),
    "classes": (lambda x: 2 * x, (512, 100)),
    "probabilities": (lambda x: softmax(2 * x), (2, 400, 30)),
    "embedding": (with_outliers, (3, 256)),
    "hidden-state": (with_outliers, (2, 100, 256)),
    "channels-of-all-sizes": (lambda x: x * np.logspace(-2, 3, 32, dtype=np.float32)[:, None, None], (2, 32, 20, 20)),
    "a-quiet-row": (lambda x: x * np.float32([[1000], [1000], [1]]), (3, 200)),
    "features": (lambda x: np.maximum(x - 1 + noise(64, 1, 1, seed=5), 0), (2, 64, 14, 14)),
    "frames": (lambda x: 20 + x, (64, 2, 40, 40)),
    "mask": (lambda x: sigmoid(4 * x), (1, 1, 300, 300)),
    "sound": (lambda x: x / 5, (1, 48_000)),
}


@cache
def right(name: str) -> np.ndarray:
    last_layers, shape = OUTPUTS[name]
    return last_layers(noise(*shape))


@cache
def rounded(name: str, error: float = 0.002) -> np.ndarray:
    """Returns the output with the noise of earlier layers, stored in FP16."""
    last_layers, shape = OUTPUTS[name]
    return last_layers(noise(*shape) + error * noise(*shape, seed=1)).astype(np.float16).astype(np.float32)


def at(where, change):
    def corrupt(y):
        y[where] = change(y[where])

    return corrupt


def swap(first, second):
    def corrupt(y):
        y[first], y[second] = y[second].copy(), y[first].copy()

    return corrupt


def top_two_swapped(rows):
    def corrupt(y):
        for row in y.reshape(-1, y.shape[-1])[rows]:
            second, first = np.argsort(row)[-2:]
            row[[first, second]] = row[[second, first]]

    return corrupt


def top_lowered(y):
    ordered = np.sort(y, axis=-1)
    np.copyto(y, ordered[..., -3:-2], where=y == ordered[..., -1:])


def one_falls(start: float, end: float, where=np.s_[...]):
    def corrupt(y):
        part = y[where]
        part[np.unravel_index(np.abs(part - start).argmin(), part.shape)] = end

    return corrupt


def lost(values):
    return 0 * values


def flat(values):
    return values.mean() + 0 * values


def shifted(axis):
    return lambda values: np.roll(values, 1, axis)


_ = np.s_
CORRUPTIONS = {
    "detector: scores zeroed": at(_[:, 4:], lost),
    "detector: scores halved": at(_[:, 4:], lambda s: s / 2),
    "detector: one class lost": at(_[:, 9], lost),
    "detector: classes shifted by one": at(_[:, 4:], shifted(1)),
    "detector: scores of the next anchor": at(_[:, 4:], shifted(2)),
    "detector: one image's scores zeroed": at(_[1, 4:], lost),
    "detector: the best score lost": one_falls(1, 0, _[:, 4:]),
    "detector: one box elsewhere": at(_[0, :4, 17], lambda box: 640 - box),
    "one-class: scores zeroed": at(_[:, 4], lost),
    "one-class: scores inverted": at(_[:, 4], lambda s: 1 - s),
    "one-class: scores raised": at(_[:, 4], lambda s: s + 0.3),
    "four-classes: scores zeroed": at(_[:, 4:], lost),
    "four-classes: two classes swapped": swap(_[:, 4], _[:, 5]),
    "detections: scores zeroed": at(_[..., 4:], lost),
    "tokens: top class wrong at every token": top_lowered,
    "tokens: top two swapped": top_two_swapped(_[:]),
    "tokens: vocabulary shifted by one": at(_[:], shifted(2)),
    "tokens: last token flat": at(_[:, -1], flat),
    "tokens: two tokens swapped": swap(_[0, 3], _[0, 4]),
    "tokens: one word never chosen": at(_[..., 7], lambda logits: logits - 10),
    "tokens: one word always likely": at(_[..., 7], lambda logits: logits + 6),
    "tokens: half the temperature": at(_[:], lambda logits: 2 * logits + 90),
    "tokens-on-own-offsets: top class wrong at every token": top_lowered,
    "tokens-on-own-offsets: one token flat": at(_[0, 9], flat),
    "close-logits: shifted by one": at(_[:], shifted(1)),
    "close-logits: two rows swapped": swap(0, 1),
    "close-logits: signs flipped about the offset": at(_[:], lambda logits: -140 - logits),
    "classes: top two swapped": top_two_swapped(_[:]),
    "classes: top two swapped in a few rows": top_two_swapped(_[:4]),
    "classes: one row lost": at(300, lost),
    "classes: one sign flipped": one_falls(0.4, -0.4),
    "probabilities: top two swapped in a few rows": top_two_swapped(_[:4]),
    "probabilities: one frame lost": at(_[1, 200], flat),
    "embedding: only the outliers left": at(_[:], lambda e: e * (e > 1000)),
    "embedding: signs flipped but for the outliers": at(_[:], lambda e: np.where(e > 1000, e, -e)),
    "embedding: two rows swapped": swap(0, 2),
    "embedding: its end lost": at(_[:, -16:], lost),
    "hidden-state: one channel lost": at(_[..., 40], lost),
    "hidden-state: one channel half as large again": at(_[..., 40], lambda c: 1.5 * c),
    "hidden-state: tokens shifted by one": at(_[:], shifted(1)),
    "hidden-state: one token repeats its neighbour": swap(_[1, 50], _[1, 51]),
    "channels-of-all-sizes: the smallest lost": at(_[:, 0], lost),
    "channels-of-all-sizes: a small one negated": at(_[:, 3], np.negative),
    "a-quiet-row: lost": at(2, lost),
    "a-quiet-row: doubled": at(2, lambda row: 2 * row),
    "features: one channel lost": at(_[:, 6], lost),
    "features: one corner lost": at(_[0, :, 0, 0], lost),
    "frames: one frame flat": at(31, flat),
    "frames: one frame repeated": swap(30, 31),
    "frames: three pixels reversed": at(_[5, 1, 9, 9:12], np.negative),
    "frames: the border shifted": at(_[..., 0], shifted(2)),
    "mask: a small region inverted": at(_[..., 40:43, 40:43], lambda p: 1 - p),
    "mask: one pixel across the threshold": one_falls(0.58, 0.42),
    "sound: a short gap": at(_[:, 900:930], lost),
    "sound: a click": at(_[:, 900], lambda value: value + 0.5),
}


def corrupted(case: str) -> tuple[np.ndarray, np.ndarray]:
    name = case.partition(":")[0]
    CORRUPTIONS[case](actual := rounded(name).copy(order="C"))
    return actual, right(name)


@pytest.mark.parametrize(("tolerance", "error"), [(0.01, 0), (0.01, 0.003), (0.05, 0.015)])
@pytest.mark.parametrize("name", OUTPUTS)
def test_rounding_passes(name, tolerance, error):
    assert Criteria(tolerance).measure(rounded(name, error), right(name)).fault() is None


@pytest.mark.parametrize("name", OUTPUTS)
def test_bf16_passes_at_its_tolerance(name):
    actual = rounded(name, 0.01).astype("bfloat16").astype(np.float32)
    assert Criteria(0.05).measure(actual, right(name)).fault() is None


@pytest.mark.parametrize("tolerance", [0.01, 0.05])
@pytest.mark.parametrize("case", CORRUPTIONS)
def test_a_corrupted_output_fails(case, tolerance):
    assert Criteria(tolerance).measure(*corrupted(case)).fault()


def test_the_norm_alone_would_pass_most_of_them():
    passed = [sum(relative_error(*corrupted(case)) <= limit for case in CORRUPTIONS) for limit in (0.01, 0.05)]
    assert passed[0] > len(CORRUPTIONS) / 2
    assert passed[1] > len(CORRUPTIONS) * 0.8


@pytest.mark.parametrize("case", CORRUPTIONS)
def test_a_large_enough_tolerance_lets_it_pass(case):
    assert Criteria(10).measure(*corrupted(case)).fault() is None


@pytest.mark.parametrize("name", OUTPUTS)
def test_from_a_tolerance_of_a_tenth_each_value_may_be_off_by_that_share(name):
    expected = right(name)
    assert Criteria(0.1).measure(expected * (1 + 0.099 * np.sign(noise(*expected.shape))), expected).fault() is None


def test_a_large_output_is_measured_in_chunks(monkeypatch):
    monkeypatch.setattr("enginefleet.engine.onnx.accuracy.metrics.criteria._MAX_CHUNK_VALUES", 10_000)
    assert Criteria(0.01).measure(rounded("frames"), right("frames")).fault() is None
    assert (
        "of its values from index 30 of axis 0" in Criteria(0.01).measure(*corrupted("frames: one frame flat")).fault()
    )


@pytest.mark.parametrize("mask", [-np.inf, -3e38, -1e9, -1e4])
def test_masked_logits_hide_nothing(mask):
    expected, actual = right("classes").copy(), rounded("classes").copy()
    expected[:, 30:] = actual[:, 30:] = expected[9] = actual[9] = mask
    assert Criteria(0.01).measure(actual, expected).fault() is None
    actual[3, :30] = 0
    assert Criteria(0.01).measure(actual, expected).fault()


def test_a_near_tie_may_fall_either_way():
    expected = right("classes").copy()
    expected[:, :2] = 9 + np.float32([0.002, 0])
    assert Criteria(0.01).measure(expected[:, [1, 0, *range(2, 100)]], expected).fault() is None


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("hidden-state: one channel half as large again", "in place of"),
        ("tokens: top two swapped", "has its top value along axis 2 at ["),
        ("mask: one pixel across the threshold", "across the threshold 0.5"),
    ],
)
def test_the_message_says_where(case, words):
    assert words in Criteria(0.01).measure(*corrupted(case)).fault()
