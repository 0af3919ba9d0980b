"""Models as they are exported: with dynamic axes, rows that mix, samples of their own, or quantized."""

import io

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from e2e.harness.lab import DRAIN_SECONDS
from e2e.simulation import gpus
from tests.onnx_models import normal, parse

QUICK = {"rollout": {"drainSeconds": DRAIN_SECONDS, "minReadySeconds": 1}}
WORDS, PLACES = normal(30, 4), normal(48, 4)


def encoder_of_48_places():
    return parse(
        """g (int64[batch, tokens] ids) => (float[batch, tokens, 4] y) {
            length = Shape<start = 1>(ids)
            used = Slice(places, zero, length, zero)
            meanings = Gather(words, ids)
            y = Add(meanings, used)
        }""",
        words=WORDS,
        places=PLACES,
        zero=np.array([0]),
    )


def centred():
    return parse("g (float[n, 4] x) => (float[n, 4] y) { [centre] mean = ReduceMean<axes = [0]>(x) y = Sub(x, mean) }")


def norm_for_faint_values():
    """Exported in FP16, where its squares overflow on noise of the usual size."""
    return parse(
        """g (float[n, 4] x) => (float[n, 4] y) {
            half = Cast<to = 10>(x)
            large = Mul(half, gain)
            square = Mul(large, large)
            root = Sqrt(square)
            y = Cast<to = 1>(root)
        }""",
        gain=np.array(1000, np.float16),
    )


def test_a_uri_alone_serves_and_the_status_says_what_was_decided(lab):
    lab.hardware(one=[gpus.l4(), gpus.l4(), gpus.l4()])
    lab.apply("encoder", storageUri=lab.host(encoder_of_48_places()), **QUICK)
    lab.apply("centred", storageUri=lab.host(centred()), **QUICK)

    interface = lab.wait_ready("encoder").interface
    assert interface.derived_inputs == ["ids"]
    assert interface.accepted_shapes[0]["ids"].max == [8, 48]
    assert interface.joining.enabled
    assert interface.comparisons["y"].startswith("Relative L2 error")
    ids = np.arange(8 * 47).reshape(8, 47) % 30
    np.testing.assert_allclose(lab.infer("encoder", {"ids": ids}), WORDS[ids] + PLACES[:47], rtol=1e-5)
    with pytest.raises(InferenceServerException, match="between 1 and 48"):
        lab.infer("encoder", {"ids": np.zeros((1, 49), np.int64)})

    joining = lab.wait_ready("centred").interface.joining
    assert not joining.enabled
    assert "ReduceMean 'centre'" in joining.reason


@pytest.mark.long
def test_samples_from_a_uri_replace_noise_that_does_not_suit_the_model(lab):
    lab.hardware(one=[gpus.l4(), gpus.l4()])
    lab.apply("faint", storageUri=lab.host(norm_for_faint_values()), **QUICK)
    assert "The first tensor that went wrong is 'square'" in lab.wait_failure("faint", "AccuracyLoss").message

    real, file = normal(20, 4) / 50, io.BytesIO()
    np.savez_compressed(file, x=real)
    lab.edit("faint", validation={"samplesUri": lab.host(file.getvalue())})

    lab.wait_ready("faint")
    assert "Answered at sample 0, from row 16" in lab.cli("logs", "faint")
    np.testing.assert_allclose(lab.infer("faint", {"x": real[:2]}), np.abs(real[:2]) * 1000, rtol=0.01)


def test_a_dynamically_quantized_graph_is_refused_before_any_gpu(lab):
    lab.hardware(one=[gpus.l4()])
    text = """g (float[n, 4] x) => (float[n, 4] y) {
        [quantizer] q, scale, offset = DynamicQuantizeLinear(x)
        y = DequantizeLinear(q, scale, offset)
    }"""
    lab.apply("quantized", storageUri=lab.host(parse(text)))

    failure = lab.wait_failure("quantized", "UnsupportedQuantization")

    assert "DynamicQuantizeLinear at 'quantizer'" in failure.message
    assert "float export" in failure.remedy
    assert lab.model("quantized").status.target_revision is None
    assert not [engine for engine in lab.engines("one") if engine.revision.startswith("quantized")]
