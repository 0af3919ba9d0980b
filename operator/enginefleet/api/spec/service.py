"""The settings of the Service in front of a model."""

from typing import Annotated, Literal

from pydantic import Field

from enginefleet.api.names import GROUP
from enginefleet.api.schema import Schema, ValidationRule
from enginefleet.api.spec.label_rules import LabelValue, map_keys_rule

_MAX_ENTRIES = 32
_MAX_ANNOTATION_LENGTH = 4096  # all of them then fit in the 256 KiB that an object's annotations may take


def _key_rules(field: str) -> tuple[ValidationRule, ...]:
    return (
        map_keys_rule(field),
        ValidationRule(
            f"names that start with {GROUP}/ are the operator's own",
            f"!has(self.{field}) || self.{field}.all(key, !key.startsWith('{GROUP}/'))",
            lambda service: not any(key.startswith(f"{GROUP}/") for key in getattr(service, field) or {}),
            field,
        ),
    )


class ServiceSettings(Schema):
    type: Literal["ClusterIP", "NodePort", "LoadBalancer"] = "ClusterIP"
    """The Service's type. `NodePort` and `LoadBalancer` open the model and its metrics to everyone, inside the cluster
    too, whatever `access.from` says. With `access.tokenSecretName`, callers need a token, and get no metrics."""
    annotations: dict[str, Annotated[str, Field(max_length=_MAX_ANNOTATION_LENGTH)]] | None = Field(
        None, max_length=_MAX_ENTRIES
    )
    """The Service's annotations, such as those that make a cloud's load balancer internal."""
    labels: dict[str, LabelValue] | None = Field(None, max_length=_MAX_ENTRIES)
    """The Service's labels, in addition to `podLabels`."""

    rules = (*_key_rules("annotations"), *_key_rules("labels"))
