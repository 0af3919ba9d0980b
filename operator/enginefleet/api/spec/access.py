"""Who may call a model. Peers have a NetworkPolicy's form, and are checked as the API server checks them there."""

import re
from ipaddress import IPv4Network, IPv6Network, ip_network
from typing import Annotated, Literal

from pydantic import Field

from enginefleet.api.schema import Schema, ValidationRule
from enginefleet.api.spec.label_rules import LabelKey, LabelValue, ObjectName, key_rule, map_keys_rule

NAMESPACE_NAME_LABEL = "kubernetes.io/metadata.name"  # the API server sets it, so no tenant can forge it
_Cidr = Annotated[str, Field(max_length=43)]


class LabelRequirement(Schema):
    key: LabelKey
    """The label's key."""
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist"]
    """How the label's value is compared with `values`."""
    values: list[LabelValue] | None = Field(None, max_length=256)
    """The values to compare with. `In` and `NotIn` need at least one, and the other operators take none."""

    rules = (
        key_rule("key"),
        ValidationRule(
            "In and NotIn need one or more values, and Exists and DoesNotExist take none",
            "(self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) > 0)",
            lambda requirement: (requirement.operator in ("In", "NotIn")) == bool(requirement.values),
            "values",
        ),
    )


class LabelSelector(Schema):
    match_labels: dict[str, LabelValue] | None = Field(None, max_length=16)
    """Labels that must all be present, with these values."""
    match_expressions: list[LabelRequirement] | None = Field(None, max_length=8)
    """Requirements that must all hold."""

    rules = (map_keys_rule("match_labels"),)


def _parse_cidr(text: str) -> IPv4Network | IPv6Network | None:
    try:
        found = ip_network(text) if re.fullmatch("[0-9a-fA-F.:]+/(0|[1-9][0-9]*)", text) else None
    except ValueError:
        return None
    return None if isinstance(found, IPv6Network) and found.network_address.ipv4_mapped else found


def _is_cidr_in_cel(text: str) -> str:
    return f"isCIDR({text}) && cidr({text}) == cidr({text}).masked()"


def _has_valid_exceptions(block: "IpBlock") -> bool:
    whole, parts = _parse_cidr(block.cidr), map(_parse_cidr, block.except_ or [])
    return not whole or all(
        part and part.network_address in whole and part.prefixlen > whole.prefixlen for part in parts
    )


class IpBlock(Schema):
    cidr: _Cidr
    """A range of addresses, such as `10.0.0.0/16` or `2001:db8::/64`."""
    except_: list[_Cidr] | None = Field(None, alias="except", max_length=16)
    """Smaller ranges inside `cidr` that are left out."""

    rules = (
        ValidationRule(
            "must be a range's first address and prefix length, such as 10.0.0.0/16, or 10.0.0.7/32 for one address",
            _is_cidr_in_cel("self.cidr"),
            lambda block: _parse_cidr(block.cidr) is not None,
            "cidr",
        ),
        ValidationRule(
            "each must be a smaller range inside cidr, such as 10.0.1.0/24 in 10.0.0.0/16",
            f"!has(self.except) || !isCIDR(self.cidr) || self.except.all(part, {_is_cidr_in_cel('part')} && "
            "cidr(self.cidr).containsCIDR(cidr(part)) && cidr(part).prefixLength() > cidr(self.cidr).prefixLength())",
            _has_valid_exceptions,
            "except",
        ),
    )


class Peer(Schema):
    namespace_selector: LabelSelector | None = None
    """Selects the pods of the namespaces with these labels. `kubernetes.io/metadata.name` holds a namespace's name, and
    `{}` selects every namespace."""
    pod_selector: LabelSelector | None = None
    """Selects the pods with these labels. Without `namespaceSelector`, it selects in the model's own namespace."""
    ip_block: IpBlock | None = None
    """Selects addresses outside the pod network."""

    rules = (
        ValidationRule(
            "a peer needs either namespaceSelector and podSelector, or one of them, or else ipBlock alone",
            "has(self.ipBlock) != (has(self.namespaceSelector) || has(self.podSelector))",
            lambda peer: bool(peer.ip_block) != bool(peer.namespace_selector or peer.pod_selector),
        ),
    )


def in_namespaces(*names: str) -> Peer:
    requirement = LabelRequirement(key=NAMESPACE_NAME_LABEL, operator="In", values=list(names))
    return Peer(namespace_selector=LabelSelector(match_expressions=[requirement]))


class Access(Schema):
    from_: list[Peer] | None = Field(None, alias="from", max_length=32)
    """NetworkPolicy peers that may call the model, in addition to the pods of its own namespace and the chart's
    `access.from`. Unlike in a NetworkPolicy, an empty list admits nobody else."""
    token_secret_name: ObjectName | None = None
    """The name of a Secret in the model's namespace with one bearer token for each caller, under the caller's name. A
    request without one of them gets 401 or `UNAUTHENTICATED`. It needs the router."""
    tls_secret_name: ObjectName | None = None
    """The name of a `kubernetes.io/tls` Secret in the model's namespace. The HTTP and gRPC ports then speak only TLS,
    and follow the certificate's renewal. It needs the router."""

    @property
    def is_guarded(self) -> bool:
        """Whether tokens or TLS are asked for, so that every request must pass a router."""
        return bool(self.token_secret_name or self.tls_secret_name)


class AccessStatus(Schema):
    open: bool = False
    """Whether anyone who can reach the model may call it, with no token."""
    callers: list[str] = []
    """Who may call the model, in words. This is true only where the cluster's network plugin enforces
    NetworkPolicies."""
    tokens: bool = False
    """Whether every request needs a token. It turns true once the last router without the check has gone. Only a
    NetworkPolicy keeps callers from the Triton pods' own addresses, where nothing checks tokens."""
    tls: bool = False
    """Whether callers must use TLS, on the same terms."""
