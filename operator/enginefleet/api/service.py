"""The settings of the Service in front of a model."""

import re
from typing import Annotated, Literal

from pydantic import Field

from enginefleet.api.names import GROUP
from enginefleet.api.schema import Rule, Schema

_DNS_LABEL = "[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_WORD = "[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
_KEY = f"({_DNS_LABEL}([.]{_DNS_LABEL})*/)?{_WORD}"
_LONG_PREFIX = "[^/]{254}"
_MOST_ENTRIES = 32
_LONGEST_ANNOTATION = 4096  # all of them then fit in the 256 KiB that an object's annotations may take


def _key_rules(field: str) -> tuple[Rule, ...]:
    def for_each_key(message: str, cel: str, pattern: str) -> Rule:
        return Rule(
            message,
            f"!has(self.{field}) || self.{field}.all(key, {cel})",
            lambda service: all(re.fullmatch(pattern, key) for key in getattr(service, field) or {}),
            field=field,
        )

    return (
        for_each_key(
            "each name, after any DOMAIN/, must be up to 63 letters, digits, '-', '_' and '.', "
            "with a letter or digit at each end",
            f"key.matches('^{_KEY}$') && !key.matches('^{_LONG_PREFIX}')",
            f"(?!{_LONG_PREFIX}){_KEY}",
        ),
        for_each_key(
            f"names that start with {GROUP}/ are the operator's own",
            f"!key.startsWith('{GROUP}/')",
            f"(?s)(?!{re.escape(GROUP)}/).*",
        ),
    )


class ServiceSettings(Schema):
    type: Literal["ClusterIP", "NodePort", "LoadBalancer"] = "ClusterIP"
    """As in a Service. Triton asks for no credentials, so whoever reaches a node port or a load balancer can use the
    model and read its metrics."""
    annotations: dict[str, Annotated[str, Field(max_length=_LONGEST_ANNOTATION)]] | None = Field(
        None, max_length=_MOST_ENTRIES
    )
    """Annotations of the Service, such as those that make a cloud's load balancer internal."""
    labels: dict[str, Annotated[str, Field(max_length=63, pattern=f"^({_WORD})?$")]] | None = Field(
        None, max_length=_MOST_ENTRIES
    )
    """Labels of the Service, beside `podLabels`."""

    rules = (*_key_rules("annotations"), *_key_rules("labels"))
