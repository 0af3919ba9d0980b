"""Runs an FP16 graph on the CPU as a GPU would: each operator's result is rounded to FP16, and can overflow."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper


class HalfPrecision:
    def __init__(self, path: Path) -> None:
        model = onnx.load(path)
        halves = {v.name for v in model.graph.value_info if v.type.tensor_type.elem_type == onnx.TensorProto.FLOAT16}
        nodes = []
        # ONNX Runtime computes chains of FP16 operators in FP32. It reshapes FP16 natively, which ends a chain.
        for node in model.graph.node:
            nodes.append(node)
            if (name := node.output[0]) in halves and node.op_type != "Constant":
                node.output[0] = f"{name}/exact"
                nodes.append(helper.make_node("Unsqueeze", [node.output[0], "front"], [f"{name}/stored"]))
                nodes.append(helper.make_node("Squeeze", [f"{name}/stored", "front"], [name]))
        rewritten = onnx.GraphProto(node=nodes)
        model.graph.ClearField("node")
        model.graph.node.extend(rewritten.node)
        if model.opset_import[0].version >= 13:
            model.graph.initializer.append(numpy_helper.from_array(np.array([0]), "front"))
        else:
            for node in model.graph.node:
                if "front" in node.input:
                    node.input.pop()
                    node.attribute.append(helper.make_attribute("axes", [0]))
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        self._session = onnxruntime.InferenceSession(model.SerializeToString(), options)

    def infer(self, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        names = [output.name for output in self._session.get_outputs()]
        return dict(zip(names, self._session.run(names, inputs), strict=True))
