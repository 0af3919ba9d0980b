"""Limits on the size of a spec. A GpuNode holds part of each model on its node, and must fit etcd's 1.5 MiB."""

from enginefleet.api.schema import Schema
from enginefleet.diagnosis import Failure, Reason

LARGEST_PART_BYTES = 64 << 10
LARGEST_POD_SETTINGS_BYTES = 256 << 10  # a model's status records them for up to three releases


def check_size(what: str, *parts: Schema, most: int = LARGEST_PART_BYTES) -> None:
    size = sum(len(part.model_dump_json(by_alias=True, exclude_none=True)) for part in parts)
    if size > most:
        raise Failure(Reason.MODEL_TOO_LARGE, f"{what} take {size} bytes as JSON, above {most}")
