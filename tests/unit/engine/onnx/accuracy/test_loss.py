"""The loss over many rows, and which of `validation`'s limits each output gets."""

import numpy as np
import pytest

from enginefleet.api.spec.build import Validation
from enginefleet.engine.onnx.accuracy.loss import LossMeter
from tests.onnx_models import normal, small

TWO = "(float[n, 16] x) => (float[n, 16] logits, float[n, 16] embedding) { logits = MatMul(x, w) embedding = Relu(x) }"
RIGHT = normal(40, 16)


def losses(graph, expected, actual, inputs=None, **limits):
    meter = LossMeter(small(graph), Validation(samples_uri="s3://b/s.npz", **limits), is_quantized=True)
    return meter.compare([(inputs or {}, expected, expected | actual)])


def test_the_figures_are_the_usual_ones():
    wrong, both = RIGHT + normal(16, 40).T / 4, {"logits": RIGHT, "embedding": RIGHT}
    loss = losses(TWO, both, {"logits": wrong}).overall
    cosines = (wrong * RIGHT).sum(1) / np.linalg.norm(wrong, axis=1) / np.linalg.norm(RIGHT, axis=1)
    assert loss.relative_error == pytest.approx(np.linalg.norm(wrong - RIGHT) / np.linalg.norm(RIGHT), abs=1e-3)
    assert loss.cosine == pytest.approx(cosines.mean(), abs=2e-5)
    assert loss.top_class_agreement == (wrong.argmax(1) == RIGHT.argmax(1)).mean() < 1


def test_agreement_frees_only_the_class_scores_from_the_default():
    both = {"logits": RIGHT, "embedding": RIGHT}
    assert not losses(TWO, both, {"logits": RIGHT * 2}, min_top_class_agreement=1).fault()
    fault = losses(TWO, both, {"embedding": RIGHT * 2}, min_top_class_agreement=1).fault()
    assert fault == "output 'embedding' has relative error 1, and the default limit is 0.01"


def test_the_default_sees_wrong_scores_on_a_common_offset():
    right = {"logits": RIGHT + 1000, "embedding": RIGHT + 150}
    found = losses(TWO, right, {name: array[::-1] for name, array in right.items()})
    assert found.overall.relative_error < 0.01
    assert found.faults()["logits"].endswith("and the default is 0.99")
    assert found.faults()["embedding"].endswith("times the limit")


def test_probabilities_beside_large_boxes_are_measured_by_themselves():
    graph = "(float[n, 16] x) => (float[n, 32] y) { p = Sigmoid(x) y = Concat<axis = 1>(x, p) }"
    right, wrong = (np.hstack([RIGHT * 600, np.full_like(RIGHT, score)]) for score in (0.8, 0.4))
    assert losses(graph, {"y": right}, {"y": wrong}).overall.relative_error == 0.5


def test_an_embedding_as_long_as_the_mask_is_not_taken_for_tokens():
    graph = (
        "(float[n, t] mask) => (float[n, 16] pooled, float[n, t] tags) { pooled = MatMul(mask, w) tags = Relu(mask) }"
    )
    mask = np.tile(np.arange(16) < 8, (40, 1))
    wrong = RIGHT * mask
    found = losses(graph, {"pooled": RIGHT, "tags": RIGHT}, {"pooled": wrong, "tags": wrong}, {"mask": mask})
    assert list(found.faults()) == ["pooled"]


def test_an_argmax_is_a_top_class():
    graph = "(float[n, 16] x) => (int64[n] y) { y = ArgMax<axis = 1, keepdims = 0>(x) }"
    found = losses(graph, {"y": np.arange(10)}, {"y": np.arange(10) % 9}, min_top_class_agreement=0.9)
    assert (found.overall.top_class_agreement, found.overall.cosine, found.fault()) == (0.9, None, None)
