"""Reads a manifest by removing the fields that are used, so that the remaining ones can be reported."""

from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

from enginefleet.api.schema import Json

_Value = TypeVar("_Value")
_TYPES: dict[type, str] = {dict: "a mapping", list: "a list", str: "text", int: "a whole number"}
UNKNOWN = "enginefleet does not know this field"


class NotImportableError(Exception):
    """The service cannot be expressed as an InferenceModel."""


class Section:
    """One mapping of a manifest. `advice` has a sentence for each field that may remain unused."""

    def __init__(self, path: str, content: object, advice: Mapping[str, str] | None = None) -> None:
        self.path, self._advice = path, advice or {}
        self._fields: Json = dict(_checked(path, content, dict))
        self._children: list[Section] = []

    def __contains__(self, key: str) -> bool:
        return key in self._fields

    def peek(self, key: str, kind: type[_Value]) -> _Value | None:
        return _checked(f"{self.path}.{key}", self._fields[key], kind) if key in self else None

    def take(self, key: str, kind: type[_Value]) -> _Value | None:
        value = self.peek(key, kind)
        self._fields.pop(key, None)
        return value

    def child(self, key: str, advice: Mapping[str, str] | None = None) -> "Section":
        return self._adopt(key, self._fields.pop(key, {}), advice)

    def children(self, key: str) -> list["Section"]:
        return [self._adopt(f"{key}[{index}]", item) for index, item in enumerate(self.take(key, list) or [])]

    def mappings(self, key: str) -> list[Json]:
        """Returns the items of a list without removing it."""
        items = enumerate(self.peek(key, list) or [])
        return [_checked(f"{self.path}.{key}[{index}]", item, dict) for index, item in items]

    def item(self, key: str, is_wanted: Callable[[Json], object], advice: Mapping[str, str]) -> "Section":
        """Removes and returns the first wanted item of a list, or returns an empty section."""
        items = self.mappings(key)
        for index, item in enumerate(items):
            if is_wanted(item):
                self._fields[key] = items[:index] + items[index + 1 :]
                return self._adopt(f"{key}[{index}]", item, advice)
        return self._adopt(key, {}, advice)

    def left(self) -> Iterator[str]:
        """Yields a note for each field that was not removed, here and in the sections taken from this one."""
        for child in self._children:
            yield from child.left()
        for key, value in self._fields.items():
            if value not in ("", []):  # but an empty mapping turns a feature on
                yield f"{self.path}.{key}: {self._advice.get(key, UNKNOWN)}"

    def _adopt(self, key: str, content: object, advice: Mapping[str, str] | None = None) -> "Section":
        self._children.append(child := Section(f"{self.path}.{key}", content, advice))
        return child


def _checked(path: str, value: object, kind: type[_Value]) -> _Value:
    if not isinstance(value, kind) or isinstance(value, bool):
        raise NotImportableError(f"{path} must be {_TYPES[kind]}")
    return value
