"""Compare the objects that should exist with those that do."""

import re
from collections.abc import Collection, Mapping, Sequence
from decimal import Decimal

from enginefleet.api.names import GROUP, REVISION_LABEL, ROLE_LABEL, fingerprint
from enginefleet.api.schema import Json, Metadata
from enginefleet.controller.decide.model import ModelPlan
from enginefleet.controller.manifests.common import Desired, OnDrift
from enginefleet.controller.snapshot import ObjectKey, Role, Snapshot
from enginefleet.controller.views import Child, Pod
from enginefleet.kube.kinds import POD, VOLUME

_HASH_ANNOTATION = f"{GROUP}/applied"
_QUANTITY = re.compile(r"((?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,2})?)([numkMGTPE]?|[KMGTPE]i)")
_UNITS = {unit: Decimal(1000) ** power for power, unit in enumerate(["n", "u", "m", "", *"kMGTPE"], -3)}
_UNITS |= {f"{unit}i": Decimal(1024) ** power for power, unit in enumerate("KMGTPE", 1)}

Live = Mapping[ObjectKey, Child | Pod]


def live_objects(snapshot: Snapshot) -> Live:
    pods = {(POD, pod.metadata.namespace, pod.metadata.name): pod for pod in snapshot.pods}
    return {**snapshot.children, **pods}


def stamped(desired: Desired) -> Json:
    """With a hash of itself, by which a field that we stopped setting is noticed."""
    metadata = desired.body["metadata"]
    annotations = metadata.get("annotations", {}) | {_HASH_ANNOTATION: fingerprint(desired.body)}
    return desired.body | {"metadata": metadata | {"annotations": annotations}}


def has_drifted(desired: Desired, live: Child | Pod) -> bool:
    if desired.on_drift is OnDrift.LEAVE or isinstance(live, Pod):
        return False
    return not (
        live.metadata.annotations.get(_HASH_ANNOTATION) == fingerprint(desired.body)
        and _contains(live.metadata.labels, desired.body["metadata"]["labels"])
        and _contains(live.spec, desired.body["spec"])
    )


def must_be_replaced(desired: Desired, live: Child | Pod) -> bool:
    is_spent = live.phase in ("Failed", "Succeeded", "Released", "Lost")
    return is_spent or (desired.on_drift is OnDrift.REPLACE and has_drifted(desired, live))


def surplus(
    live: Live, wanted: Collection[ObjectKey], plans: Sequence[ModelPlan], snapshot: Snapshot
) -> list[ObjectKey]:
    """What we made and no longer want. Kubernetes itself collects what a deleted model owned."""
    owners = {plan.model.metadata.uid for plan in plans}
    mounted = {pod.revision for pod in snapshot.pods if pod.role == Role.SERVER and pod.is_live}

    def is_ours(key: ObjectKey, metadata: Metadata) -> bool:
        is_holder = metadata.labels.get(ROLE_LABEL) == Role.HOLDER and key[1] == snapshot.settings.namespace
        return key[0] == VOLUME or is_holder or any(owner.uid in owners for owner in metadata.owner_references)

    return [
        key
        for key, found in live.items()
        if key not in wanted
        and not found.metadata.deletion_timestamp
        and is_ours(key, found.metadata)
        and found.metadata.labels.get(REVISION_LABEL, "") not in mounted
    ]


def _contains(live: object, wanted: object, field: str = "") -> bool:
    """The API server adds defaults, drops empty values and respells amounts; none of that is drift."""
    if isinstance(wanted, dict) and isinstance(live, dict):
        if field in ("requests", "limits"):
            return all(_amount(live.get(name)) == _amount(value) for name, value in wanted.items())
        return all(_contains(live.get(name), value, name) for name, value in wanted.items())
    if isinstance(wanted, list) and isinstance(live, list):
        return len(live) == len(wanted) and all(map(_contains, live, wanted))
    return live == wanted or (live is None and not wanted)


def _amount(quantity: object) -> object:
    """The same for 0.5 and 500m, or for 1024Mi and 1Gi."""
    match = _QUANTITY.fullmatch(str(quantity))
    return Decimal(match[1]) * _UNITS[match[2]] if match else quantity
