"""Outputs that can differ between two correct engines. Each kind passes as it is, and fails once it is corrupted."""

import numpy as np
import pytest

from enginefleet.diagnosis import Failure, Reason
from tests.onnx_models import normal, parse


def scored(outputs: str, body: str, classes: int = 3000, **weights):
    """Each row gets many scores, of which the best lie close together."""
    text = f"g (float[n, 24] x) => ({outputs}) {{ logits = MatMul(x, w) scores = Sigmoid(logits) {body} }}"
    return parse(text, w=normal(24, classes) / 10, **{name: np.asarray(value) for name, value in weights.items()})


def ranking():
    return scored("float[n, 60] best, int64[n, 60] y", "best, y = TopK(scores, k)", k=[60])


def detector():
    body = "best, at = TopK(scores, k) y = Gather(anchors, at) kind = Mod(at, kinds)"
    return scored("float[n, 60, 4] y, int64[n, 60] kind", body, k=[60], kinds=7, anchors=normal(3000, 4))


def segmenter():
    """Three of its six classes can hardly be told apart."""
    body = "alike = MatMul(x, v) cells = Reshape(alike, grid) y = ArgMax<axis = 2>(cells)"
    classes = normal(24, 500, 4)[:, :, [0, 0, 0, 1, 2, 3]] + normal(24, 500, 6) / 300
    return scored("int64[n, 500, 1] y", body, v=classes.reshape(24, 3000) / 10, grid=[0, 500, 6])


def codebook():
    body = "cells = Reshape(scores, grid) code = ArgMax<axis = 2, keepdims = 0>(cells) y = Gather(book, code)"
    return scored("float[n, 100, 8] y", body, grid=[0, 100, 30], book=normal(30, 8))


def painter():
    return scored("int32[n, 3000] y", "bright = Mul(scores, top) y = Cast<to = 6>(bright)", top=np.float32(4095))


def finder():
    body = "hit = Greater(scores, bar) at = NonZero(hit) y = Transpose(at)"
    return scored("int64[found, 2] y", body, bar=np.float32(0.6))


def suppressor():
    body = """by_class = Unsqueeze(scores, one) size = Shape(x) rows = Slice(size, zero, one)
        shape = Concat<axis = 0>(rows, rest) each = Expand(boxes, shape)
        y = NonMaxSuppression(each, by_class, most, overlap, bar)"""
    corners = normal(1, 300, 2) * 9
    limits = {"most": [300], "overlap": np.float32([0.5]), "bar": np.float32([0.55])}
    boxes = np.concatenate([corners, corners + 1], axis=2)
    return scored("int64[found, 3] y", body, 300, one=[1], zero=[0], rest=[1, 1], boxes=boxes, **limits)


def noisy():
    return scored("float[n, 16] y", "noise = RandomNormalLike<scale = 0.3>(logits) y = Add(logits, noise)", 16)


def one_noise_for_all():
    return scored("float[n, 16] y", "gain = RandomUniform<shape = [1]>() y = Mul(scores, gain)", 16)


def sampler():
    body = "noise = RandomUniformLike(scores) drawn = Add(scores, noise) y = ArgMax<axis = 1>(drawn)"
    return scored("int64[n, 1] y", body, 16)


def unlikely():
    return scored("float[n, 16] y", "low = Sub(logits, prior) y = Sigmoid(low)", 16, prior=np.float32(16))


def faint():
    return scored("float[n, 16] y", "y = Mul(logits, scale)", 16, scale=np.float32(1e-6))


def on_an_offset():
    return scored("int64[n, 1] y", "low = Add(logits, offset) y = ArgMax<axis = 1>(low)", 50, offset=np.float32(-70))


def labeller():
    return scored("int64[n, 500, 1] y", "cells = Reshape(logits, grid) y = ArgMax<axis = 2>(cells)", grid=[0, 500, 6])


def masker():
    return scored("bool[n, 3000] y", "y = Greater(scores, bar)", bar=np.float32(0.5))


def one_box():
    body = "box = Mul(logits, pixels) score = ReduceMax<axes = [1]>(scores) y = Concat<axis = 1>(box, score)"
    return scored("float[n, 5] y", body, 4, pixels=np.float32(2000))


def best_boxes():
    body = """best, at = TopK(scores, k) boxes = Gather(anchors, at) column = Unsqueeze(best, last)
        y = Concat<axis = 2>(boxes, column)"""
    return scored("float[n, 60, 5] y", body, k=[60], last=[2], anchors=normal(3000, 4) * 300)


def noisy_beside_small():
    body = "noise = RandomNormalLike<scale = 300.0>(logits) y = Concat<axis = 1>(noise, logits)"
    return scored("float[n, 32] y", body, 16)


def at(where, change):
    def corrupt(y):
        y = y.copy()
        y[where] = change(y[where])
        return y

    return corrupt


KINDS = [
    (on_an_offset, "ArgMax", lambda y: (y + 1) % 50),
    (labeller, "ArgMax", at(np.s_[0, 7], lambda label: (label + 1) % 6)),
    (masker, "Greater", at(np.s_[0, :5], np.logical_not)),
    (one_box, "Relative L2 error", at(np.s_[:, 4], np.zeros_like)),
    (best_boxes, "TopK", at(np.s_[..., 4], np.zeros_like)),
    (noisy_beside_small, "repeated runs", at(np.s_[:, 16:], np.negative)),
    (ranking, "Near ties may fall either way in TopK", lambda y: y[:, ::-1]),
    (ranking, "Share of differing values", lambda y: np.repeat(y[:, ::2], 2, axis=1)),
    (ranking, "TopK", lambda y: y + 3000),
    (detector, "TopK", lambda y: y[:, :, ::-1]),
    (detector, "TopK", lambda y: y * np.float32(1.05)),
    (detector, "TopK", lambda y: y[:, ::-1]),
    (segmenter, "Near ties may fall either way in ArgMax", lambda y: (y + 1) % 6),
    (codebook, "ArgMax", lambda y: np.roll(y, 1, axis=1)),
    (painter, "Cast", lambda y: y + 200),
    (finder, "Greater", lambda y: y[: len(y) // 2]),
    (finder, "Greater", lambda y: y + np.array([0, 1])),
    (suppressor, "NonMaxSuppression", lambda y: y[::2]),
    (noisy, "since it depends on RandomNormalLike", lambda y: y + np.float32(0.3)),
    (noisy, "repeated runs", lambda y: y[:, ::-1]),
    (noisy, "repeated runs", lambda y: y * np.float32(1.3)),
    (one_noise_for_all, "RandomUniform", lambda y: -y),
    (sampler, "RandomUniformLike", lambda y: y // 4),
    (unlikely, "Relative L2 error", lambda y: y + np.float32(1e-4)),
    (faint, "Relative L2 error", lambda y: y * np.float32(2)),
]


@pytest.mark.parametrize(("model", "words", "corrupt"), KINDS, ids=[kind[0].__name__ for kind in KINDS])
def test_a_correct_engine_passes_and_a_corrupted_one_does_not(verify_model, model, words, corrupt):
    assert words in verify_model(model(), max_batch_size=4).interface.comparisons["y"]

    with pytest.raises(Failure, match="output 'y'") as raised:
        verify_model(model(), max_batch_size=4, fault=lambda answer, _: {"y": corrupt(answer["y"])})
    assert raised.value.reason is Reason.ACCURACY_LOSS


def test_probabilities_may_underflow(verify_model):
    verified = verify_model(unlikely(), max_batch_size=4, fault=lambda answer, _: {"y": np.zeros_like(answer["y"])})
    assert "Where values are tiny" in verified.interface.comparisons["y"]


def test_probabilities_that_matter_get_no_such_allowance(verify_model):
    with pytest.raises(Failure, match=r"relative error 0\.01"):
        verify_model(scored("float[n, 16] scores", "", 16), fault=lambda answer, _: {"scores": answer["scores"] * 1.02})


def test_tiny_values_in_fp32_are_held_to_their_own_scale(verify_model):
    with pytest.raises(Failure, match="relative error"):
        verify_model(faint(), precision="fp32", fault=lambda answer, _: {"y": answer["y"] * np.float32(1.01)})


def test_an_engine_may_draw_the_same_numbers_for_each_request(verify_model):
    answers = {}

    def remembered(answer, inputs):
        return answers.setdefault(inputs["x"].tobytes(), answer)

    verify_model(noisy(), max_batch_size=1, fault=remembered)
    assert len(answers) < len(verify_model.requests)


def test_an_output_beside_a_random_one_is_compared_exactly(verify_model):
    model = scored("float[n, 16] y, float[n, 16] scores", "y = RandomNormalLike(logits)", 16)
    with pytest.raises(Failure, match=r"output 'scores' has relative error 0\.0[23]"):
        verify_model(model, fault=lambda answer, _: {"scores": answer["scores"] * np.float32(1.03)})


def test_a_random_output_that_repeats_by_chance_is_not_taken_for_rows_that_mix(verify_model):
    body = "toss = RandomUniformLike(scores) y = Less(toss, odds)"
    for _ in range(8):
        assert verify_model(
            scored("bool[n, 1] y", body, 1, odds=np.float32(0.8)), max_batch_size=4
        ).interface.joining.enabled
