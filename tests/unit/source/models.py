"""Small ONNX models for the fetcher's tests."""

from pathlib import Path

import onnx
from onnx import helper

WEIGHTS = bytes(range(16))


def model_bytes(*weights_files: str, name: str = "model", inputs: int = 1) -> bytes:
    def value(name: str) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", 4])

    weights = [
        onnx.TensorProto(
            name=f"w{index}",
            data_type=onnx.TensorProto.FLOAT,
            dims=[4],
            data_location=onnx.TensorProto.EXTERNAL,
            external_data=[{"key": "location", "value": location}, {"key": "length", "value": "16"}],
        )
        for index, location in enumerate(weights_files)
    ]
    values = [value(f"x{index}") for index in range(inputs)]
    total = helper.make_node("Sum", [operand.name for operand in (*values, *weights)], ["y"])
    graph = helper.make_graph([total], name, values, [value("y")], weights)
    return helper.make_model(graph).SerializeToString()


def write_model(path: Path, *weights_files: str, name: str = "model") -> bytes:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content := model_bytes(*weights_files, name=name))
    for location in weights_files:
        (path.parent / location).parent.mkdir(parents=True, exist_ok=True)
        (path.parent / location).write_bytes(WEIGHTS)
    return content
