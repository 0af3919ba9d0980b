"""Writes a request as a `curl` command and as a Python program, both short enough to paste."""

import json
import shlex
from collections.abc import Sequence

import numpy as np

from enginefleet.api.interface import Tensor
from enginefleet.api.schema import Json
from enginefleet.cli.infer.headers import CallHeaders
from enginefleet.cli.infer.protocol import HEADER_LENGTH, infer_path, tensor_metadata
from enginefleet.cli.infer.tensors import TensorData, is_float

_MOST_VALUES = 1024
_MOST_ZEROS = 32
_NOT_IN_JSON = ("FP16", "BF16")  # Triton takes and gives these only as bytes


def zeroed_inputs(values: Sequence[TensorData]) -> list[str]:
    """Returns the inputs for which the snippets send zeros in place of the request's values."""
    return [value.name for value in values if not _is_written_out(value) and value.array.any()]


def curl_call(
    address: str, model: str, values: Sequence[TensorData], outputs: Sequence[Tensor], headers: CallHeaders
) -> str:
    request: Json = {"inputs": [tensor_metadata(value) | _content(value) for value in values]}
    command = f"curl -sS --fail-with-body {shlex.quote(f'http://{address}{infer_path(model)}')}{headers.for_curl()}"
    if any(tensor.datatype in _NOT_IN_JSON for tensor in outputs):
        request["parameters"] = {"binary_data_output": True}
        command += " --output answer.bin"
    text = json.dumps(request).replace('{"name"', '\n  {"name"').replace(", \n", ",\n")
    zeros = [value for value in values if not _is_written_out(value)]
    if not zeros:
        return f"{command} -d {shlex.quote(text)}"
    size = sum(value.array.nbytes for value in zeros)
    body = f"{{ printf %s {shlex.quote(text)}; head -c {size} /dev/zero; }}"
    return f"{body} |\n{command} \\\n  -H '{HEADER_LENGTH}: {len(text)}' --data-binary @-"


def python_call(
    address: str,
    model: str,
    values: Sequence[TensorData],
    outputs: Sequence[Tensor],
    headers: CallHeaders,
    seconds: int,
) -> str:
    is_bf16 = any(value.datatype == "BF16" for value in values)
    shown = (
        f"print(answer.as_numpy({_literal(tensor.name)}){'.shape' * (tensor.datatype != 'BYTES')})"
        for tensor in outputs
    )
    return "\n".join(
        [
            *["import os"] * bool(headers.token),
            "import numpy as np",
            "import tritonclient.http as triton",
            *["from tritonclient.utils import triton_to_np_dtype"] * is_bf16,
            "",
            "def tensor(name, datatype, array):",
            "    return triton.InferInput(name, array.shape, datatype).set_data_from_numpy(array)",
            "",
            f"client = triton.InferenceServerClient({_literal(address)}, network_timeout={seconds})",
            f"answer = client.infer({_literal(model)}, [",
            *(f'    tensor({_literal(value.name)}, "{value.datatype}", {_array(value)}),' for value in values),
            f"], headers={given})" if (given := headers.for_python()) else "])",
            *shown,
        ]
    )


def _is_written_out(value: TensorData) -> bool:
    """Whether a snippet spells out the tensor's values."""
    if value.datatype == "BYTES":
        return True
    most = _MOST_VALUES if value.array.any() else _MOST_ZEROS
    return value.datatype not in _NOT_IN_JSON and value.array.size <= most and bool(np.isfinite(value.array).all())


def _plain(value: TensorData) -> np.ndarray:
    """Returns the array for printing. Without this, FP32's 0.1 would be printed with seventeen digits."""
    return value.array.astype(str).astype(float) if is_float(value.datatype) else value.array


def _content(value: TensorData) -> Json:
    if _is_written_out(value):
        return {"data": _plain(value).ravel().tolist()}
    return {"parameters": {"binary_data_size": value.array.nbytes}}


def _array(value: TensorData) -> str:
    special = {"BYTES": "object", "BOOL": "bool", "BF16": 'triton_to_np_dtype("BF16")'}
    dtype = special.get(value.datatype, f"np.{value.array.dtype}")
    if _is_written_out(value) and value.array.size:
        return f"np.array({_plain(value).tolist()!r}, {dtype})"
    return f"np.zeros({value.shape}, {dtype})"


def _literal(text: str) -> str:
    return f'"{text}"' if text.isprintable() and not {'"', "\\"} & set(text) else repr(text)
