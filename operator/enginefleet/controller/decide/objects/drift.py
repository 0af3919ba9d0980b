"""Compares an object that should exist with the one that does."""

from enginefleet.api.names import GROUP, fingerprint
from enginefleet.api.schema import Json
from enginefleet.controller.manifests.common import Desired, OnDrift
from enginefleet.controller.views import OwnedObject, Pod
from enginefleet.kube.quantity import millis

_HASH_ANNOTATION = f"{GROUP}/applied"


def with_applied_hash(desired: Desired) -> Json:
    """Returns the object with a hash of itself, which reveals a field that the operator has stopped setting."""
    metadata = desired.body["metadata"]
    annotations = metadata.get("annotations", {}) | {_HASH_ANNOTATION: fingerprint(desired.body)}
    return desired.body | {"metadata": metadata | {"annotations": annotations}}


def has_drifted(desired: Desired, live: OwnedObject | Pod) -> bool:
    if desired.on_drift is OnDrift.LEAVE or isinstance(live, Pod):
        return False
    if desired.on_drift is OnDrift.REPLACE_IF_EDITED:
        return live.metadata.annotations.get(_HASH_ANNOTATION) != fingerprint(desired.body)
    if desired.on_drift is OnDrift.APPLY_EXACTLY and live.spec != desired.body["spec"]:
        return True
    return not (
        live.metadata.annotations.get(_HASH_ANNOTATION) == fingerprint(desired.body)
        and _contains(live.metadata.labels, desired.body["metadata"]["labels"])
        and _contains(live.spec, desired.body["spec"])
    )


def must_be_replaced(desired: Desired, live: OwnedObject | Pod) -> bool:
    is_spent = live.phase in ("Failed", "Succeeded", "Released", "Lost")
    return is_spent or (desired.on_drift in (OnDrift.REPLACE, OnDrift.REPLACE_IF_EDITED) and has_drifted(desired, live))


def apply_fingerprint(body: Json, live: OwnedObject) -> str:
    """Hashes an apply and its result. A webhook's rewrite looks like drift, but needs no second write."""
    return fingerprint([body, live.spec, live.metadata.labels])


def _contains(live: object, wanted: object, field: str = "") -> bool:
    """Whether `live` has all of `wanted`, allowing for defaults, dropped empty values and normalised quantities."""
    if live == wanted:
        return True
    if isinstance(wanted, dict) and isinstance(live, dict):
        if field in ("requests", "limits"):
            return all(millis(live.get(name)) == millis(value) for name, value in wanted.items())
        return all(_contains(live.get(name), value, name) for name, value in wanted.items())
    if isinstance(wanted, list) and isinstance(live, list):
        return len(live) == len(wanted) and all(map(_contains, live, wanted))
    return live is None and not wanted
