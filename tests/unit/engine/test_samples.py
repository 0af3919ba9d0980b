import numpy as np
import pytest

from enginefleet.api.build import Validation
from enginefleet.engine.graph import graph_inputs
from enginefleet.engine.samples import Sampler
from tests.onnx_models import dense, encoder, normal, parse
from tests.unit.engine.specs import span


def sampler(model, *samples) -> Sampler:
    return Sampler(model, graph_inputs(model), Validation(samples=list(samples)).samples)


def tokens() -> dict[str, np.ndarray]:
    return sampler(encoder()).at(dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), (64, 32)))


def test_ids_cover_their_own_tables_and_no_more():
    inputs = tokens()
    assert set(inputs["input_ids"].flat) == set(range(50))
    assert set(inputs["token_type_ids"].flat) == {0, 1}
    assert {array.dtype for array in inputs.values()} == {np.dtype(np.int64)}


def test_a_mask_is_ones_and_then_padding():
    mask = tokens()["attention_mask"]
    assert mask[:, :16].all()
    assert not mask.all()
    assert (np.diff(mask) <= 0).all()


def test_every_node_draws_the_same_inputs():
    np.testing.assert_equal(tokens(), tokens())


def test_positions_count_up_within_their_table():
    model = parse("g (int32[b, t] position_ids) => (float[b, t, 2] y) { y = Gather(w, position_ids) }", w=normal(4, 2))
    assert sampler(model).at({"position_ids": [2, 6]})["position_ids"].tolist() == [[0, 1, 2, 3, 0, 1]] * 2


@pytest.mark.parametrize(
    ("kind", "dtype", "low", "high"),
    [("uint8", np.uint8, 0, 255), ("int8", np.int8, -128, 127), ("int32", np.int32, 1, 1), ("bool", np.bool_, 0, 1)],
)
def test_other_whole_numbers_stay_in_a_safe_range(kind, dtype, low, high):
    model = parse(f"g ({kind}[b, n] x) => ({kind}[b, n] y) {{ y = Identity(x) }}")
    drawn = sampler(model).at({"x": [64, 64]})["x"]
    assert (drawn.dtype, drawn.min(), drawn.max()) == (dtype, low, high)


def test_each_distinct_corner_of_each_profile_is_a_case():
    profiles = [{"x": span([1, 32], [8, 32], [4, 32])}, {"x": span([8, 32], [16, 32])}]
    assert [(case.label, len(case.inputs["x"])) for case in sampler(dense()).cases(profiles)] == [
        ("the min shapes of profile 0", 1),
        ("the opt shapes of profile 0", 4),
        ("the max shapes of profile 0", 8),
        ("the opt shapes of profile 1", 16),
    ]


def test_samples_are_repeated_or_cut_to_each_corner_and_sent_whole_where_they_fit():
    model = parse("g (int64[b, n] x) => (int64[b, n] y) { y = Identity(x) }")
    samples = [{"x": {"shape": [1, 2], "data": [1, 2]}}, {"x": {"shape": [1, 4], "data": [3, 4, 5, 6]}}]
    cases = sampler(model, *samples).cases([{"x": span([1, 1], [3, 3])}])
    assert {case.label: case.inputs["x"].tolist() for case in cases} == {
        "the min shapes of profile 0": [[1]],
        "the opt shapes of profile 0": [[1, 2, 1], [3, 4, 5], [1, 2, 1]],
        "sample 0": [[1, 2]],
    }
