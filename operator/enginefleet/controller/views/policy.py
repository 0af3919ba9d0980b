"""Views of ResourceQuotas, LimitRanges and Kueue's ClusterQueues."""

from collections import Counter
from dataclasses import dataclass, field

from enginefleet.api.schema import Json
from enginefleet.controller.views.raw import condition
from enginefleet.kube.quantity import Amounts, amounts


@dataclass(frozen=True)
class Quota:
    name: str
    room: Amounts
    """What is left, under names such as `requests.cpu`, `limits.memory` and `requests.pods`."""
    is_scoped: bool = False
    skips_best_effort: bool = False
    used: Amounts = field(default_factory=dict)
    """The usage that Kubernetes last counted, under the same names."""

    @classmethod
    def parse(cls, raw: Json) -> "Quota":
        spec, used = raw.get("spec", {}), amounts(raw.get("status", {}).get("used"))
        room: dict[str, int] = {}
        counted: dict[str, int] = {}
        for name, hard in amounts(spec.get("hard")).items():
            bare = name.removeprefix("count/")
            full = f"requests.{bare}" if bare in ("cpu", "memory", "ephemeral-storage", "pods") else name
            counted[full] = used.get(name, 0)
            room[full] = min(hard - used.get(name, 0), room.get(full, hard))
        selected = (found["scopeName"] for found in spec.get("scopeSelector", {}).get("matchExpressions", []))
        scopes = {*spec.get("scopes", []), *selected}
        return cls(raw["metadata"]["name"], room, bool(scopes), "NotBestEffort" in scopes, counted)


@dataclass(frozen=True)
class Limit:
    """One entry of a LimitRange."""

    applies_to: str
    least: Amounts
    most: Amounts
    default: Amounts
    ratio: Amounts
    default_request: Amounts
    """The default request, which the API server fills in from `default`, `max` or `min`."""

    @classmethod
    def parse(cls, raw: Json) -> "Limit":
        keys = ("min", "max", "default", "maxLimitRequestRatio", "defaultRequest")
        return cls(raw["type"], *(amounts(raw.get(key)) for key in keys))


@dataclass(frozen=True)
class ClusterQueue:
    quota: Quota
    """What is left of its nominal quota, over all flavors. It is negative while the queue borrows from its cohort."""
    pending_workloads: int
    is_active: bool

    @classmethod
    def parse(cls, raw: Json) -> "ClusterQueue":
        status, room = raw.get("status", {}), Counter[str]()

        def total(flavor: Json, key: str) -> Amounts:
            return amounts({f"requests.{entry['name']}": entry.get(key, 0) for entry in flavor["resources"]})

        for flavor in (flavor for group in raw["spec"].get("resourceGroups", []) for flavor in group["flavors"]):
            room.update(total(flavor, "nominalQuota"))
        for flavor in status.get("flavorsReservation", []):
            room.subtract(total(flavor, "total"))
        is_active = condition(status, "Active").get("status") == "True"
        return cls(Quota(raw["metadata"]["name"], dict(room)), status.get("pendingWorkloads", 0), is_active)
