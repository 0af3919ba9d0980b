"""Put the precision into the graph, where strongly typed builds expect it."""

from pathlib import Path

import onnx
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxruntime.transformers.onnx_model import OnnxModel


def convert_to_fp16(source: Path, directory: Path) -> Path:
    """Write an FP16 copy with the same input and output types, and return its path."""
    # Inferring shapes from the file also works past protobuf's 2 GiB, where doing it in memory does not.
    converted = directory / "fp16.onnx"
    onnx.shape_inference.infer_shapes_path(source, converted)
    model = onnx.load(converted, load_external_data=False)
    onnx.load_external_data_for_model(model, str(source.parent))
    model = convert_float_to_float16(model, keep_io_types=True, disable_shape_infer=True)
    # The converter appends its casts at the end of the graph.
    OnnxModel.graph_topological_sort(model.graph)
    onnx.save(model, converted, save_as_external_data=True, location="fp16.weights")
    return converted
