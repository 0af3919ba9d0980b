"""Operators that no TensorRT release supports, and those that a plugin may supply."""

import json
import os
import subprocess
import sys

import pytest

from e2e.simulation import gpus, host
from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.onnx.graph.operator_support import NEVER_IMPORTED, plugin_nodes
from enginefleet.engine.onnx.model_check import check_onnx_file
from tests.onnx_models import dense, parse, save, unknown_operator

ASK_THE_PARSER = """
import json, sys, tensorrt_bindings as trt
logger = trt.Logger()
network = trt.Builder(logger).create_network(1)
print(json.dumps(list(filter(trt.OnnxParser(network, logger).supports_operator, sys.argv[1:]))))
"""


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "g (float[2, 2] x) => (float[n] y) { [volume] a = Det(x) b = Det(x) c = Add(a, b) y = Unique(c) }",
            "TensorRT has no Det at 'volume', 'b'; Unique at 'y'",
        ),
        (
            """g (float[2, 2] x, bool[1] c) => (float[2, 2] y) { y = If(c) <
                then_branch = a () => (float[2, 2] r) { r = Bernoulli(x) },
                else_branch = b () => (float[2, 2] s) { s = Neg(x) }> }""",
            "TensorRT has no Bernoulli at 'r'",
        ),
        (
            """g (float[2, 2] x) => (float[2, 2] y) { y = custom.Toss(x) }
            <domain: "custom", opset_import: ["": 17]> Toss (p) => (coin) { coin = Bernoulli(p) }""",
            "TensorRT has no Bernoulli at 'coin'",
        ),
        ("g (float[2] x) => (float[2] y) { y = ai.onnx.ml.Binarizer(x) }", "TensorRT has no Binarizer at 'y'"),
    ],
    ids=["graph", "subgraph", "function", "classical"],
)
def test_an_operator_that_no_tensorrt_has_is_refused_with_its_nodes(tmp_path, text, message):
    with pytest.raises(Failure) as raised:
        check_onnx_file(save(parse(text), tmp_path))
    assert raised.value.reason == Reason.UNSUPPORTED_OPERATOR
    assert raised.value.message == message


def test_many_nodes_are_counted(tmp_path):
    body = " ".join(f"d{index} = Det(x)" for index in range(50))
    with pytest.raises(Failure, match="Det at 'd0', 'd1', 'd2' and 47 more"):
        check_onnx_file(save(parse(f"g (float[2, 2] x) => (float d0) {{ {body} }}"), tmp_path))


def test_what_a_plugin_may_supply_is_left_to_the_runtime(tmp_path):
    assert check_onnx_file(save(unknown_operator(), tmp_path))
    assert plugin_nodes(unknown_operator()) == "Frobnicate at 'y'"
    assert plugin_nodes(dense()) is None


def test_nvidias_parser_has_none_of_the_refused_operators(tmp_path):
    environment = os.environ | host.environment(tmp_path, gpus.Fixture((gpus.l4(),)))
    command = [sys.executable, "-c", ASK_THE_PARSER, "Relu", *NEVER_IMPORTED]
    assert json.loads(subprocess.check_output(command, env=environment).splitlines()[-1]) == ["Relu"]
