"""A namespace's quotas and limit ranges."""

from dataclasses import dataclass

from enginefleet.api.schema import Json
from enginefleet.kube.quantity import Amounts, amounts


@dataclass(frozen=True)
class Quota:
    name: str
    room: Amounts
    """What is left, under names such as `requests.cpu`, `limits.memory` and `requests.pods`."""
    is_scoped: bool = False

    @classmethod
    def parse(cls, raw: Json) -> "Quota":
        spec, used = raw.get("spec", {}), amounts(raw.get("status", {}).get("used"))
        room: dict[str, int] = {}
        for name, hard in amounts(spec.get("hard")).items():
            bare = name.removeprefix("count/")
            full = f"requests.{bare}" if bare in ("cpu", "memory", "ephemeral-storage", "pods") else name
            room[full] = min(hard - used.get(name, 0), room.get(full, hard))
        return cls(raw["metadata"]["name"], room, bool(spec.get("scopes") or spec.get("scopeSelector")))


@dataclass(frozen=True)
class Limit:
    """One entry of a LimitRange."""

    applies_to: str
    least: Amounts
    most: Amounts
    default: Amounts
    ratio: Amounts

    @classmethod
    def parse(cls, raw: Json) -> "Limit":
        return cls(raw["type"], *(amounts(raw.get(key)) for key in ("min", "max", "default", "maxLimitRequestRatio")))
