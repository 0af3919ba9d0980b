"""The API server's checks of any object's metadata, and of names, labels and annotations wherever they stand."""

import difflib
import re
from collections.abc import Iterable, Iterator

Faults = Iterator[tuple[str, str]]
"""Each as a field and a message."""

_LARGEST_ANNOTATIONS_BYTES = 256 << 10
_DNS_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_DNS_NAME = rf"{_DNS_LABEL}(\.{_DNS_LABEL})*"
_WORD = r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
_WORD_RULE = "up to 63 letters, digits, '-', '_' and '.', with a letter or digit at each end"
_FIELDS = (
    *("name", "generateName", "namespace", "labels", "annotations", "finalizers", "ownerReferences"),
    *("uid", "resourceVersion", "generation", "creationTimestamp", "deletionTimestamp"),
    *("deletionGracePeriodSeconds", "managedFields", "selfLink"),
)


def metadata_faults(metadata: object) -> Faults:
    fields = metadata if isinstance(metadata, dict) else {}
    for key in (key for key in fields if key not in _FIELDS):
        yield f"metadata.{key}", unknown_field(key, _FIELDS)
    if not (fields.get("name") or fields.get("generateName")):
        yield "metadata.name", "is required"
    for key, faults in (("name", name_faults), ("namespace", namespace_faults)):
        if not isinstance(value := fields.get(key, ""), str):
            yield f"metadata.{key}", "must be text: put it in quotes"
        elif value:
            yield from faults(f"metadata.{key}", value)
    yield from label_faults("metadata.labels", fields.get("labels", {}))
    yield from annotation_faults("metadata.annotations", fields.get("annotations", {}))


def unknown_field(key: str, known: Iterable[str]) -> str:
    return "unknown field" + "".join(f"; did you mean {close}?" for close in difflib.get_close_matches(key, known, 1))


def name_faults(field: str, name: str) -> Faults:
    if not _is_dns_name(name):
        yield field, f"must be up to 253 lower-case letters, digits, '-' and '.', not {name[:80]!r}"


def namespace_faults(field: str, name: str) -> Faults:
    if not (len(name) <= 63 and re.fullmatch(_DNS_LABEL, name)):
        yield field, f"must be up to 63 lower-case letters, digits, '-', not {name[:80]!r}"


def key_faults(field: str, key: str) -> Faults:
    """Of a label, a taint or a resource."""
    domain, slash, word = key.rpartition("/")
    if slash and not _is_dns_name(domain):
        yield field, f"the part before the slash must be a domain in lower case, not {domain[:80]!r}"
    elif not re.fullmatch(_WORD, word):
        yield field, f"the name, after any DOMAIN/, must be {_WORD_RULE}"


def value_faults(field: str, value: str) -> Faults:
    """Of a label or a taint."""
    if value and not re.fullmatch(_WORD, value):
        yield field, f"must be {_WORD_RULE}"


def label_faults(field: str, labels: object) -> Faults:
    yield from _text_faults(field, labels)
    for key, value in _texts(labels).items():
        yield from key_faults(f"{field}.{key}", key)
        yield from value_faults(f"{field}.{key}", value)


def annotation_faults(field: str, annotations: object) -> Faults:
    yield from _text_faults(field, annotations)
    texts = _texts(annotations)
    for key in texts:
        yield from key_faults(f"{field}.{key}", key.lower())
    size = sum(len(f"{key}{value}".encode(errors="replace")) for key, value in texts.items())
    if size > _LARGEST_ANNOTATIONS_BYTES:
        yield field, f"must take at most {_LARGEST_ANNOTATIONS_BYTES} bytes together, not {size}"


def _is_dns_name(name: str) -> bool:
    return len(name) <= 253 and bool(re.fullmatch(_DNS_NAME, name))


def _texts(entries: object) -> dict[str, str]:
    return {key: text for key, text in entries.items() if isinstance(text, str)} if isinstance(entries, dict) else {}


def _text_faults(field: str, entries: object) -> Faults:
    if not isinstance(entries, dict):
        yield field, "must map names to text"
        return
    for key, value in entries.items():
        if not isinstance(value, str):
            yield f"{field}.{key}", "must be text: put it in quotes"
