"""Reads a config.pbtxt with Triton's own schema, and answers questions about it."""

import codecs
import posixpath
from importlib.metadata import version
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from enginefleet.api.interface import DYNAMIC, BatchingStatus, Tensor
from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.triton.config import CONFIG_FILE

Config = Any
"""Triton's `ModelConfig`, for which there are no type stubs."""
TensorConfig = Any
"""One entry of a `ModelConfig`'s `input` or `output`."""

NO_BATCH_AXIS = BatchingStatus(enabled=False, reason=f"its {CONFIG_FILE} has no batch axis")
_MAX_CONFIG_BYTES = 1 << 20
_DEFAULT_IDLE_SECONDS = 1.0
_BYTE_ORDER_MARKS = {codecs.BOM_UTF8: "utf-8-sig", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
_NO_SUCH_FIELD = " It is misspelt, misplaced, or newer than the schema of tritonclient {}: correct it or leave it out"


def invalid(message: str) -> Failure:
    return Failure(Reason.INVALID_REPOSITORY, message)


def read_config(path: Path) -> Config:
    """Returns the parsed file, or an empty configuration if there is no file."""
    config = model_config_pb2.ModelConfig()
    if not path.is_file():
        return config
    if (size := path.stat().st_size) > _MAX_CONFIG_BYTES:
        raise Failure(Reason.MODEL_TOO_LARGE, f"{CONFIG_FILE} has {size} bytes; the limit is 1 MiB")
    try:
        return text_format.Parse(path.read_text(encoding=bom_encoding(path) or "utf-8", errors="replace"), config)
    except text_format.ParseError as error:
        complaint = " ".join(str(error).split())
        hint = _NO_SUCH_FIELD.format(version("tritonclient")) * ("has no field named" in complaint)
        raise invalid(f"{CONFIG_FILE} cannot be read at {complaint[:300]}{hint}") from error


def bom_encoding(path: Path) -> str | None:
    """Returns the encoding of a file that starts with a byte-order mark. Triton cannot read such a file."""
    with path.open("rb") as file:
        start = file.read(3)
    return next((encoding for mark, encoding in _BYTE_ORDER_MARKS.items() if start.startswith(mark)), None)


def copy_of(config: Config) -> Config:
    return model_config_pb2.ModelConfig.FromString(config.SerializeToString())


def is_stateful(config: Config) -> bool:
    return bool(config.HasField("sequence_batching"))


def sequence_idle_seconds(config: Config) -> float | None:
    stated: int = config.sequence_batching.max_sequence_idle_microseconds
    return (stated / 1e6 or _DEFAULT_IDLE_SECONDS) if is_stateful(config) else None


def is_ragged(config: Config) -> bool:
    """Whether the model uses ragged batching: its inputs are concatenated, or Triton adds tensors about the batch."""
    return bool(config.batch_input or config.batch_output or any(entry.allow_ragged_batch for entry in config.input))


def complete_tensor_config(entry: TensorConfig, tensor: Tensor, is_batched: bool) -> None:
    """Fills in the type and dims that the configuration leaves out, as Triton's auto-completion would."""
    entry.data_type = "TYPE_STRING" if tensor.datatype == "BYTES" else f"TYPE_{tensor.datatype}"
    if not entry.dims:
        entry.dims[:] = tensor.shape[is_batched:] or [1]
        if is_batched and not tensor.shape[1:]:  # Triton refuses empty dims
            entry.reshape.SetInParent()


def datatype(entry: TensorConfig) -> str:
    """Returns the type as the inference protocol spells it."""
    name: str = model_config_pb2.DataType.Name(entry.data_type).removeprefix("TYPE_")
    return "BYTES" if name == "STRING" else name


def inner_dims(entry: TensorConfig) -> list[int]:
    """Returns the shape that the model itself sees, after any `reshape` and without the batch axis."""
    return list(entry.reshape.shape if entry.HasField("reshape") else entry.dims)


def client_tensor(config: Config, entry: TensorConfig) -> Tensor:
    """Returns the tensor as a client sends or receives it."""
    shape = [DYNAMIC] * (config.max_batch_size > 0) + list(entry.dims)
    return Tensor(
        name=entry.name, datatype=datatype(entry), shape=shape, optional=getattr(entry, "optional", None) or None
    )


def named_files(config: Config) -> list[str]:
    """Returns the label, warm-up and initial state files that Triton reads from the model's directory."""
    warmups = (warmup_input for warmup in config.model_warmup for warmup_input in warmup.inputs.values())
    states = (initial for state in config.sequence_batching.state for initial in state.initial_state)
    return [
        *(posixpath.normpath(entry.label_filename) for entry in config.output if entry.label_filename),
        *(f"warmup/{warmup_input.input_data_file}" for warmup_input in warmups if warmup_input.input_data_file),
        *(f"initial_state/{initial.data_file}" for initial in states if initial.data_file),
    ]


def shapes_compatible(one: list[int], other: list[int]) -> bool:
    return len(one) == len(other) and all(a == b or DYNAMIC in (a, b) for a, b in zip(one, other, strict=True))
