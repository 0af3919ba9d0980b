"""Encodes and decodes Triton's HTTP protocol in its binary form, since the JSON form cannot carry FP16."""

import json
import struct
from collections.abc import Sequence
from urllib.parse import quote

import numpy as np

from enginefleet.api.schema import Json
from enginefleet.cli.infer.tensors import DTYPES, TensorData

HEADER_LENGTH = "Inference-Header-Content-Length"
_LENGTH = struct.Struct("<I")


def infer_path(model: str) -> str:
    return f"/v2/models/{quote(model, safe='')}/infer"


def tensor_metadata(value: TensorData) -> Json:
    return {"name": value.name, "datatype": value.datatype, "shape": value.shape}


def encode(values: Sequence[TensorData]) -> tuple[bytes, dict[str, str]]:
    """Returns the body and the headers of an inference request."""
    payloads = [_packed(value) for value in values]
    inputs = [
        tensor_metadata(value) | {"parameters": {"binary_data_size": len(payload)}}
        for value, payload in zip(values, payloads, strict=True)
    ]
    header = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}).encode()
    return b"".join([header, *payloads]), {HEADER_LENGTH: str(len(header))}


def decode(body: bytes, header_length: str | None) -> list[TensorData]:
    at = int(header_length or len(body))
    values = []
    for output in json.loads(body[:at])["outputs"]:
        size, dtype = output.get("parameters", {}).get("binary_data_size", 0), DTYPES[output["datatype"]]
        payload, at = body[at : at + size], at + size
        array = np.array(_texts(payload), dtype) if output["datatype"] == "BYTES" else np.frombuffer(payload, dtype)
        values.append(TensorData(output["name"], output["datatype"], array.reshape(output["shape"])))
    return values


def error_message(body: bytes) -> str:
    """Extracts the message from an error response of Triton or of the router."""
    try:
        answer = json.loads(body)
        return str(answer.get("error") or answer["message"])
    except (ValueError, KeyError, AttributeError):
        return " ".join(body[:300].decode(errors="replace").split())


def _packed(value: TensorData) -> bytes:
    if value.datatype != "BYTES":
        return value.array.tobytes()
    texts = (text.encode(errors="replace") for text in value.array.flat)
    return b"".join(_LENGTH.pack(len(text)) + text for text in texts)


def _texts(payload: bytes) -> list[str]:
    texts, at = [], 0
    while at < len(payload):
        start = at + _LENGTH.size
        at = start + int.from_bytes(payload[at:start], "little")
        texts.append(payload[start:at].decode(errors="replace"))
    return texts
