"""The simulated plan file: a JSON header, TensorRT-RTX's real plan, and the ONNX graph that answers for it.

In a pod, `python3 -m simulation.plan FILE...` prints each file's header as a line of JSON.
"""

import json
import math
import re
import struct
import sys
import zlib
from dataclasses import asdict, dataclass, field
from pathlib import Path

from .pass_time import Precision

_MAGIC = b"simplan1"
# The magic, a checksum of all that follows the prefix, and the sizes of the three parts.
_PREFIX = struct.Struct("<8sIQQQ")
# Observed in TensorRT-RTX 1.7, not documented: this word has a bit for each SM that the plan was built for.
_RTX_TARGET = struct.Struct("<32xI")
_RTX_TARGETS = {1: 75, 2: 80, 4: 86, 8: 89, 16: 120}


class DamagedPlanError(Exception):
    """The text is the assertion that fails, in the manner of TensorRT's."""


@dataclass(frozen=True)
class Tensor:
    # As Triton's configuration names it, such as TYPE_FP32.
    datatype: str
    shape: list[int]

    def size(self, shape: list[int]) -> int:
        """In bytes."""
        bits = re.search(r"\d+", self.datatype)
        return math.prod(shape) * (int(bits[0]) if bits else 8) // 8


@dataclass(frozen=True)
class Header:
    sm: int
    gpu: str
    version: str
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    # Each maps every input to its smallest, usual and largest shape.
    profiles: list[dict[str, list[list[int]]]]
    fp16: bool
    # What the real compiler says that the largest shapes take, beyond inputs and weights.
    activation_bytes: int = 0
    # The share of the layers with weights that compute in INT8, and in FP8.
    quantized: dict[Precision, float] = field(default_factory=dict)

    @property
    def shares(self) -> dict[Precision, float]:
        return {"fp16" if self.fp16 else "default": 1 - sum(self.quantized.values()), **self.quantized}

    @property
    def precision(self) -> Precision:
        return next(iter(self.quantized), "fp16" if self.fp16 else "default")


@dataclass(frozen=True)
class Plan:
    header: Header
    compiled: bytes | memoryview
    graph: bytes | memoryview

    @property
    def compiled_sm(self) -> int | None:
        """The SM according to the real compiler's own bytes."""
        return _RTX_TARGETS.get(_RTX_TARGET.unpack_from(self.compiled)[0])

    @property
    def device_bytes(self) -> int:
        """What it takes of a GPU when loaded: the real plan, and buffers for the largest inputs of each profile."""
        inputs = self.header.inputs
        largest = (inputs[name].size(sizes[-1]) for profile in self.header.profiles for name, sizes in profile.items())
        return len(self.compiled) + sum(largest)

    def serialize(self) -> bytes:
        parts = (json.dumps(asdict(self.header)).encode(), self.compiled, self.graph)
        checksum = 0
        for part in parts:
            checksum = zlib.crc32(part, checksum)
        return b"".join((_PREFIX.pack(_MAGIC, checksum, *map(len, parts)), *parts))


def read(source: Path | bytes) -> Plan:
    data = memoryview(source.read_bytes() if isinstance(source, Path) else source)
    if len(data) < _PREFIX.size or data[: len(_MAGIC)] != _MAGIC:
        raise DamagedPlanError("magicTagRead == kMAGIC_TAG failed.Magic tag does not match")
    _, checksum, header_size, compiled_size, graph_size = _PREFIX.unpack_from(data)
    body = data[_PREFIX.size :]
    if len(body) != header_size + compiled_size + graph_size:
        raise DamagedPlanError("sizeRead == size failed.Size specified in header does not match archive size")
    if zlib.crc32(body) != checksum:
        raise DamagedPlanError("crcRead == crc failed.CRC-32 checksum does not match the archive")
    fields = json.loads(bytes(body[:header_size]))
    for side in ("inputs", "outputs"):
        fields[side] = {name: Tensor(**tensor) for name, tensor in fields[side].items()}
    fields["quantized"] = fields.get("quantized") or {}  # an earlier release's image writes `false`
    graph_start = header_size + compiled_size
    return Plan(Header(**fields), body[header_size:graph_start], body[graph_start:])


if __name__ == "__main__":
    for path in sys.argv[1:]:
        plan = read(Path(path))
        fields = asdict(plan.header) | {"precision": plan.header.precision}
        print(json.dumps({"path": path, "compiled_sm": plan.compiled_sm, **fields}))
