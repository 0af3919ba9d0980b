"""Finds what an input sets beside a model's `autoscaling`, to no effect."""

from collections.abc import Iterator, Sequence

from enginefleet.api.model import ModelSpec
from enginefleet.api.schema import Json


def autoscaling_notes(document: Json, spec: ModelSpec, documents: Sequence[Json]) -> Iterator[str]:
    """Yields the notes for a valid manifest. `documents` are all the objects of the input, of any kind."""
    if not spec.autoscaling:
        return
    if spec.replicas > 1:
        yield f"spec.replicas: {spec.replicas} has no effect beside autoscaling. Use autoscaling.minReplicas"
    own = document["metadata"]
    for other in documents:
        metadata, target = _child(other, "metadata"), _child(_child(other, "spec"), "scaleTargetRef")
        # An object that names no namespace may be applied to the other's.
        is_elsewhere = (
            all(each.get("namespace") for each in (own, metadata)) and own["namespace"] != metadata["namespace"]
        )
        if (target.get("kind"), target.get("name", "")) == ("InferenceModel", own.get("name")) and not is_elsewhere:
            yield (
                f"{other.get('kind')} {metadata.get('name')} targets this model, and conflicts with its autoscaling. "
                "Remove one of the two"
            )


def _child(parent: Json, key: str) -> Json:
    return child if isinstance(child := parent.get(key), dict) else {}
