"""Finds the common mistakes in metadata and pod settings that the CRD's schema does not rule out.

This is a short list, and not a copy of the API server's rules for pods. `validate --server` applies those.
"""

import difflib
import re
from collections.abc import Collection, Iterable, Iterator

from enginefleet.api.model import ModelSpec
from enginefleet.api.spec.pod import Resources
from enginefleet.kube.quantity import amounts

Faults = Iterator[tuple[str, str]]
"""Pairs of a field and a message."""

_DNS_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_DNS_NAME = rf"{_DNS_LABEL}(\.{_DNS_LABEL})*"
_WORD = r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
_WORD_RULE = "up to 63 letters, digits, '-', '_' and '.', with a letter or digit at each end"
_QUOTE_IT = "must be text: put it in quotes"
_NAMES = {
    "name": (rf"(?!.{{254}}){_DNS_NAME}", "up to 253 lower-case letters, digits, '-' and '.'"),
    "namespace": (rf"(?!.{{64}}){_DNS_LABEL}", "up to 63 lower-case letters, digits, '-'"),
}
_METADATA_FIELDS = (
    *("name", "generateName", "namespace", "labels", "annotations", "finalizers", "ownerReferences"),
    *("uid", "resourceVersion", "generation", "creationTimestamp", "deletionTimestamp"),
    *("deletionGracePeriodSeconds", "managedFields", "selfLink"),
)
_VALUE_SOURCES = ("secretKeyRef", "configMapKeyRef", "fieldRef", "resourceFieldRef", "fileKeyRef")
_STANDARD_RESOURCES = ("cpu", "memory", "ephemeral-storage")


def metadata_faults(metadata: object) -> Faults:
    fields = metadata if isinstance(metadata, dict) else {}
    yield from _unknown_fields("metadata", fields, _METADATA_FIELDS)
    if not (fields.get("name") or fields.get("generateName")):
        yield "metadata.name", "is required"
    for key, (pattern, rule) in _NAMES.items():
        if not isinstance(name := fields.get(key, ""), str):
            yield f"metadata.{key}", _QUOTE_IT
        elif name and not re.fullmatch(pattern, name):
            yield f"metadata.{key}", f"must be {rule}, not {name[:80]!r}"
    yield from _label_faults("metadata.labels", fields.get("labels", {}))
    yield from _label_faults("metadata.annotations", fields.get("annotations", {}), are_annotations=True)


def pod_faults(spec: ModelSpec) -> Faults:
    yield from _label_faults("spec.podLabels", spec.pod_labels or {})
    yield from _label_faults("spec.podAnnotations", spec.pod_annotations or {}, are_annotations=True)
    yield from _label_faults("spec.nodeSelector", spec.node_selector or {})
    for index, variable in enumerate(spec.env or []):
        yield from _unknown_fields(f"spec.env[{index}].valueFrom", variable.value_from or {}, _VALUE_SOURCES)
    yield from _resource_faults("spec.resources", spec.resources or Resources())
    yield from _resource_faults("spec.sourceResources", spec.source_resources or Resources())
    yield from _resource_faults("spec.router.resources", spec.router_settings.resources or Resources())


def _unknown_fields(parent: str, given: Iterable[str], known: Collection[str]) -> Faults:
    for key in (key for key in given if key not in known):
        suggestion = "".join(f"; did you mean {close}?" for close in difflib.get_close_matches(key, known, 1))
        yield f"{parent}.{key}", f"unknown field{suggestion}"


def _label_faults(parent: str, entries: object, *, are_annotations: bool = False) -> Faults:
    """Checks labels, or annotations, whose values are free text and whose domains may have capitals."""
    if not isinstance(entries, dict):
        yield parent, "must map names to text"
        return
    for key, value in entries.items():
        field = f"{parent}.{key}"
        domain, slash, word = (key.lower() if are_annotations else key).rpartition("/")
        if not isinstance(value, str):
            yield field, _QUOTE_IT
        elif slash and not re.fullmatch(_NAMES["name"][0], domain):
            yield field, f"the part before the slash must be a domain in lower case, not {domain[:80]!r}"
        elif not re.fullmatch(_WORD, word):
            yield field, f"the name, after any DOMAIN/, must be {_WORD_RULE}"
        elif value and not are_annotations and not re.fullmatch(_WORD, value):
            yield field, f"must be {_WORD_RULE}"


def _resource_faults(parent: str, resources: Resources) -> Faults:
    """Leaves names with a domain to the API server. The operator replaces the GPU's amounts, whatever they are."""
    requests, limits = amounts(resources.requests), amounts(resources.limits)
    known = f"{', '.join(_STANDARD_RESOURCES)}, hugepages-SIZE, or a name with a domain such as example.com/nic"
    for side, names in (("requests", requests), ("limits", limits)):
        for name in names:
            if not ("/" in name or name in _STANDARD_RESOURCES or name.startswith("hugepages-")):
                yield f"{parent}.{side}.{name}", f"must be {known}"
    for name in _STANDARD_RESOURCES:
        if name in requests and name in limits and requests[name] > limits[name]:
            yield f"{parent}.requests.{name}", "must not be above its limit"
