"""The API server's checks of any object's metadata."""

import difflib
import re
from collections.abc import Iterator

_DNS_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_DNS_NAME = rf"{_DNS_LABEL}(\.{_DNS_LABEL})*"
_WORD = r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
_WORD_RULE = "up to 63 letters, digits, '-', '_' and '.', with a letter or digit at each end"
_FIELDS = (
    *("name", "generateName", "namespace", "labels", "annotations", "finalizers", "ownerReferences"),
    *("uid", "resourceVersion", "generation", "creationTimestamp", "deletionTimestamp"),
    *("deletionGracePeriodSeconds", "managedFields", "selfLink"),
)


def metadata_faults(metadata: object) -> Iterator[tuple[str, str]]:
    """Each as a field and a message."""
    fields = metadata if isinstance(metadata, dict) else {}
    for key in (key for key in fields if key not in _FIELDS):
        guess = "".join(f"; did you mean {close}?" for close in difflib.get_close_matches(key, _FIELDS, 1))
        yield f"metadata.{key}", f"unknown field{guess}"
    if not (fields.get("name") or fields.get("generateName")):
        yield "metadata.name", "is required"
    for key, pattern, longest, marks in (("name", _DNS_NAME, 253, "'-' and '.'"), ("namespace", _DNS_LABEL, 63, "'-'")):
        value = fields.get(key, "")
        if not isinstance(value, str):
            yield f"metadata.{key}", "must be text: put it in quotes"
        elif value and not (len(value) <= longest and re.fullmatch(pattern, value)):
            yield f"metadata.{key}", f"must be up to {longest} lower-case letters, digits, {marks}, not {value!r}"
    for key in ("labels", "annotations"):
        yield from _entry_faults(key, fields.get(key, {}))


def _entry_faults(kind: str, entries: object) -> Iterator[tuple[str, str]]:
    if not isinstance(entries, dict):
        yield f"metadata.{kind}", "must map names to text"
        return
    for key, value in entries.items():
        field = f"metadata.{kind}.{key}"
        if not re.fullmatch(rf"({_DNS_NAME}/)?{_WORD}", key if kind == "labels" else key.lower()):
            yield field, f"the name, after any DOMAIN/, must be {_WORD_RULE}"
        elif not isinstance(value, str):
            yield field, "must be text: put it in quotes"
        elif kind == "labels" and value and not re.fullmatch(_WORD, value):
            yield field, f"must be {_WORD_RULE}"
