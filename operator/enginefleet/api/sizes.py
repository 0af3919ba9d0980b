"""A GpuNode holds a part of each model on its node, within etcd's 1.5 MiB. No one model may fill it."""

from enginefleet.api.schema import Schema
from enginefleet.diagnosis import Failure, Reason

LARGEST_PART_BYTES = 64 << 10


def check_size(what: str, *parts: Schema) -> None:
    size = sum(len(part.model_dump_json(by_alias=True, exclude_none=True)) for part in parts)
    if size > LARGEST_PART_BYTES:
        raise Failure(Reason.MODEL_TOO_LARGE, f"{what} take {size} bytes as JSON, above {LARGEST_PART_BYTES}")
