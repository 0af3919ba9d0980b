"""Triton's HTTP protocol, for a model that answers with its inputs. Triton's own client library reads the bytes."""

import json
import time

import numpy as np
from tritonclient.http import InferResult
from tritonclient.utils import serialize_byte_tensor, triton_to_np_dtype

from tests.servers.base import Reply, Request, Server

_HEADER = "Inference-Header-Content-Length"
_ONLY_BINARY = ("FP16", "BF16")


class EchoTriton(Server):
    def __init__(self) -> None:
        super().__init__()
        self.received: list[dict[str, np.ndarray]] = []
        self.delay_seconds = 0.0
        self.headers: dict[str, str] = {}
        """What a router adds to each answer."""

    def answer(self, request: Request) -> Reply:
        time.sleep(self.delay_seconds)
        length = int(request.headers.get(_HEADER, len(request.body)))
        asked, rest = json.loads(request.body[:length]), request.body[length:]
        inputs, in_binary = asked["inputs"], asked.get("parameters", {}).get("binary_data_output")
        if any(entry["datatype"] in _ONLY_BINARY and ("data" in entry or not in_binary) for entry in inputs):
            return Reply(400, b'{"error": "FP16 and BF16 data via JSON is not supported"}')
        if len(rest) != sum(entry.get("parameters", {}).get("binary_data_size", 0) for entry in inputs):
            return Reply(400, b'{"error": "unexpected size of the binary data"}')
        header = json.dumps({"outputs": inputs}).encode()
        parsed = InferResult.from_response_body(header + rest, header_length=len(header))
        arrays = {e["name"]: parsed.as_numpy(e["name"]).astype(triton_to_np_dtype(e["datatype"])) for e in inputs}
        self.received.append(arrays)
        outputs, payload = [], b""
        for entry, array in zip(inputs, arrays.values(), strict=True):
            data = serialize_byte_tensor(array).item() if entry["datatype"] == "BYTES" else array.tobytes()
            content = {"parameters": {"binary_data_size": len(data)}} if in_binary else {"data": array.ravel().tolist()}
            outputs.append({key: entry[key] for key in ("name", "datatype", "shape")} | content)
            payload += data if in_binary else b""
        header = json.dumps({"outputs": outputs}).encode()
        return Reply(200, header + payload, {_HEADER: str(len(header)) if in_binary else None} | self.headers)
