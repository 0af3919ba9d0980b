"""Scalar inputs and outputs, which Triton serves with the shape [1]."""

import numpy as np
import onnx

from enginefleet.engine.onnx.accuracy.reference import OnnxRuntimeSession
from enginefleet.engine.onnx.graph.scalars import with_scalars_as_vectors
from enginefleet.engine.onnx.model_check import check_onnx_file
from tests.onnx_models import dense, parse, save
from tests.unit.engine.specs import tensor


def test_scalars_are_served_with_one_dimension_and_stay_scalars_inside(tmp_path):
    model = parse(
        """g (float[n, 2] x, int64 row, bool negate) => (float[2] y, float total) {
            picked = Gather(x, row)
            total = ReduceSum<keepdims = 0>(x)
            y = If(negate) <
                then_branch = a () => (float[2] r) { again = Gather(x, row) r = Neg(again) },
                else_branch = b () => (float[2] s) { s = Mul(picked, total) }>
        }"""
    )
    original = save(model, tmp_path / "original")

    model = with_scalars_as_vectors(model)

    onnx.checker.check_model(model, full_check=True)
    widened = save(model, tmp_path / "widened")
    assert check_onnx_file(original) == check_onnx_file(widened)
    assert check_onnx_file(original)[1] == tensor("row", 1, datatype="INT64")
    for negate, y in ((True, [-3, -4]), (False, [30, 40])):
        inputs = {"x": np.array([[1, 2], [3, 4]], np.float32), "row": np.array([1]), "negate": np.array([negate])}
        for path in (original, widened):
            assert {name: out.tolist() for name, out in OnnxRuntimeSession(path).run(inputs).items()} == {
                "y": y,
                "total": [10],
            }


def test_a_graph_without_scalars_is_left_alone():
    model = dense()
    assert with_scalars_as_vectors(model) is model
    assert model == dense()
