"""One object for all equal values. A thousand nodes repeat the same few revisions, offers and interfaces."""

from typing import Any, TypeVar
from weakref import WeakValueDictionary

from enginefleet.api.names import fingerprint
from enginefleet.api.schema import Json, Schema

_Parsed = TypeVar("_Parsed", bound=Schema)
_in_use: WeakValueDictionary[str, Any] = WeakValueDictionary()


def shared(kind: type[_Parsed], raw: Json, **parts: type[Schema]) -> _Parsed:
    """Parses only what is not in use already. `parts` names fields, at any depth, that repeat more still."""
    key = fingerprint([kind.__name__, raw], 32)
    found: _Parsed | None = _in_use.get(key)
    if found is None:
        inner = {name: _each(parts[name], raw[name], parts) for name in parts.keys() & raw.keys()}
        found = _in_use[key] = lean(kind.model_validate(raw | inner))
    return found


def lean(parsed: _Parsed) -> _Parsed:
    """pydantic's note of which fields were given is a third of an object's size, and nothing here reads it."""
    parsed.model_fields_set.clear()
    return parsed


def _each(kind: type[Schema], raw: Json | list[Json], parts: dict[str, type[Schema]]) -> object:
    return [shared(kind, item, **parts) for item in raw] if isinstance(raw, list) else shared(kind, raw, **parts)
