"""A quantized engine is compared with the float graph. It rounds differently from the CPU, as a GPU would."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import quantize_static

from e2e.simulation.inside.graph import round_differently
from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.onnx.accuracy.metrics.tolerance import relative_error
from enginefleet.engine.onnx.accuracy.quantization_error import float_graph, quantized_graph
from enginefleet.engine.onnx.accuracy.reference import OnnxRuntimeSession
from enginefleet.engine.onnx.graph.loading import read_graph
from tests.onnx_models import parse, save

RANDOM = np.random.default_rng(3)
WEIGHTS = {f"w{layer}": (RANDOM.standard_normal((48, 48)) / 4).astype(np.float32) for layer in range(9)}
INPUTS = {"x": RANDOM.standard_normal((16, 20, 48)).astype(np.float32)}


def deep(directory: Path, outputs: str = "float[n, 20, 48] y", end: str = "y = Identity(h9)", **more) -> Path:
    layers = " ".join(f"m{n} = MatMul(h{n}, w{n}) h{n + 1} = Tanh(m{n})" for n in range(9))
    model = parse(f"g (float[n, 20, 48] x) => ({outputs}) {{ h0 = Identity(x) {layers} {end} }}", **WEIGHTS, **more)
    model.opset_import.pop()
    return save(model, directory / "float")


def quantized(source: Path, gain: float = 1, operators=("MatMul",), **extra) -> Path:
    """`gain` is that of the inputs on which it is calibrated."""
    batches = iter([{"x": INPUTS["x"] * np.float32(gain)}])
    (path := source.parent.with_name("int8") / "model.onnx").parent.mkdir(exist_ok=True)
    options = {"op_types_to_quantize": list(operators), "extra_options": {"ActivationSymmetric": True, **extra}}
    quantize_static(source, path, SimpleNamespace(get_next=lambda: next(batches, None)), **options)
    return path


def on_a_gpu(path: Path, corrupt=lambda y: y):
    round_differently(model := read_graph(path))
    run = OnnxRuntimeSession(path, model).run
    return lambda _, inputs: {name: corrupt(answer) for name, answer in run(inputs).items()}


def refusal(verify_model, path: Path, corrupt=lambda y: y, validation=None) -> str:
    with pytest.raises(Failure) as raised:
        verify_model(path, validation, precision=None, fault=on_a_gpu(path, corrupt))
    assert raised.value.reason is Reason.ACCURACY_LOSS
    return raised.value.message


def test_a_correct_engine_passes_though_it_is_far_from_the_cpus_run(verify_model, tmp_path):
    path = quantized(source := deep(tmp_path))
    engine = on_a_gpu(path)(None, INPUTS)["y"]
    assert relative_error(engine, OnnxRuntimeSession(path).run(INPUTS)["y"]) > 0.05

    verified = verify_model(path, precision=None, fault=on_a_gpu(path))

    true_error = relative_error(engine, OnnxRuntimeSession(source).run(INPUTS)["y"])
    assert verified.measurements.relative_error == pytest.approx(true_error, rel=0.35)
    assert verified.measurements.compared_with.startswith("The float graph")
    assert "room for the graph's own rounding of 0." in verified.interface.comparisons["y"]


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda y: y * np.float32(1.25),
        lambda y: y * (np.arange(48) != 7),
        lambda y: y * (np.arange(20) != 19)[:, np.newaxis],
        lambda y: np.roll(y, 1, axis=1),
    ],
    ids=["scaled", "channel-lost", "token-lost", "shifted"],
)
def test_a_broken_engine_fails(verify_model, tmp_path, corrupt):
    assert "output 'y' " in refusal(verify_model, quantized(deep(tmp_path)), corrupt)


@pytest.mark.parametrize("gain", [40, 0.05], ids=["too-coarse", "cut-off"])
def test_a_file_that_its_calibration_ruined_is_refused_unless_the_user_accepts_that(verify_model, tmp_path, gain):
    path = quantized(deep(tmp_path), gain)
    assert "loses too much accuracy in the quantization itself: on generated inputs" in refusal(verify_model, path)
    accepted = verify_model(path, {"maxRelativeError": 2}, precision=None, fault=on_a_gpu(path))
    assert accepted.measurements.relative_error > 0.4


def test_scores_that_are_quantized_in_the_steps_of_boxes_are_refused(verify_model, tmp_path):
    end = "boxes = Mul(h9, pixels) scores = Sigmoid(m8) y = Concat<axis = 2>(boxes, scores)"
    source = deep(tmp_path, "float[n, 20, 96] y", end, pixels=np.float32(640))
    path = quantized(source)
    verify_model(path, precision=None, fault=on_a_gpu(path))
    assert "in the quantization itself" in refusal(
        verify_model, quantized(source, operators=("MatMul", "Mul", "Concat", "Sigmoid"))
    )


def test_choices_may_change_as_much_as_in_the_graphs_own_runs(verify_model, tmp_path):
    path = quantized(deep(tmp_path, "int64[n, 20, 1] y", "y = ArgMax<axis = 2>(m8)"))
    assert verify_model(path, precision=None, fault=on_a_gpu(path)).measurements.relative_error is not None
    assert "output 'y' " in refusal(verify_model, path, lambda y: (y + 1) % 48)
    assert "output 'y' " in refusal(verify_model, quantized(tmp_path / "float/model.onnx", gain=40))


def test_where_the_file_has_the_float_weights_the_float_graph_is_the_original(tmp_path):
    path = quantized(source := deep(tmp_path), AddQDQPairToWeight=True)
    np.testing.assert_allclose(
        OnnxRuntimeSession(path, float_graph(path)).run(INPUTS)["y"],
        OnnxRuntimeSession(source).run(INPUTS)["y"],
        atol=1e-4,
    )


@pytest.mark.parametrize(
    ("output", "body", "is_pair"),
    [
        ("float", "q = QuantizeLinear(x, s, z) t = Transpose(q) y = DequantizeLinear(t, same, z)", True),
        ("float", "q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, other, z)", False),
        ("int8", "y = QuantizeLinear(x, s, z)", False),
    ],
    ids=["moved-between", "rescaled", "an-output"],
)
def test_the_float_graph_lacks_only_pairs_that_do_nothing_but_round(tmp_path, output, body, is_pair):
    scales = {"s": np.float32(0.1), "same": np.float32(0.1), "other": np.float32(0.2), "z": np.int8(0)}
    path = save(model := parse(f"g (float[4, 4] x) => ({output}[4, 4] y) {{ {body} }}", **scales), tmp_path)
    assert bool(quantized_graph(path, model)) == is_pair
    onnx.checker.check_model(float_graph(path), full_check=True)
