"""The division of the samples' rows, and the requests that are made of them."""

import numpy as np

from enginefleet.engine.onnx.inputs.padding import token_masks
from enginefleet.engine.onnx.inputs.sample_rows import MOST_ROWS, as_requests, distinct_rows, divide
from tests.unit.engine.specs import span, tensor

X = [tensor("x", -1, 1)]


def column(values) -> dict[str, np.ndarray]:
    return {"x": np.array(values, np.float32)[:, np.newaxis]}


def halves(*samples) -> list[list[float]]:
    return [[row["x"].item() for row in half] for half in divide(distinct_rows(samples, X, rows_mix=False))]


def test_order_and_duplicates_change_nothing_and_no_row_is_on_both_sides():
    calibrating, held_out = halves(column(range(100)))
    assert halves(column(range(99, -1, -1)), column([7] * 50)) == [calibrating, held_out]
    assert sorted(calibrating + held_out) == list(range(100))
    assert 18 <= sum(value < 50 for value in held_out) <= 32
    assert 18 <= sum(value % 2 for value in held_out) <= 32


def test_a_large_file_is_sampled_throughout():
    calibrating, held_out = halves(column(range(5000)))
    assert len(calibrating) == len(held_out) == MOST_ROWS // 2
    assert 2200 < np.mean(held_out) < 2800
    assert halves(column(range(4999, -1, -1))) == [calibrating, held_out]


def test_one_text_in_two_paddings_is_one_row():
    ids = [np.array([[5, 6, 7, *[0] * padding]]) for padding in (0, 4)]
    samples = [{"ids": each, "attention_mask": (each > 0).astype(int)} for each in ids]
    assert len(distinct_rows(samples, [tensor(name, -1, -1) for name in samples[0]], rows_mix=False)) == 1


def test_only_a_tokenizers_mask_marks_padding():
    masks = {"attention_mask": [[1, 1, 0], [0, 1, 1]], "key_padding_mask": [[0, 0, 1]], "loss_mask": [[1, 0, 1]]}
    assert list(token_masks({name: np.array(mask) for name, mask in masks.items()})) == ["attention_mask"]


def test_a_fixed_batch_stays_together_and_a_setting_goes_with_every_row():
    inputs, sample = [tensor("x", 2, 1), tensor("gain", 1)], column(range(6)) | {"gain": np.ones(1)}
    profile = {"x": span([2, 1], [2, 1]), "gain": span([1], [1])}
    requests = as_requests(distinct_rows([sample], inputs, rows_mix=False), [profile], rows_mix=False)
    assert sorted(request["x"].ravel().tolist() for request in requests) == [[0, 1], [2, 3], [4, 5]]
    assert all(request["gain"].shape == (1,) for request in requests)


def test_requests_fit_the_profiles():
    rows = [{"x": np.ones((1, length))} for length in [4] * 5 + [20, 99]]
    profiles = [{"x": span([2, 1], [4, 8])}, {"x": span([1, 9], [2, 32])}]
    assert [r["x"].shape for r in as_requests(rows, profiles, rows_mix=False)] == [(4, 4), (2, 4), (1, 20), (1, 32)]
