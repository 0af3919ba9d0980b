"""Checks an ONNX file as far as is possible without analysing or running its graph."""

from pathlib import Path

from enginefleet.api.interface import Tensor
from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.onnx.graph.loading import check_external_data, graph_inputs, read_graph, served_tensor
from enginefleet.engine.onnx.graph.operator_support import check_operators
from enginefleet.engine.onnx.graph.quantization import check_quantization
from enginefleet.engine.onnx.inputs.sample_files import read_sample_file
from enginefleet.engine.task import SAMPLES_FILE


def check_onnx_file(path: Path) -> list[Tensor]:
    """Checks the file, its external data, its operators, its types and its samples, and returns its inputs."""
    model = read_graph(path)
    check_external_data(model, path.parent)
    check_quantization(model, path.parent)
    check_operators(model)
    inputs = graph_inputs(model)
    for output in model.graph.output:
        served_tensor(output, "output")
        if any(tensor.name == output.name for tensor in inputs):
            message = f"{output.name!r} is both an input and an output, which Triton refuses: pass it through Identity"
            raise Failure(Reason.UNSUPPORTED_DATA_TYPE, message)
    if (samples := path.with_name(SAMPLES_FILE)).exists():
        read_sample_file(samples, inputs)
    return inputs
