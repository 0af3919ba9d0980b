"""Builds the CustomResourceDefinitions from the pydantic models."""

from typing import Any

from enginefleet.api.crd.bounds import bounded
from enginefleet.api.gpunode import GpuNode
from enginefleet.api.model import InferenceModel
from enginefleet.api.names import GROUP, VERSION
from enginefleet.api.schema import Json, Resource

_READY = '.status.conditions[?(@.type=="Ready")]'


def definitions() -> list[Json]:
    models = _definition(
        InferenceModel,
        scope="Namespaced",
        short_names=["imodel"],
        columns=[
            _column("State", ".status.state"),
            _column("Replicas", ".status.desiredReplicas", "integer"),
            _column("Available", ".status.availableReplicas", "integer"),
            _column("Engines", ".status.engines"),
            _column("Reason", ".status.lastFailureInfo.reason"),
            _column("Age", ".metadata.creationTimestamp", "date"),
            _column("Serving", ".status.servingRelease", wide=True),
            _column("URL", ".status.url", wide=True),
            _column("Message", f"{_READY}.message", wide=True),
        ],
    )
    models["spec"]["versions"][0]["subresources"]["scale"] = {
        "specReplicasPath": ".spec.replicas",
        "statusReplicasPath": ".status.replicas",
        "labelSelectorPath": ".status.selector",
    }
    nodes = _definition(
        GpuNode,
        scope="Cluster",
        short_names=[],
        columns=[
            _column("GPUs", ".status.summary.gpus"),
            _column("SM", ".status.summary.sm"),
            _column("Driver", ".status.summary.driver"),
            _column("Engines", ".status.summary.engines"),
            _column("Shared", ".status.summary.shared"),
            _column("Problem", ".status.summary.problem"),
            _column("Age", ".metadata.creationTimestamp", "date"),
            _column("Classes", ".status.summary.classes", wide=True),
            _column("Models", ".status.summary.models", wide=True),
        ],
    )
    return [models, nodes]


def is_current(installed: Json | None) -> bool:
    """Whether a cluster's CRD has every field that this release writes."""
    ours = next(
        (d for d in definitions() if installed and d["metadata"]["name"] == installed["metadata"]["name"]), None
    )
    return bool(installed and ours) and _fields(ours) <= _fields(installed)


def _fields(node: object, path: str = "") -> set[str]:
    if isinstance(node, list):
        return set[str]().union(*(_fields(item, path) for item in node))
    if not isinstance(node, dict):
        return set()
    own = {f"{path}.{name}" for name in node.get("properties", {})}
    return own.union(*(_fields(child, f"{path}/{name}") for name, child in node.items()))


def openapi_schema(kind: type[Resource], *, with_default_bounds: bool = True) -> Json:
    """Returns the structural schema of a kind. `bounds.py` says what the default bounds are."""
    source = kind.model_json_schema()
    fields = source["properties"]
    # Defaults in the user's spec show in `kubectl explain`. Elsewhere, they would only be stored and compared.
    spec = _structural(fields["spec"], source["$defs"], enforce=kind is InferenceModel)
    properties = {
        "apiVersion": {"type": "string"},
        "kind": {"type": "string"},
        "metadata": {"type": "object"},
        "spec": bounded(spec) if kind is InferenceModel and with_default_bounds else spec,
        "status": _structural(fields["status"], source["$defs"], enforce=False),
    }
    required = {"required": ["spec"]} if "spec" in source["required"] else {}
    return {"type": "object", "description": source["description"], "properties": properties, **required}


def _structural(node: Json, known: Json, *, enforce: bool) -> Json:
    """Converts JSON Schema to the form that the API server takes: no references, nullable unions or constants."""
    node = dict(node)
    if "anyOf" in node:
        (choice,) = (choice for choice in node.pop("anyOf") if choice != {"type": "null"})
        node = choice | node
    if "$ref" in node:
        node = known[node.pop("$ref").rpartition("/")[2]] | node
    if "const" in node:
        node["enum"] = [node.pop("const")]
    if "exclusiveMinimum" in node:
        node["minimum"], node["exclusiveMinimum"] = node["exclusiveMinimum"], True
    if "description" in node:
        node["description"] = " ".join(node["description"].split())
    node.pop("title", None)
    if not (enforce and isinstance(node.get("default"), str | int)):
        node.pop("default", None)
    if not enforce:
        node.pop("x-kubernetes-validations", None)

    if "properties" in node:
        node["properties"] = {
            name: _structural(child, known, enforce=enforce) for name, child in node["properties"].items()
        }
    for key in ("items", "additionalProperties"):
        if key in node:
            node[key] = _structural(node[key], known, enforce=enforce)
    return node


def _column(name: str, path: str, kind: str = "string", *, wide: bool = False) -> dict[str, Any]:
    return {"name": name, "type": kind, "jsonPath": path} | ({"priority": 1} if wide else {})


def _definition(kind: type[Resource], *, scope: str, short_names: list[str], columns: list[Json]) -> Json:
    singular = kind.__name__.lower()
    names: Json = {"kind": kind.__name__, "singular": singular, "plural": f"{singular}s"}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{singular}s.{GROUP}"},
        "spec": {
            "group": GROUP,
            "scope": scope,
            "names": names | ({"shortNames": short_names} if short_names else {}),
            "versions": [
                {
                    "name": VERSION,
                    "served": True,
                    "storage": True,
                    "subresources": {"status": {}},
                    "additionalPrinterColumns": columns,
                    "schema": {"openAPIV3Schema": openapi_schema(kind)},
                }
            ],
        },
    }
