"""Evaluates Kubernetes label selectors."""

from collections.abc import Mapping

from enginefleet.api.schema import Json


def selects(selector: Json, labels: Mapping[str, str]) -> bool:
    def holds(term: Json) -> bool:
        is_listed = labels.get(term["key"]) in term.get("values", [])
        exists = term["key"] in labels
        return {"In": is_listed, "NotIn": not is_listed, "Exists": exists, "DoesNotExist": not exists}.get(
            term["operator"], False
        )

    return selector.get("matchLabels", {}).items() <= labels.items() and all(
        map(holds, selector.get("matchExpressions", []))
    )
