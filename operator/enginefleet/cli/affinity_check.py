"""The API server's checks of a pod's affinity."""

from collections.abc import Sequence

from enginefleet.api.schema import Json
from enginefleet.api.spec.pod import Affinity, NodeSelectorTerm
from enginefleet.cli.shape_check import Shape, shape_faults
from enginefleet.cli.validation.metadata import (
    Faults,
    key_faults,
    label_faults,
    name_faults,
    namespace_faults,
    value_faults,
)

_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
_SET_OPERATORS = ("In", "NotIn", "Exists", "DoesNotExist")
_SELECTOR: Shape = {"matchLabels": dict, "matchExpressions": [{"key": str, "operator": str, "values": [str]}]}
_POD_TERM: Shape = {
    "topologyKey": str,
    "labelSelector": _SELECTOR,
    "namespaceSelector": _SELECTOR,
    "namespaces": [str],
    "matchLabelKeys": [str],
    "mismatchLabelKeys": [str],
}
_POD_AFFINITY: Shape = {_REQUIRED: [_POD_TERM], _PREFERRED: [{"weight": int, "podAffinityTerm": _POD_TERM}]}


def affinity_faults(field: str, affinity: Affinity) -> Faults:
    if nodes := affinity.node_affinity:
        for index, term in enumerate(nodes.required.node_selector_terms if nodes.required else []):
            yield from _node_term_faults(f"{field}.nodeAffinity.{_REQUIRED}.nodeSelectorTerms[{index}]", term, True)
        for index, wish in enumerate(nodes.preferred or []):
            yield from _node_term_faults(
                f"{field}.nodeAffinity.{_PREFERRED}[{index}].preference", wish.preference, False
            )
    for name, pods in (("podAffinity", affinity.pod_affinity), ("podAntiAffinity", affinity.pod_anti_affinity)):
        if pods:
            where = f"{field}.{name}"
            yield from list(shape_faults(where, pods, _POD_AFFINITY)) or _pod_affinity_faults(where, pods)


def _node_term_faults(field: str, term: NodeSelectorTerm, is_required: bool) -> Faults:
    for index, rule in enumerate(term.match_expressions or []):
        where = f"{field}.matchExpressions[{index}]"
        yield from _requirement_faults(where, rule.key, rule.operator, rule.values or [], are_labels=is_required)
    for index, rule in enumerate(term.match_fields or []):
        where = f"{field}.matchFields[{index}]"
        if rule.key != "metadata.name":
            yield f"{where}.key", "must be metadata.name; a label goes in matchExpressions"
        elif rule.operator not in ("In", "NotIn"):
            yield f"{where}.operator", "must be In or NotIn"
        elif rule.values and len(rule.values) == 1:
            yield from name_faults(f"{where}.values[0]", rule.values[0])
        else:
            yield f"{where}.values", "must name exactly one node"


def _requirement_faults(field: str, key: str, operator: str, values: Sequence[str], *, are_labels: bool) -> Faults:
    yield from key_faults(f"{field}.key", key)
    if operator in ("In", "NotIn") and not values:
        yield f"{field}.values", f"is required with the operator {operator}"
    elif operator in ("Exists", "DoesNotExist") and values:
        yield f"{field}.values", f"must be left out with the operator {operator}"
    elif operator in ("Gt", "Lt") and len(values) != 1:
        yield f"{field}.values", f"must have exactly one entry with the operator {operator}"
    for index, value in enumerate(values if are_labels else []):
        yield from value_faults(f"{field}.values[{index}]", value)


def _pod_affinity_faults(field: str, affinity: Json) -> Faults:
    for index, term in enumerate(affinity.get(_REQUIRED, [])):
        yield from _pod_term_faults(f"{field}.{_REQUIRED}[{index}]", term)
    for index, wish in enumerate(affinity.get(_PREFERRED, [])):
        where = f"{field}.{_PREFERRED}[{index}]"
        if not 1 <= wish.get("weight", 0) <= 100:
            yield f"{where}.weight", "must be from 1 to 100"
        yield from _pod_term_faults(f"{where}.podAffinityTerm", wish.get("podAffinityTerm", {}))


def _pod_term_faults(field: str, term: Json) -> Faults:
    if topology := term.get("topologyKey"):
        yield from key_faults(f"{field}.topologyKey", topology)
    else:
        yield f"{field}.topologyKey", "is required: a label of the nodes, such as kubernetes.io/hostname"
    for name in ("labelSelector", "namespaceSelector"):
        yield from _selector_faults(f"{field}.{name}", term.get(name, {}))
    for index, namespace in enumerate(term.get("namespaces", [])):
        yield from namespace_faults(f"{field}.namespaces[{index}]", namespace)
    for name in ("matchLabelKeys", "mismatchLabelKeys"):
        if term.get(name) and "labelSelector" not in term:
            yield f"{field}.{name}", "needs a labelSelector beside it"
        for index, key in enumerate(term.get(name, [])):
            yield from key_faults(f"{field}.{name}[{index}]", key)
    selector = term.get("labelSelector", {})
    selected = [*selector.get("matchLabels", {}), *(rule.get("key") for rule in selector.get("matchExpressions", []))]
    for index, key in enumerate(term.get("matchLabelKeys", [])):
        if key in selected or key in term.get("mismatchLabelKeys", []):
            yield f"{field}.matchLabelKeys[{index}]", "must not be in labelSelector or mismatchLabelKeys too"


def _selector_faults(field: str, selector: Json) -> Faults:
    yield from label_faults(f"{field}.matchLabels", selector.get("matchLabels", {}))
    for index, rule in enumerate(selector.get("matchExpressions", [])):
        where, operator = f"{field}.matchExpressions[{index}]", rule.get("operator")
        if operator in _SET_OPERATORS:
            yield from _requirement_faults(
                where, rule.get("key", ""), operator, rule.get("values", []), are_labels=True
            )
        else:
            yield f"{where}.operator", f"must be one of {', '.join(_SET_OPERATORS)}"
