"""Graphs that ONNX Runtime does not load as they are written, from the file to the real Triton's answer."""

import pytest

from e2e.simulation import gpus
from tests.onnx_models import save, small
from tests.serving.simulated_gpu import SimulatedGpu
from tests.unit.engine.onnx.graph.test_opsets_and_upcast import WEIGHTS, in_bf16, layer
from tests.unit.engine.specs import task

_ONLY_AT_THE_ENDS = """(bfloat16[n, 64] x) => (bfloat16[n, 64] y) {
    wide = Cast<to = 1>(x) a = MatMul(wide, v) y = Cast<to = 16>(a)
}"""


@pytest.mark.parametrize(
    ("model", "precision", "datatype"),
    [
        pytest.param(in_bf16(), None, "BF16", id="bf16"),
        pytest.param(small(_ONLY_AT_THE_ENDS, v=WEIGHTS), "fp32", "BF16", id="bf16-ends", marks=pytest.mark.long),
        pytest.param(layer(29), "fp16", "FP32", id="opset-29", marks=pytest.mark.long),
    ],
)
def test_it_is_served_and_compared(tmp_path, model, precision, datatype):
    node = SimulatedGpu(tmp_path, gpus.l4())
    order = task(save(model, tmp_path / "source").parent, engine={"precision": precision})

    node.build(order)
    verified = node.verify(order)

    assert verified, node.log
    interface = verified.interface
    assert [tensor.datatype for tensor in (*interface.inputs, *interface.outputs)] == [datatype] * 2
    assert interface.joining.enabled
    assert 1e-4 < verified.measurements.relative_error < 0.01
