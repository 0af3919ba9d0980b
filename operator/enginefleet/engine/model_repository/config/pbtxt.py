"""Read and write config.pbtxt with Triton's own schema, and say what shapes it gives."""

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
"""A `ModelConfig`, for which there are no type stubs."""
TensorConfig = Any
"""One of its inputs or outputs."""

NO_BATCH_AXIS = BatchingStatus(enabled=False, reason=f"its {CONFIG_FILE} has no batch axis")
_LARGEST_BYTES = 1 << 20
_DEFAULT_IDLE_SECONDS = 1.0
_MARKS = {codecs.BOM_UTF8: "utf-8-sig", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
_NO_SUCH_FIELD = " It is misspelt, misplaced, or newer than the schema of tritonclient {}: correct it or leave it out"


def invalid(message: str) -> Failure:
    return Failure(Reason.INVALID_REPOSITORY, message)


def read_config(path: Path) -> Config:
    """An absent file says nothing."""
    config = model_config_pb2.ModelConfig()
    if not path.is_file():
        return config
    if (size := path.stat().st_size) > _LARGEST_BYTES:
        raise Failure(Reason.MODEL_TOO_LARGE, f"{CONFIG_FILE} has {size} bytes; the limit is 1 MiB")
    try:
        return text_format.Parse(path.read_text(encoding=bom_encoding(path) or "utf-8", errors="replace"), config)
    except text_format.ParseError as error:
        said = " ".join(str(error).split())
        hint = _NO_SUCH_FIELD.format(version("tritonclient")) * ("has no field named" in said)
        raise invalid(f"{CONFIG_FILE} cannot be read at {said[:300]}{hint}") from error


def bom_encoding(path: Path) -> str | None:
    """Of a file that starts with a byte-order mark, which Triton cannot read."""
    with path.open("rb") as file:
        start = file.read(3)
    return next((encoding for mark, encoding in _MARKS.items() if start.startswith(mark)), None)


def copy_of(config: Config) -> Config:
    return model_config_pb2.ModelConfig.FromString(config.SerializeToString())


def is_stateful(config: Config) -> bool:
    return bool(config.HasField("sequence_batching"))


def sequence_idle_seconds(config: Config) -> float | None:
    stated: int = config.sequence_batching.max_sequence_idle_microseconds
    return (stated / 1e6 or _DEFAULT_IDLE_SECONDS) if is_stateful(config) else None


def is_ragged(config: Config) -> bool:
    """Whether Triton gives the graph a batch as one run of elements, or tensors that describe the batch."""
    return bool(config.batch_input or config.batch_output or any(port.allow_ragged_batch for port in config.input))


def complete_tensor_config(port: TensorConfig, tensor: Tensor, is_batched: bool) -> None:
    """Fills in what the configuration leaves out, as Triton would."""
    port.data_type = "TYPE_STRING" if tensor.datatype == "BYTES" else f"TYPE_{tensor.datatype}"
    if not port.dims:
        port.dims[:] = tensor.shape[is_batched:] or [1]
        if is_batched and not tensor.shape[1:]:  # Triton refuses empty dims
            port.reshape.SetInParent()


def datatype(port: TensorConfig) -> str:
    """As Triton's protocol spells it."""
    name: str = model_config_pb2.DataType.Name(port.data_type).removeprefix("TYPE_")
    return "BYTES" if name == "STRING" else name


def inner_dims(port: TensorConfig) -> list[int]:
    """What the model itself sees, without a batch axis."""
    return list(port.reshape.shape if port.HasField("reshape") else port.dims)


def client_tensor(config: Config, port: TensorConfig) -> Tensor:
    shape = [DYNAMIC] * (config.max_batch_size > 0) + list(port.dims)
    return Tensor(
        name=port.name, datatype=datatype(port), shape=shape, optional=getattr(port, "optional", None) or None
    )


def named_files(config: Config) -> list[str]:
    """Labels and data that Triton itself reads, from the model's directory."""
    warmups = (given for warmup in config.model_warmup for given in warmup.inputs.values())
    states = (first for state in config.sequence_batching.state for first in state.initial_state)
    return [
        *(posixpath.normpath(port.label_filename) for port in config.output if port.label_filename),
        *(f"warmup/{given.input_data_file}" for given in warmups if given.input_data_file),
        *(f"initial_state/{first.data_file}" for first in states if first.data_file),
    ]


def shapes_compatible(one: list[int], other: list[int]) -> bool:
    return len(one) == len(other) and all(a == b or DYNAMIC in (a, b) for a, b in zip(one, other, strict=True))
