"""Read manifests as kubectl reads them."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
import yaml

from enginefleet.api.schema import Json

LARGEST_FILE_BYTES = 16 << 20
_MOST_VALUES = 2_000_000  # more than fit the 3 MiB that the API server takes in a request


class UnreadableError(Exception):
    pass


class _Loader(yaml.CSafeLoader):
    """Where kubectl's YAML differs from PyYAML's: `1e-2` is a number, `y` and `n` are booleans, and a date, `12:30`
    and `=` are text."""

    bool_values = yaml.CSafeLoader.bool_values | {"y": True, "n": False}

    def construct_document(self, node: yaml.Node) -> Any:
        if _checked_size(node, {}) > _MOST_VALUES:
            raise UnreadableError(f"a document may have {_MOST_VALUES:,} values at most, with its aliases written out")
        return super().construct_document(node)

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        tag = super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call]
        is_text = tag.endswith((":timestamp", ":value")) or (tag.endswith((":int", ":float")) and ":" in value)
        return self.DEFAULT_SCALAR_TAG if is_text else tag


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?[0-9.]*[0-9]\.?[eE][-+]?[0-9]+$"), list("-+.0123456789")
)
_Loader.add_implicit_resolver("tag:yaml.org,2002:bool", re.compile("[yYnN]$"), list("yYnN"))


def _checked_size(node: yaml.Node, sizes: dict[yaml.Node, int]) -> int:
    """The number of values in a node, with its aliases written out."""
    if isinstance(node, yaml.ScalarNode):
        return 1
    if node not in sizes:
        children = node.value
        if isinstance(node, yaml.MappingNode):
            _check_keys([key for key, _ in node.value if isinstance(key, yaml.ScalarNode) and key.value != "<<"])
            children = [value for _, value in node.value]
        sizes[node] = 1 + sum(_checked_size(child, sizes) for child in children)
    return sizes[node]


def _check_keys(keys: list[yaml.ScalarNode]) -> None:
    """Of a key given twice kubectl keeps the last without a word, and the first is then believed to be in force."""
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


def _given_twice(key: str, where: str = "") -> UnreadableError:
    return UnreadableError(f"the key {key[:80]!r} is given twice{where}, and only the last would count")


def read_file(path: Path) -> list[Json]:
    try:
        with click.open_file(path, "rb") as file:
            return read_objects(file.read(LARGEST_FILE_BYTES + 1))
    except OSError as error:
        raise UnreadableError(str(error)) from error


def read_objects(content: bytes) -> list[Json]:
    if len(content) > LARGEST_FILE_BYTES:
        raise UnreadableError(f"a manifest may have {LARGEST_FILE_BYTES >> 20} MiB at most. A model goes after --model")
    try:
        return [found for document in _documents(content) for found in _objects(_as_sent(document))]
    except yaml.MarkedYAMLError as error:
        # The scanner may notice a broken token only on a later line.
        mark = (error.context_mark if isinstance(error, yaml.scanner.ScannerError) else None) or error.problem_mark
        assert mark is not None
        # Quoted, a tab or a no-break space shows.
        line = b"".join(content.splitlines()[mark.line : mark.line + 1]).decode(errors="replace")[:80]
        raise UnreadableError(f"not YAML or JSON: {error.problem} on line {mark.line + 1}: {line!r}") from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UnreadableError(f"not YAML or JSON: {' '.join(str(error).split())}") from error


def _documents(content: bytes) -> list[Any]:
    try:
        return list(yaml.load_all(content, _Loader))
    except yaml.YAMLError:
        # JSON objects one after another, as jq prints them, are not YAML.
        text = content.decode("utf-8-sig").strip()
        if not text.startswith("{"):
            raise
    documents = []
    while text:
        document, end = json.JSONDecoder(object_pairs_hook=_json_object).raw_decode(text)
        documents.append(document)
        text = text[end:].lstrip()
    return documents


def _objects(document: Any) -> Iterator[Json]:
    if document is None:
        return
    if not isinstance(document, dict):
        raise UnreadableError(f"a document holds {json.dumps(document)[:60]}, not a Kubernetes object")
    if str(document.get("kind")).endswith("List") and isinstance(document.get("items"), list):
        for item in document["items"]:
            yield from _objects(item)
    else:
        yield document


def _key_as_sent(key: object) -> str:
    return json.dumps(key) if isinstance(key, bool) else str(key)


def _as_sent(value: Any) -> Any:
    """What the API server would see: keys are text, `8.0` is 8, and a null field is no field."""
    if isinstance(value, dict):
        return {_key_as_sent(key): _as_sent(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_as_sent(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
