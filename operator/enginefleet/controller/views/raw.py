"""Helpers that read the common parts of the API server's JSON."""

import sys
from datetime import UTC, datetime

from enginefleet.api.schema import Json, Metadata
from enginefleet.controller.views.interning import compact


def condition(status: Json, kind: str) -> Json:
    return next((found for found in status.get("conditions") or [] if found["type"] == kind), {})


def parse_time(text: str | None) -> datetime | None:
    return datetime.fromisoformat(text) if text else None


def parse_unix_time(text: str) -> datetime | None:
    """Parses Unix seconds from a label or an annotation. Returns None for anything else that a tenant put there."""
    return datetime.fromtimestamp(int(text), UTC) if text.isdecimal() and len(text) <= 11 else None


def metadata_of(raw: Json) -> Metadata:
    return compact(Metadata.model_validate(with_interned_files(raw["metadata"]) | {"resourceVersion": ""}))


def with_interned_files(metadata: Json) -> Json:
    """Interns the 30 kB of configuration files that every router pod has in its annotations."""
    annotations = metadata.get("annotations") or {}
    files = {key: sys.intern(text) for key, text in annotations.items() if key.endswith((".cfg", ".lua"))}
    return metadata | {"annotations": annotations | files} if files else metadata


def interned(raw: Json) -> Json:
    return {sys.intern(key): sys.intern(value) if isinstance(value, str) else value for key, value in raw.items()}
