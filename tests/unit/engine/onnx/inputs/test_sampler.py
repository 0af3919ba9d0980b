"""The inputs of the accuracy check: generated values that suit each input, and the user's samples at any shape."""

import numpy as np
import pytest

from enginefleet.api.spec.build import Validation
from enginefleet.engine.onnx.graph.loading import graph_inputs
from enginefleet.engine.onnx.inputs.generator import ValueStyle
from enginefleet.engine.onnx.inputs.name_hints import InputKind, guess_input_kind
from enginefleet.engine.onnx.inputs.request_cases import sample_requests
from enginefleet.engine.onnx.inputs.sampler import Sampler
from enginefleet.engine.profiles.from_spec import corner_shapes
from tests.onnx_models import encoder, normal, parse, small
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
def test_other_integers_stay_in_a_safe_range(kind, dtype, low, high):
    model = parse(f"g ({kind}[b, n] x) => ({kind}[b, n] y) {{ y = Identity(x) }}")
    drawn = sampler(model).at({"x": [64, 64]})["x"]
    assert drawn.dtype == dtype
    assert drawn.min() == low
    assert drawn.max() == high


@pytest.mark.parametrize(
    ("declared", "shape", "usual", "large"),
    [
        ("float[b, 3, h, w] inputImage", [2, 3, 32, 32], (0, 1), (0, 255)),
        ("float[b, 3, h, w] raw_pixels", [2, 3, 32, 32], (0, 255), (0, 255)),
        ("int32[b, n] file_bytes", [2, 9000], (0, 255), (0, 255)),
        ("int64 sr", [1], (16_000, 16_000), (16_000, 16_000)),
        ("int64[b, 2] orig_target_sizes", [2, 2], (640, 640), (640, 640)),
        ("float[1] iou_threshold", [1], (0.5, 0.5), (0.5, 0.5)),
        ("int64[b] wav_lens", [1], (1, 1), (480_000, 480_000)),
    ],
)
def test_values_follow_an_inputs_name(declared, shape, usual, large):
    name = declared.split()[-1]
    source = sampler(parse(f"g ({declared}) => (float[1] y) {{ y = Identity({name}) }}"))
    drawn = [source.generated_at({name: shape}, style)[name] for style in (ValueStyle.SUGGESTED, ValueStyle.LARGE)]
    assert [(array.min(), array.max()) for array in drawn] == [usual, large]


def test_sound_for_a_log_spectrum_is_also_tried_at_16_bits():
    source = sampler(parse("g (float[b, num_samples] x) => (float[b, n] y) { power = Mul(x, x) y = Log(power) }"))
    peaks = [
        abs(source.generated_at({"x": [2, 90_000]}, style)["x"]).max()
        for style in (ValueStyle.SUGGESTED, ValueStyle.LARGE)
    ]
    assert peaks == [1, 32_767]


@pytest.mark.parametrize(
    ("name", "rank", "expected_kind"),
    [
        ("attentionMask", 2, InputKind.MASK),
        ("pixel_mask", 3, InputKind.MASK),
        ("wav_lens", 1, InputKind.LENGTH),
        ("image_shape", 2, InputKind.SIZE),
        ("multi_scale_image", 4, InputKind.IMAGE),
        ("pixel_values", 4, InputKind.NORMALIZED_IMAGE),
        ("image_embeddings", 4, InputKind.FEATURES),
        ("input_values", 2, InputKind.NORMALIZED_SOUND),
        ("audio_mel", 3, InputKind.SPECTRUM),
        ("batch_size", 1, InputKind.UNKNOWN),
    ],
)
def test_a_name_suggests_one_kind_of_input(name, rank, expected_kind):
    assert guess_input_kind(name, rank) is expected_kind


@pytest.mark.parametrize(
    ("declared", "body", "shape"),
    [
        ("float[b, t] waveform", "y = Identity(waveform)", [2, 64_000]),
        ("float[b, t, 1] audio", "y = Identity(audio)", [2, 64_000, 1]),
        ("float[b, t] x", "u = Unsqueeze(x, second) y = Conv(u, kernel)", [2, 64_000]),
    ],
)
def test_sound_has_harmonics_little_treble_and_pauses(declared, body, shape):
    name = declared.split()[-1]
    model = small(f"({declared}) => (float[] y) {{ {body} }}", kernel=normal(4, 1, 10))
    frames = sampler(model).at({name: shape})[name].reshape(-1, 800)

    levels, power = frames.std(axis=1), abs(np.fft.rfft(frames * np.hanning(800))) ** 2
    assert np.quantile(levels, 0.1) < levels.max() / 100
    assert power[:, 200:].sum() < power.sum() / 20
    loudest = frames[levels.argmax()]
    assert max(np.corrcoef(loudest[lag:], loudest[:-lag])[0, 1] for lag in range(50, 220)) > 0.5


@pytest.mark.parametrize(
    ("declared", "shape", "colours"),
    [
        ("float[b, 3, h, w] x", [2, 3, 96, 128], 1),
        ("float[b, 3, h, w] samples", [2, 3, 96, 128], 1),
        ("uint8[b, h, w, 3] image", [2, 96, 128, 3], 3),
    ],
)
def test_pictures_are_smooth_with_flat_areas_and_edges(declared, shape, colours):
    name = declared.split()[-1]
    drawn = sampler(parse(f"g ({declared}) => (float[1] y) {{ y = Identity({name}) }}")).at({name: shape})[name]

    planes = np.moveaxis(drawn, colours, 1).astype(float)
    steps = abs(np.diff(planes)) / np.ptp(planes)
    assert np.median(steps) < 0.06
    assert (steps == 0).mean() > 0.05
    assert steps.max() == 1


@pytest.mark.parametrize(
    "lookup",
    [
        "t = Reshape(flat, rows) y = Gather(t, ids)",
        "r = Reshape(flat, rows) h = Cast<to = 10>(r) t = Cast<to = 1>(h) y = Gather(t, ids)",
        "r = Reshape(flat, rows) m = Mul(r, r) t = Transpose(m) y = Gather<axis = 1>(t, ids)",
        "t = Reshape(flat, rows) own = Gather<axis = 1>(ids, first) i = Max(zero, own) y = Gather(t, i)",
    ],
)
def test_ids_cover_a_table_that_the_graph_computes(lookup):
    model = small(f"(int64[b, n] ids) => (float[] y) {{ {lookup} }}", flat=normal(200), rows=[-1, 4])
    assert set(sampler(model).at({"ids": [64, 32]})["ids"].flat) == set(range(50))


def test_values_follow_an_inputs_use():
    model = parse(
        """g (float[b, n] a, float[b, n] c) => (float[b, n] y, float[b, n, 2] z) {
            y = Div(a, full) ids = Cast<to = 7>(c) z = Gather(table, ids) }""",
        full=np.array(127.5, np.float32),
        table=normal(9, 2),
    )
    drawn = sampler(model).at({"a": [9, 999], "c": [9, 999]})
    assert drawn["a"].max() == 255
    assert set(drawn["c"].flat) == set(range(9))


def test_lengths_stay_within_the_axis_that_they_measure():
    model = parse("g (float[b, 4, t] mel, int64[b] lengths) => (float[b, 4, t] y) { y = Identity(mel) }")
    shapes = {"mel": [16, 4, 21], "lengths": [16]}
    seeded = sampler(model).at(shapes)["lengths"]
    assert 10 < seeded.min() < seeded.max() == 21
    sample = {"mel": {"shape": [1, 4, 50], "data": [0] * 200}, "lengths": {"shape": [1], "data": [50]}}
    assert set(sampler(model, sample).at(shapes)["lengths"]) == {21}


def test_each_distinct_corner_of_each_profile_is_a_case():
    profiles = [{"x": span([1, 32], [8, 32], [4, 32])}, {"x": span([8, 32], [16, 32])}]
    assert [(label, shapes["x"][0]) for label, shapes in corner_shapes(profiles)] == [
        ("the min shapes of profile 0", 1),
        ("the opt shapes of profile 0", 4),
        ("the max shapes of profile 0", 8),
        ("the opt shapes of profile 1", 16),
    ]


def test_samples_are_repeated_or_cut_to_any_shape_and_sent_whole_where_they_fit():
    model = parse("g (int64[b, n] x) => (int64[b, n] y) { y = Identity(x) }")
    given = [([1, 2], [1, 2]), ([1, 4], [3, 4, 5, 6]), ([4, 1], [7, 8, 9, 0])]
    samples = sampler(model, *({"x": {"shape": shape, "data": data}} for shape, data in given))
    assert samples.at({"x": [3, 3]})["x"].tolist() == [[1, 2, 1], [3, 4, 5], [7, 7, 7]]
    requests = sample_requests(samples.samples, [{"x": span([1, 1], [3, 3])}])
    assert {label: inputs["x"].tolist() for label, inputs in requests} == {
        "sample 0": [[1, 2]],
        "sample 2, from row 0": [[7], [8], [9]],
        "sample 2, from row 3": [[0]],
    }
