"""Large tensors stay on disk while a graph is analysed and rewritten."""

import numpy as np
import onnx
import pytest

from enginefleet.engine.onnx.graph.normalize import normalize
from enginefleet.engine.onnx.graph.weights import is_on_disk, load_structure, read
from tests.onnx_models import normal, parse, save


@pytest.mark.parametrize("raw", [True, False], ids=["raw_data", "float_data"])
def test_a_large_weight_is_moved_to_disk_and_stays_there(tmp_path, raw):
    model, values = parse("g (float[n, 64] x) => (float[n, 64] y) { y = MatMul(x, w) }"), normal(64, 64)
    data = values.tobytes() if raw else values.ravel()
    model.graph.initializer.append(onnx.helper.make_tensor("w", onnx.TensorProto.FLOAT, values.shape, data, raw))

    (weight,) = normalize(load_structure(save(model, tmp_path), tmp_path / "spill")).graph.initializer

    assert is_on_disk(weight)
    assert weight.ByteSize() < 1000
    assert np.array_equal(read(weight), values)
