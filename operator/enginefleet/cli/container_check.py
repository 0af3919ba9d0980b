"""The API server's checks of a container's environment and resources."""

import re
from collections.abc import Callable

from enginefleet.api.schema import Json
from enginefleet.api.spec.pod import EnvVar, Resources
from enginefleet.cli.shape_check import Shape, shape_faults
from enginefleet.cli.validation.metadata import Faults, key_faults, name_faults
from enginefleet.kube.quantity import amounts, millis

_STANDARD, _HUGE_PAGES = ("cpu", "memory", "ephemeral-storage"), "hugepages-"
_POD_FIELDS = (
    *("metadata.name", "metadata.namespace", "metadata.uid", "spec.nodeName", "spec.serviceAccountName"),
    *("status.hostIP", "status.hostIPs", "status.podIP", "status.podIPs"),
)
_BYTE_DIVISORS = ("1", *(f"1{unit}" for unit in "kMGTPE"), *(f"1{unit}i" for unit in "KMGTPE"))
_KEY_REFERENCE: Shape = {"name": str, "key": str, "optional": bool}
_SOURCES: dict[str, Shape] = {
    "secretKeyRef": _KEY_REFERENCE,
    "configMapKeyRef": _KEY_REFERENCE,
    "fieldRef": {"fieldPath": str, "apiVersion": str},
    "resourceFieldRef": {"resource": str, "containerName": str, "divisor": object},
}


def variable_faults(field: str, variable: EnvVar) -> Faults:
    if not re.fullmatch(r"[ -<>-~]+", variable.name):
        yield f"{field}.name", "must be one or more printable ASCII characters other than '='"
    if (source := variable.value_from) is None:
        return
    where = f"{field}.valueFrom"
    if misshapen := list(shape_faults(where, source, _SOURCES)):
        yield from misshapen
    elif variable.value:
        yield where, "must be left out where there is a value"
    elif len(source) != 1:
        yield where, f"must have exactly one of {', '.join(_SOURCES)}"
    else:
        ((kind, reference),) = source.items()
        checks: dict[str, Callable[[str, Json], Faults]] = {
            "fieldRef": _field_faults,
            "resourceFieldRef": _limit_faults,
        }
        yield from checks.get(kind, _key_reference_faults)(f"{where}.{kind}", reference)


def _key_reference_faults(field: str, reference: Json) -> Faults:
    yield from name_faults(f"{field}.name", reference.get("name", ""))
    if not re.fullmatch(r"(?!\.$|\.\.)[-._a-zA-Z0-9]{1,253}", reference.get("key", "")):
        yield f"{field}.key", "must be up to 253 letters, digits, '-', '_' and '.', and not start with '..'"


def _field_faults(field: str, reference: Json) -> Faults:
    path = reference.get("fieldPath", "")
    if reference.get("apiVersion") not in (None, "", "v1"):
        yield f"{field}.apiVersion", "must be v1"
    elif entry := re.fullmatch(r"metadata\.(labels|annotations)\['(.*)'\]", path):
        yield from key_faults(f"{field}.fieldPath", entry[2] if entry[1] == "labels" else entry[2].lower())
    elif path not in _POD_FIELDS:
        known = ", ".join([*_POD_FIELDS, "metadata.labels['KEY']", "metadata.annotations['KEY']"])
        yield f"{field}.fieldPath", f"must be one of {known}"


def _limit_faults(field: str, reference: Json) -> Faults:
    side, _, name = reference.get("resource", "").partition(".")
    if side not in ("limits", "requests") or not (name in _STANDARD or name.startswith(_HUGE_PAGES)):
        yield f"{field}.resource", f"must be limits.NAME or requests.NAME, for {', '.join(_STANDARD)} or huge pages"
        return
    divisors = ("1m", "1") if name == "cpu" else _BYTE_DIVISORS
    if millis(reference.get("divisor", 0)) not in (0, *map(millis, divisors)):
        yield f"{field}.divisor", f"must be one of {', '.join(divisors)}"


def resource_faults(field: str, resources: Resources, ignored: str = "") -> Faults:
    requests, limits = amounts(resources.requests), amounts(resources.limits)
    for side, values in (("requests", requests), ("limits", limits)):
        for name in (name for name in values if name != ignored):
            where = f"{field}.{side}.{name}"
            yield from list(resource_name_faults(where, name)) or _amount_faults(where, name, values[name])
    for name in (name for name in requests if name != ignored):
        where = f"{field}.requests.{name}"
        if (_is_extended(name) or name.startswith(_HUGE_PAGES)) and requests[name] != limits.get(name):
            yield where, "needs a limit of the same amount"
        elif requests[name] > limits.get(name, requests[name]):
            yield where, "must not be above its limit"


def resource_name_faults(field: str, name: str) -> Faults:
    if "/" not in name and name not in _STANDARD and not name.startswith(_HUGE_PAGES):
        yield (
            field,
            f"must be {', '.join(_STANDARD)}, {_HUGE_PAGES}SIZE, or a name with a domain such as example.com/nic",
        )
    elif _is_extended(name) and name.startswith("requests."):
        yield field, "must not start with 'requests.', which is for quotas"
    else:
        yield from key_faults(field, name)


def _amount_faults(field: str, name: str, thousandths: int) -> Faults:
    if thousandths < 0:
        yield field, "must not be negative"
    elif _is_extended(name) and thousandths % 1000:
        yield field, "must be a whole number"
    elif name.startswith(_HUGE_PAGES):
        page = millis(name.removeprefix(_HUGE_PAGES))
        if not page or page < 0 or thousandths % page:
            yield field, f"must be a whole number of pages, of the size in its name, as in {_HUGE_PAGES}2Mi"


def _is_extended(name: str) -> bool:
    return "/" in name and "kubernetes.io/" not in name
