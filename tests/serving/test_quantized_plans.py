"""What the simulated runtime makes of graphs in INT8 and FP8."""

import json
import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import pytest

from e2e.simulation import gpus, host, pass_time
from e2e.simulation.inside.precisions import quantized_shares
from tests.onnx_models import normal, parse

TYPES = {"int8": np.int8, "fp8": ml_dtypes.float8_e4m3fn}
# Compiles graph.onnx, loads the plan, and answers the request in x.npy.
RUN = """
import json, pathlib, numpy, tensorrt_bindings as trt
from simulation.inside.engine import Engine
logger = trt.Logger()
builder = trt.Builder(logger)
network = builder.create_network()
assert trt.OnnxParser(network, logger).parse_from_file("graph.onnx")
assert (plan := builder.build_serialized_network(network, builder.create_builder_config()))
(path := pathlib.Path("model.plan")).write_bytes(plan)
engine = Engine(path)
print(json.dumps([engine.header.precision, engine.run({"x": numpy.load("x.npy")}, 1, False)["y"].tolist()]))
"""


def two_layers(precision):
    """The identity in FP16 twice. The first layer is quantized in steps of a quarter."""
    text = """g (float[1, 32] x) => (float[1, 32] y) {
        half = Cast<to = 10>(x) q = QuantizeLinear(half, scale, zero) dq = DequantizeLinear(q, scale, zero)
        wq = QuantizeLinear(w, scale, zero) wdq = DequantizeLinear(wq, scale, zero)
        first = MatMul(dq, wdq) second = MatMul(first, v) y = Cast<to = 1>(second)
    }"""
    eye = np.eye(32, dtype=np.float16)
    model = parse(text, w=eye, v=eye, scale=np.array(0.25, np.float16), zero=np.zeros((), TYPES[precision]))
    model.opset_import[0].version, model.ir_version = 19, 9
    return model


def run(directory, card, precision, x):
    onnx.save(two_layers(precision), directory / "graph.onnx")
    np.save(directory / "x.npy", x)
    environment = os.environ | host.environment(directory, gpus.Fixture((card,)))
    return subprocess.run([sys.executable, "-c", RUN], cwd=directory, env=environment, capture_output=True, text=True)


@pytest.mark.long
@pytest.mark.parametrize(
    ("precision", "rounded"), [("int8", [0, 1.25, 10.25, 31.75]), ("fp8", [0.1016, 1.25, 10, 112])]
)
def test_a_plan_rounds_and_saturates_as_its_graph_says(tmp_path, precision, rounded):
    done = run(tmp_path, gpus.l4(), precision, np.tile(np.float32([[0.1, 1.3, 10.3, 500]]), 8))
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == [precision, [pytest.approx(rounded * 8, abs=1e-3)]]


@pytest.mark.long
@pytest.mark.parametrize("card", [gpus.t4(), gpus.a100(), gpus.rtx_3090()], ids=lambda card: card.name)
def test_fp8_does_not_compile_below_sm_89(tmp_path, card):
    done = run(tmp_path, card, "fp8", normal(1, 32))
    assert done.returncode
    assert "fp8" in done.stdout.lower(), done.stderr


@pytest.mark.parametrize("precision", TYPES)
def test_only_the_quantized_layers_get_faster(precision):
    def takes(shares):
        return pass_time.engine_pass(8, shares, as_cuda_graph=False).whole

    model = two_layers(precision)
    assert quantized_shares(model) == {precision: 0.5}
    assert takes({precision: 1}) < takes({precision: 0.5, "fp16": 0.5}) < takes({"fp16": 1})

    next(node for node in model.graph.node if node.output == ["first"]).input[0] = "half"
    assert quantized_shares(model) == {}
