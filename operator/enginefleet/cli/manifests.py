"""Reads manifests as kubectl reads them, and writes YAML that kubectl reads back unchanged."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import click
import yaml

from enginefleet.api.schema import Json

LARGEST_FILE_BYTES = 16 << 20
MOST_VALUES = 500_000  # PyYAML needs about 600 bytes for each, before it returns the first
_MOST_LEVELS = 100  # PyYAML's C code recurses, and deeper nesting would overflow the stack
_JSON_VALUE = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[{\[]|[^\s"{}\[\],:]+')
_WITH_ALIASES = "with its aliases written out"
_NOT_SPACE = re.compile(r"\S")


class UnreadableManifestError(Exception):
    """A file cannot be read as Kubernetes objects."""


class _Loader(yaml.CSafeLoader):
    """Reads YAML as kubectl does.

    Unlike in PyYAML, `1e-2` is a number, `y` and `n` are booleans, and a date, `12:30` and `=` are text.
    """

    bool_values = yaml.CSafeLoader.bool_values | {"y": True, "n": False}

    def construct_document(self, node: yaml.Node) -> Any:
        _check_mappings(node)
        return super().construct_document(node)

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        tag = super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call]
        is_text = tag.endswith((":timestamp", ":value")) or (tag.endswith((":int", ":float")) and ":" in value)
        return self.DEFAULT_SCALAR_TAG if is_text else tag


class _Dumper(yaml.SafeDumper):
    """Also quotes text that kubectl, unlike PyYAML, would read as a number or a boolean."""


_FLOAT, _STARTS_OF_NUMBERS = "tag:yaml.org,2002:float", list("-+.0123456789")
for _resolver in (_Loader, _Dumper):
    _resolver.add_implicit_resolver(_FLOAT, re.compile(r"[-+]?[0-9.]*[0-9]\.?[eE][-+]?[0-9]+$"), _STARTS_OF_NUMBERS)
    _resolver.add_implicit_resolver("tag:yaml.org,2002:bool", re.compile("[yYnN]$"), list("yYnN"))
_Dumper.add_implicit_resolver(_FLOAT, re.compile(r"[-+]?(0[oOxXbB][0-9a-fA-F_]+|[0-9._]+)$"), _STARTS_OF_NUMBERS)


def as_yaml(documents: Iterable[Json]) -> str:
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def _check_size(text: str) -> None:
    """Refuses a document that is too large or too deep. It only counts the parser's events, so it uses no memory."""
    values = characters = 0
    anchors: dict[str | None, tuple[int, int]] = {}
    unfinished: list[tuple[str | None, int, int]] = []
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.ScalarEvent):
            values, characters = values + 1, characters + len(event.value)
            anchors[event.anchor] = (1, len(event.value))
        elif isinstance(event, yaml.CollectionStartEvent):
            unfinished.append((event.anchor, values, characters))
            values += 1
            if len(unfinished) > _MOST_LEVELS:
                raise UnreadableManifestError(f"a manifest may be nested {_MOST_LEVELS} levels deep at most")
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, values_before, characters_before = unfinished.pop()
            anchors[anchor] = (values - values_before, characters - characters_before)
        elif isinstance(event, yaml.AliasEvent):
            if any(event.anchor == anchor for anchor, _, _ in unfinished):
                line = event.start_mark.line + 1 if event.start_mark else "?"
                raise UnreadableManifestError(f"the alias *{event.anchor} on line {line} is inside its own anchor")
            more_values, more_characters = anchors.get(event.anchor, (1, 0))
            values, characters = values + more_values, characters + more_characters
        if values > MOST_VALUES:
            raise _too_many()
        if characters > LARGEST_FILE_BYTES:
            raise UnreadableManifestError(
                f"a manifest may have {LARGEST_FILE_BYTES >> 20} MiB at most, {_WITH_ALIASES}"
            )


def _too_many() -> UnreadableManifestError:
    return UnreadableManifestError(f"a manifest may have {MOST_VALUES:,} keys and values at most, {_WITH_ALIASES}")


def _check_mappings(node: yaml.Node) -> None:
    if isinstance(node, yaml.MappingNode):
        _check_keys([key for key, _ in node.value if isinstance(key, yaml.ScalarNode) and key.value != "<<"])
        for _, value in node.value:
            _check_mappings(value)
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _check_mappings(item)


def _check_keys(keys: list[yaml.ScalarNode]) -> None:
    """Refuses a duplicate key. kubectl would silently keep the last, while a reader may go by the first."""
    lines: dict[str, int] = {}
    for key in keys:
        line = key.start_mark.line + 1
        if first := lines.get(key.value):
            raise _given_twice(key.value, f", on line {line}" if first == line else f", on lines {first} and {line}")
        lines[key.value] = line


def _json_object(entries: list[tuple[str, Any]]) -> Json:
    for key, count in Counter(key for key, _ in entries).items():
        if count > 1:
            raise _given_twice(key)
    return dict(entries)


def _given_twice(key: str, where: str = "") -> UnreadableManifestError:
    return UnreadableManifestError(f"the key {key[:80]!r} is given twice{where}, and only the last would count")


def read_file(path: Path) -> list[Json]:
    """Returns the Kubernetes objects in a YAML or JSON file, or in standard input for `-`."""
    try:
        with click.open_file(path, "rb") as file:
            return read_objects(file.read(LARGEST_FILE_BYTES + 1))
    except OSError as error:
        raise UnreadableManifestError(str(error)) from error


def read_objects(content: bytes) -> list[Json]:
    if len(content) > LARGEST_FILE_BYTES:
        raise UnreadableManifestError(
            f"a manifest may have {LARGEST_FILE_BYTES >> 20} MiB at most. A model goes after --model"
        )
    text = _decoded(content)
    try:
        return [found for document in _documents(text) for found in _objects(_as_sent(document))]
    except yaml.MarkedYAMLError as error:
        # The scanner may notice a broken token only on a later line.
        mark = (error.context_mark if isinstance(error, yaml.scanner.ScannerError) else None) or error.problem_mark
        assert mark is not None
        raise _syntax_error(error.problem, text, mark.line) from error
    except yaml.reader.ReaderError as error:
        raise _syntax_error(error.reason, text, text.encode().count(b"\n", 0, error.position)) from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UnreadableManifestError(f"not YAML or JSON: {' '.join(str(error).split())}") from error


def _decoded(content: bytes) -> str:
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, errors="replace").count("\n") + 1
        raise UnreadableManifestError(f"not YAML or JSON: line {line} is not {error.encoding.upper()} text") from error


def _syntax_error(problem: str | None, text: str, index: int) -> UnreadableManifestError:
    line = "".join(text.splitlines()[index : index + 1])[:80]
    # The line is quoted, so that a tab or a no-break space is visible.
    return UnreadableManifestError(f"not YAML or JSON: {problem} on line {index + 1}: {line!r}")


def _documents(text: str) -> list[Any]:
    try:
        _check_size(text)
        return list(yaml.load_all(text, _Loader))
    except yaml.YAMLError:
        # JSON objects one after another, as jq prints them, are not YAML.
        if not text.lstrip().startswith("{"):
            raise
    return list(_json_documents(text))


def _json_documents(text: str) -> Iterator[Any]:
    if any(islice(_JSON_VALUE.finditer(text), MOST_VALUES, None)):
        raise _too_many()
    decoder, end = json.JSONDecoder(object_pairs_hook=_json_object), 0
    while start := _NOT_SPACE.search(text, end):
        document, end = decoder.raw_decode(text, start.start())
        yield document


def _objects(document: Any) -> Iterator[Json]:
    if document is None:
        return
    if not isinstance(document, dict):
        raise UnreadableManifestError(
            f"a document holds {json.dumps(document, default=str)[:60]}, not a Kubernetes object"
        )
    if str(document.get("kind")).endswith("List") and isinstance(document.get("items"), list):
        for item in document["items"]:
            yield from _objects(item)
    else:
        yield document


def _key_as_sent(key: object) -> str:
    return json.dumps(key) if isinstance(key, bool) else str(key)


def _as_sent(value: Any) -> Any:
    """Returns the value as the API server would get it: keys are text, `8.0` is 8, and null fields are dropped."""
    if isinstance(value, dict):
        return {_key_as_sent(key): _as_sent(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_as_sent(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
