"""A tiny model whose GPU memory grows with its batch."""

import numpy as np
import onnx

from tests.onnx_models import parse

ROW_BYTES = 256 << 10


def hungry(factor: float) -> onnx.ModelProto:
    """y = factor * x for positive x, with ROW_BYTES between two products that no compiler can fold into one."""
    return parse(
        "g (float[n, 4] x) => (float[n, 4] y) { wide = MatMul(x, there) kept = Relu(wide) y = MatMul(kept, back) }",
        there=np.eye(4, ROW_BYTES // 4, dtype=np.float32) * factor,
        back=np.eye(ROW_BYTES // 4, 4, dtype=np.float32),
    )
