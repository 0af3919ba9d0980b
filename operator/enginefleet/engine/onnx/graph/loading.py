"""Reads an ONNX file, its external data locations and its inputs, and refuses a file that is damaged or unsafe."""

import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError, Message

from enginefleet.api.interface import DYNAMIC, Tensor
from enginefleet.diagnosis import Failure, Reason

LARGEST_GRAPH_BYTES = 2**31 - 1  # protobuf's limit; larger models use external data

_SERVABLE_TYPES: dict[int, str] = {
    onnx.TensorProto.FLOAT: "FP32",
    onnx.TensorProto.FLOAT16: "FP16",
    onnx.TensorProto.BFLOAT16: "BF16",
    onnx.TensorProto.INT8: "INT8",
    onnx.TensorProto.UINT8: "UINT8",
    onnx.TensorProto.INT32: "INT32",
    onnx.TensorProto.INT64: "INT64",
    onnx.TensorProto.BOOL: "BOOL",
}


def read_graph(path: Path) -> onnx.ModelProto:
    """Reads a model without its external data."""
    size = path.stat().st_size
    if size > LARGEST_GRAPH_BYTES:
        raise Failure(Reason.MODEL_TOO_LARGE, f"the ONNX file has {size} bytes; the format allows 2 GiB")
    _refuse_placeholder_file(path, "the ONNX file")
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError as error:
        raise Failure(Reason.CORRUPT_ONNX, f"the file ({size} bytes) is cut short or is not ONNX: {error}") from error
    # A file cut between two fields still parses. The operator sets come after the graph.
    if not (model.graph.output and model.opset_import):
        raise Failure(Reason.CORRUPT_ONNX, f"the file ({size} bytes) is cut short or holds no ONNX graph")
    return model


def read_inlined(path: Path) -> onnx.ModelProto:
    """Reads a model without its external data, and inlines its local functions."""
    return inlined(read_graph(path))


def inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    return onnx.inliner.inline_local_functions(model) if model.functions else model


def check_external_data(model: onnx.ModelProto, directory: Path) -> None:
    """Raises a Failure unless every external data file is in `directory` and is long enough."""
    for location, needed in external_files(model).items():
        _check_external_file(directory, location, needed)


def graph_inputs(model: onnx.ModelProto) -> list[Tensor]:
    """Returns the inputs that a client sends, with Triton's data types."""
    # Older exporters list the weights among the inputs.
    weights = {tensor.name for tensor in model.graph.initializer}
    return [served_tensor(value, "input") for value in model.graph.input if value.name not in weights]


def external_files(model: onnx.ModelProto) -> dict[str, int]:
    """Returns the minimum size of each external data file, by its path relative to the model."""
    files: dict[str, int] = {}
    for tensor in all_tensors(model):
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            continue
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = PurePosixPath(entries.get("location", ""))
        if location.is_absolute() or not location.parts or ".." in location.parts or "\0" in str(location):
            raise Failure(
                Reason.UNSAFE_EXTERNAL_DATA,
                f"tensor {tensor.name!r} is stored at {str(location)!r}, outside the model's directory",
            )
        extent = [entries.get("offset", "0"), entries.get("length", str(_stored_bytes(tensor)))]
        if not all(number.isdecimal() for number in extent):
            raise Failure(Reason.CORRUPT_ONNX, f"tensor {tensor.name!r} has the offset and length {extent}")
        files[str(location)] = max(files.get(str(location), 0), sum(map(int, extent)))
    return files


def all_tensors(message: Message) -> Iterator[onnx.TensorProto]:
    """Yields every tensor in a message: in initializers, attributes, subgraphs and functions."""
    if isinstance(message, onnx.TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type and field.message_type.name != "ValueInfoProto":
            for child in [value] if isinstance(value, Message) else value:
                yield from all_tensors(child)


def _stored_bytes(tensor: onnx.TensorProto) -> int:
    """Returns the tensor's size, or 0 for the rarer types, some of which pack several values into a byte."""
    if tensor.data_type not in _SERVABLE_TYPES:
        return 0
    return math.prod(tensor.dims) * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize


def _check_external_file(directory: Path, location: str, needed: int) -> None:
    path = directory / location
    if not path.is_file():
        raise Failure(Reason.MISSING_EXTERNAL_DATA, f"the weights file {location!r} is not beside the model")
    _refuse_placeholder_file(path, f"the weights file {location!r}")
    if (size := path.stat().st_size) < needed:
        raise Failure(Reason.CORRUPT_ONNX, f"the weights file {location!r} is cut short: {size} of {needed} bytes")


def _refuse_placeholder_file(path: Path, what: str) -> None:
    """Refuses a git-LFS pointer or a web page, which servers return in place of a large file."""
    with path.open("rb") as file:
        start = file.read(256).decode("utf-8-sig", errors="replace").lstrip().lower()
    if start.startswith("version https://git-lfs"):
        raise Failure(Reason.GIT_LFS_POINTER, f"{what} is a git-LFS pointer of {path.stat().st_size} bytes")
    if start.startswith(("<!doctype", "<html", "<head", "<?xml", "<!--")):
        raise Failure(Reason.CORRUPT_ONNX, f"{what} is an HTML or XML page, such as a login or error page")


def served_tensor(value: onnx.ValueInfoProto, role: str) -> Tensor:
    """Describes an input or output as Triton serves it. Raises a Failure if Triton cannot."""
    kind = value.type.WhichOneof("value")
    described = value.type.tensor_type
    if kind != "tensor_type" or described.elem_type not in _SERVABLE_TYPES:
        names = {code: name for name, code in onnx.TensorProto.DataType.items()}
        found = names.get(described.elem_type, described.elem_type) if kind == "tensor_type" else kind
        raise Failure(
            Reason.UNSUPPORTED_DATA_TYPE,
            f"{role} {value.name!r} has type {found}, which Triton's TensorRT backend cannot serve",
        )
    if role == "input" and not described.HasField("shape"):
        message = f"input {value.name!r} does not say how many dimensions it has: export it with a shape"
        raise Failure(Reason.UNSUPPORTED_DATA_TYPE, message)
    shape = [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else DYNAMIC for dim in described.shape.dim
    ]
    return Tensor(
        name=value.name, datatype=_SERVABLE_TYPES[described.elem_type], shape=[1] if is_scalar(value) else shape
    )


def is_scalar(value: onnx.ValueInfoProto) -> bool:
    described = value.type.tensor_type
    return described.HasField("shape") and not described.shape.dim
