"""Parses equal JSON into one shared object. A thousand nodes repeat the same revisions, offers and interfaces."""

import hashlib
import sys
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from pydantic_core import to_json

from enginefleet.api.names import fingerprint
from enginefleet.api.schema import Json, Schema

_Parsed = TypeVar("_Parsed", bound=Schema)
_in_use: WeakValueDictionary[str | bytes, Any] = WeakValueDictionary()
_NO_FIELDS: set[str] = set()  # even an empty set takes 216 bytes, and a frozen model never changes its own


def parse_shared(kind: type[_Parsed], raw: Json, **parts: type[Schema]) -> _Parsed:
    """Returns the shared object for this JSON. `parts` names fields, at any depth, that are shared on their own too."""
    return _once(fingerprint([kind.__name__, raw], 32), kind, raw, parts)


def parse_shared_ordered(kind: type[_Parsed], raw: Json, **parts: type[Schema]) -> _Parsed:
    """Like `parse_shared`, but several times faster, for JSON whose keys keep one order, as the API server's do."""
    return _once(hashlib.blake2b(to_json([kind.__name__, raw]), digest_size=16).digest(), kind, raw, parts)


def compact(parsed: _Parsed) -> _Parsed:
    """Drops pydantic's set of given fields, which is a third of an object's size and which nothing here reads."""
    object.__setattr__(parsed, "__pydantic_fields_set__", _NO_FIELDS)
    return parsed


def _once(key: str | bytes, kind: type[_Parsed], raw: Json, parts: dict[str, type[Schema]]) -> _Parsed:
    found: _Parsed | None = _in_use.get(key)
    if found is None:
        words = {name: sys.intern(value) for name, value in raw.items() if type(value) is str}
        inner = {name: _each(parts[name], raw[name], parts) for name in parts.keys() & raw.keys()}
        found = _in_use[key] = compact(kind.model_validate(raw | words | inner))
    return found


def _each(kind: type[Schema], raw: Json | list[Json], parts: dict[str, type[Schema]]) -> object:
    return (
        [parse_shared(kind, item, **parts) for item in raw]
        if isinstance(raw, list)
        else parse_shared(kind, raw, **parts)
    )
