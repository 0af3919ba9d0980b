"""The accuracy gate with its defaults, on real models. FP16 arithmetic on the CPU stands in for Triton."""

from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine import verify
from enginefleet.engine.graph import check_model, read_graph
from enginefleet.engine.precision import convert_to_fp16
from enginefleet.engine.reference import Reference
from enginefleet.engine.task import NETWORK_FILE, VERIFIED_FILE, Network, Verified
from tests.onnx_models import normal, overflowing, parse, resnet18, save
from tests.unit.engine.half import HalfPrecision
from tests.unit.engine.specs import span, task, tensor


@pytest.fixture
def gate(tmp_path, monkeypatch):
    def run(source: Path, validation: dict | None = None, **options) -> Verified:
        outputs = [
            tensor(value.name, *(dim.dim_value or -1 for dim in value.type.tensor_type.shape.dim))
            for value in read_graph(source).graph.output
        ]
        network = Network(inputs=check_model(source), outputs=outputs)
        (tmp_path / NETWORK_FILE).write_text(network.model_dump_json())
        engine = HalfPrecision(convert_to_fp16(source, tmp_path))
        monkeypatch.setattr(verify, "serve", lambda *_: nullcontext())
        monkeypatch.setattr(verify, "ServedModel", lambda *_: engine)
        order = task(source.parent, engine={"precision": "fp16", **options}, validation=validation or {})
        verify.verify(order.replace(engine=tmp_path), tmp_path)
        return Verified.model_validate_json((tmp_path / VERIFIED_FILE).read_bytes())

    return run


def test_resnet18_passes_in_fp16(gate, tmp_path):
    weights = Path(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    verified = gate(save(resnet18(weights), tmp_path / "source"), max_batch_size=4)
    assert 1e-4 < verified.measurements.relative_error < 0.005
    assert verified.interface.max_batch_size == 4


def test_minilm_passes_in_fp16(gate):
    source = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    verified = gate(source, profiles=[{"*": span([1, 1], [8, 128], [4, 32])}])
    assert 1e-4 < verified.measurements.relative_error < 0.005
    assert verified.interface.max_batch_size == 8
    assert "dynamic_batching" in "".join(verified.repository.texts.values())
    assert verified.measurements.latency_milliseconds > 0


@pytest.mark.parametrize("validation", [{}, {"compareOutputs": False}, {"maxRelativeError": 100}])
def test_an_overflow_inside_the_graph_fails_whatever_the_settings(gate, tmp_path, validation):
    with pytest.raises(Failure) as raised:
        gate(save(overflowing(), tmp_path / "source"), validation, max_batch_size=4)
    assert raised.value.reason is Reason.ACCURACY_LOSS
    assert "output 'y' has NaN or Inf" in raised.value.message


def test_a_clamped_scalar_fails_at_the_gate(gate, tmp_path):
    model = parse("g (float[1, 8] x) => (float[1, 8] y) { y = Div(x, scale) }", scale=np.array(131008, np.float32))
    with pytest.raises(Failure, match=r"relative error (1|0\.99\d) "):
        gate(save(model, tmp_path / "source"))


def test_the_users_samples_and_tolerance_replace_the_defaults(gate, tmp_path):
    samples = [{"x": {"shape": [1, 2], "data": [0.1234, -0.2345]}}]
    with pytest.raises(Failure, match="the limit is 1e-06"):
        gate(save(overflowing(), tmp_path / "source"), {"samples": samples, "maxRelativeError": 1e-6}, max_batch_size=4)


def test_an_axis_of_time_is_served_without_batching(gate, tmp_path):
    model = parse("g (float[time, 4] x) => (float[time, 4] y) { y = Softmax<axis = 0>(x) }")
    verified = gate(save(model, tmp_path / "source"), max_batch_size=8)
    assert verified.interface.max_batch_size == 0
    assert verified.interface.accepted_shapes == [{"x": span([1, 4], [8, 4])}]
    assert "dynamic_batching" not in "".join(verified.repository.texts.values())


def test_the_stand_in_rounds_between_operators(tmp_path):
    model = parse("g (float[8] x) => (float[8] y) { a = Add(x, c) y = Sub(a, c) }", c=np.array(4096, np.float32))
    source, inputs = save(model, tmp_path / "source"), {"x": normal(8) / 8}
    assert Reference(source).run(inputs)["y"].any()
    assert not HalfPrecision(convert_to_fp16(source, tmp_path)).infer(inputs)["y"].any()
