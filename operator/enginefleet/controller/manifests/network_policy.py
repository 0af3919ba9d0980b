"""Builds the NetworkPolicy for a model's routers, Triton pods and source pod, whose ports tell them apart.

Routers and Triton pods have the same client ports. So with tokens or TLS that policy admits no caller, and a second one
admits them to the routers alone. Losing the second locks callers out, and opens nothing.
"""

from collections.abc import Iterable, Mapping, Sequence

from enginefleet.api.model import InferenceModel
from enginefleet.api.names import MODEL_LABEL, ROLE_LABEL
from enginefleet.api.protocols import PORTS, ServingProtocol
from enginefleet.api.schema import Json
from enginefleet.api.spec.access import LabelRequirement, LabelSelector, Peer, in_namespaces
from enginefleet.controller.manifests.common import Desired, OnDrift, check_labels, owned_metadata, selector
from enginefleet.controller.settings import Settings
from enginefleet.controller.views import Role
from enginefleet.controller.views.router import ADMIN_PORT
from enginefleet.kube.kinds import NETWORK_POLICY
from enginefleet.transfer.server import PORT as TRANSFER_PORT

CLOSED_ROLES = (Role.ROUTER, Role.SERVER, Role.SOURCE)
# Between meshed pods, Istio's ambient mode and Linkerd carry a call to any port through one of these.
_MESH_TUNNELS = (15008, 4143)
# Istio's ambient mode gives the kubelet's probes these link-local addresses, which no plugin takes for the node's.
_AMBIENT_PROBES = ("169.254.7.127/32", "fd16:9254:7127:1337:ffff:ffff:ffff:ffff/128")


def policy_name(short_name: str) -> str:
    """Returns a prefixed name, since a user's own policy is likely to have the model's plain name."""
    return f"enginefleet-model-{short_name}"


def router_policy_name(short_name: str) -> str:
    return f"enginefleet-router-{short_name}"


def network_policy(
    model: InferenceModel,
    labels: Mapping[str, str],
    settings: Settings,
    protocols: Iterable[ServingProtocol] = (),
    *,
    admits_callers: bool = True,
) -> Desired:
    """Builds the policy for pods of these protocols. Where the chart turns policies off, it covers only Triton's."""
    own_routers = {"podSelector": {"matchLabels": selector(model, Role.ROUTER)}}
    metrics_ports = [PORTS["metrics"], ADMIN_PORT]
    if admits_callers:
        first = _callers(model, settings, PORTS.values())
        metrics_ports += [each.servers_metrics_port for each in protocols]
    else:  # the metrics need no token, so a NodePort or a LoadBalancer does not open them to everyone
        first = _rule(_peers(model, settings), [PORTS["metrics"]])
    ingress = [
        first,
        _rule(settings.prometheus_peers, dict.fromkeys(metrics_ports)),
        _rule([_ours(settings, "operator")], [ADMIN_PORT, TRANSFER_PORT]),
        _rule([_ours(settings, Role.AGENT.value)], [TRANSFER_PORT]),
        {"from": [own_routers, *({"ipBlock": {"cidr": cidr}} for cidr in _AMBIENT_PROBES)]},
    ]
    roles = CLOSED_ROLES if settings.access.network_policies else [Role.SERVER]
    return _policy(model, policy_name(model.short_name), labels, roles, ingress)


def router_policy(model: InferenceModel, labels: Mapping[str, str], settings: Settings) -> Desired:
    """Builds the policy that admits callers to the routers, as far as those have the spec's checks."""
    ingress = [_callers(model, settings, [PORTS["http"], PORTS["grpc"]])]
    return _policy(model, router_policy_name(model.short_name), labels, [Role.ROUTER], ingress, check_labels(model))


def _policy(
    model: InferenceModel,
    name: str,
    labels: Mapping[str, str],
    roles: Sequence[Role],
    ingress: list[Json],
    narrowing: Mapping[str, str] = {},
) -> Desired:
    """It has no owner, or Kubernetes would delete it while a deleted model's pods still answer."""
    metadata = owned_metadata(model, Role.SERVER, name, labels)
    del metadata["ownerReferences"]
    has_role = LabelRequirement(key=ROLE_LABEL, operator="In", values=[role.value for role in roles])
    pods = LabelSelector(match_labels={MODEL_LABEL: model.short_name, **narrowing}, match_expressions=[has_role])
    spec = {"podSelector": pods.to_json(), "policyTypes": ["Ingress"], "ingress": ingress}
    return Desired(NETWORK_POLICY, NETWORK_POLICY.manifest(metadata, spec=spec), OnDrift.APPLY_EXACTLY)


def _peers(model: InferenceModel, settings: Settings) -> list[Peer]:
    return [Peer(pod_selector=LabelSelector()), *(model.spec.access.from_ or []), *settings.access.from_]


def _callers(model: InferenceModel, settings: Settings, ports: Iterable[int]) -> Json:
    peers, ports = _peers(model, settings), [*ports, *_MESH_TUNNELS]
    # A node port or a load balancer may give a call any source address, and a rule with no peers admits all.
    return _rule(peers, ports) if model.spec.service.type == "ClusterIP" else {"ports": _tcp(ports)}


def _ours(settings: Settings, role: str) -> Peer:
    return in_namespaces(settings.namespace).replace(pod_selector=LabelSelector(match_labels={ROLE_LABEL: role}))


def _rule(peers: Sequence[Peer], ports: Iterable[int]) -> Json:
    assert peers, "a rule with no peers admits everyone"
    return {"from": [_as_stored(peer.to_json()) for peer in peers], "ports": _tcp(ports)}


def _tcp(ports: Iterable[int]) -> list[Json]:
    return [{"protocol": "TCP", "port": port} for port in ports]


def _as_stored(value: object, field: str = "") -> object:
    """Drops empty lists and maps, as the API server does. An empty selector stays, since it selects everything."""
    if isinstance(value, list):
        return [_as_stored(item) for item in value]
    if isinstance(value, dict) and field != "matchLabels":
        return {name: _as_stored(part, name) for name, part in value.items() if part or name.endswith("Selector")}
    return value
