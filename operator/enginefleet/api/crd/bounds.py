"""The default bounds, for every integer and length of a spec that has no bound of its own.

They are in the CRD and not in the types, which must still read whatever an earlier CRD let in. The API server likewise
lets a stored value stay for as long as it is not changed.
"""

import re
from collections.abc import Iterator

from enginefleet.api.schema import Json

# Floating-point numbers get none: the API server would compare a whole one with the bound as 64-bit integers.
_BY_TYPE: dict[str, Json] = {
    "integer": {"minimum": -(2**31), "maximum": 2**31 - 1},
    "string": {"maxLength": 4096},
    "array": {"maxItems": 5000},
    "map": {"maxProperties": 1000},
}
_FREE_TEXT, _MAX_FREE_TEXT = ("value", "podAnnotations"), 256 << 10
_QUANTITY = r"^[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,2})?$"


def describe_default_bounds() -> str:
    return (
        f"32-bit integers,\nstrings of {_BY_TYPE['string']['maxLength']} characters ({_MAX_FREE_TEXT >> 10} KiB for the"
        f" value of a variable, a toleration or a pod annotation),\nlists of {_BY_TYPE['array']['maxItems']} items and"
        f" maps of {_BY_TYPE['map']['maxProperties']} entries"
    )


def bounded(node: Json, name: str = "") -> Json:
    """Returns the schema with the default bounds added. `name` is that of the field which it describes."""
    if node.get("x-kubernetes-int-or-string"):
        return node | {"maxLength": 64, "pattern": _QUANTITY}
    kind = "map" if "additionalProperties" in node else "" if "enum" in node else node["type"]
    bounds = {"maxLength": _MAX_FREE_TEXT} if kind == "string" and name in _FREE_TEXT else _BY_TYPE.get(kind, {})
    node = node | {key: bound for key, bound in bounds.items() if key not in node}
    if "properties" in node:
        node["properties"] = {field: bounded(child, field) for field, child in node["properties"].items()}
    return node | {key: bounded(node[key], name) for key in ("items", "additionalProperties") if key in node}


def out_of_bounds(value: object, node: Json, path: str) -> Iterator[tuple[str, str]]:
    """Yields each field that the API server would refuse for a bound, and why. `value` must have the right types."""
    if isinstance(value, int | float) and not node.get("minimum", value) <= value <= node.get("maximum", value):
        yield path, f"must be from {node['minimum']} to {node['maximum']}"
    elif isinstance(value, str) and node.get("pattern") == _QUANTITY and not re.fullmatch(_QUANTITY, value):
        yield path, f"must be an amount such as 500m, 3G or 3Gi, not {value[:64]!r}"
    elif isinstance(value, str | list | dict):
        most = node.get("maxLength") or node.get("maxItems") or node.get("maxProperties")
        if most and len(value) > most:
            yield path, f"must have at most {most} {'characters' if isinstance(value, str) else 'entries'}"
        elif isinstance(value, list):
            for index, item in enumerate(value):
                yield from out_of_bounds(item, node.get("items", {}), f"{path}[{index}]")
        elif isinstance(value, dict):
            for key, item in value.items():
                child = node.get("properties", {}).get(key) or node.get("additionalProperties", {})
                yield from out_of_bounds(item, child, f"{path}.{key}")
