"""Decides which NetworkPolicies a model has and when they may be deleted, and reports who may call the model."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from enginefleet.api.model import InferenceModel
from enginefleet.api.names import MODEL_LABEL, PROTOCOL_LABEL, ROLE_LABEL
from enginefleet.api.protocols import PORTS, protocol_named
from enginefleet.api.schema import Json
from enginefleet.api.spec.access import NAMESPACE_NAME_LABEL, AccessStatus
from enginefleet.controller.decide.common.workload import Workload
from enginefleet.controller.decide.traffic.front_door import FrontDoor
from enginefleet.controller.lookups import PoliciesOf
from enginefleet.controller.manifests.common import TLS_LABEL, TOKENS_LABEL, Desired, OnDrift
from enginefleet.controller.manifests.network_policy import (
    CLOSED_ROLES,
    network_policy,
    policy_name,
    router_policy,
    router_policy_name,
)
from enginefleet.controller.snapshot import LiveObjects, ModelSnapshot, ObjectKey
from enginefleet.controller.views import OwnedObject, Pod, Role
from enginefleet.kube.kinds import DEPLOYMENT, NETWORK_POLICY, SERVICE
from enginefleet.kube.selectors import selects

_MAX_DESCRIPTION_LENGTH = 300
_CLIENT_PORTS = ("http", "grpc")
_OPERATORS = {"In": "in", "NotIn": "notin"}


def wanted_policies(snapshot: ModelSnapshot, door: FrontDoor, labels: Mapping[str, str]) -> list[Desired]:
    """Returns the model's policy, and after it the routers' if there is one.

    Tokens would be worthless if callers could reach the Triton pods, so those get a policy whatever the chart says.
    """
    model, settings = snapshot.model, snapshot.settings
    is_closed = bool(door.checks) and (_keeps_callers_from_triton(snapshot) or not door.keeps_policies)
    if not (settings.access.network_policies or is_closed):
        return []
    # During a rollout, the pods may speak another protocol than the spec.
    names = [pod.metadata.labels.get(PROTOCOL_LABEL) for pod in snapshot.pods(Role.SERVER)]
    protocols = {protocol_named(name) for name in (model.spec.protocol, *names)}
    policies = [network_policy(model, labels, settings, protocols, admits_callers=not is_closed)]
    # The routers' policy comes before the model's stops admitting callers, and goes after it admits them again.
    if settings.access.network_policies and (model.spec.access.is_guarded or _keeps_callers_from_triton(snapshot)):
        policies.append(router_policy(model, labels, settings))
    return [replace(policy, on_drift=OnDrift.LEAVE) for policy in policies] if door.keeps_policies else policies


def is_models_policy(key: ObjectKey, found: OwnedObject | Pod) -> bool:
    """Whether this is a NetworkPolicy of the operator's. A user's copy of one has its labels too, but not its name."""
    model = found.metadata.labels.get(MODEL_LABEL, "")
    return key[0] == NETWORK_POLICY and key[2] in (policy_name(model), router_policy_name(model))


def has_pods_to_protect(live: LiveObjects) -> bool:
    """Whether any pod may still answer. A deleted model's pods drain, and its Deployments may still create more."""
    return any(
        found.role in CLOSED_ROLES and (not found.has_ended if isinstance(found, Pod) else key[0] == DEPLOYMENT)
        for key, found in live.items()
    )


def access_status(snapshot: ModelSnapshot, door: FrontDoor, policies: Sequence[Desired]) -> AccessStatus:
    """Reports who may call the model. A check counts only once the cluster's own objects leave no way round it."""
    status = _callers(snapshot, policies)
    if not (door.checks and _keeps_callers_from_triton(snapshot)):
        return status
    service = snapshot.owned(SERVICE).get(snapshot.model.short_name)
    everywhere = [service.spec.get("selector", {}) if service else {}, *(pod.metadata.labels for pod in door.unchecked)]
    tokens, tls = (all(label in each for each in (door.checks, *everywhere)) for label in (TOKENS_LABEL, TLS_LABEL))
    return status.replace(open=status.open and not tokens, tokens=tokens, tls=tls)


def way_round_routers(workload: Workload) -> str | None:
    """Warns of a user's policy that admits callers to the Triton pods. Policies add up, so ours cannot overrule it."""
    model = workload.model
    if not model.spec.access.is_guarded:
        return None
    names = [
        policy.metadata.name
        for policy in workload.context.look_up(PoliciesOf(model.namespace)) or []
        if policy.metadata.name != policy_name(model.short_name)
        and "Ingress" in policy.spec.get("policyTypes", [])
        and any(selects(policy.spec.get("podSelector", {}), pod.metadata.labels) for pod in workload.live)
        and any(map(_admits_callers, policy.spec.get("ingress", [])))
    ]
    if not names:
        return None
    return (
        f"the NetworkPolicy {min(names)} admits callers to the Triton pods, which check no token and speak no TLS. "
        f"Leave pods with the label {ROLE_LABEL}={Role.SERVER} out of its podSelector"
    )


def _admits_callers(rule: Json) -> bool:
    """Whether an ingress rule opens a client port to anything but routers."""

    def is_client_port(entry: Json) -> bool:
        first = entry.get("port")
        if isinstance(first, int):
            return any(first <= PORTS[name] <= entry.get("endPort", first) for name in _CLIENT_PORTS)
        return first is None or first in _CLIENT_PORTS

    roles = [peer.get("podSelector", {}).get("matchLabels", {}).get(ROLE_LABEL) for peer in rule.get("from") or [{}]]
    ports = (entry for entry in rule.get("ports") or [{}] if entry.get("protocol", "TCP") == "TCP")
    return any(role != Role.ROUTER for role in roles) and any(map(is_client_port, ports))


def _keeps_callers_from_triton(snapshot: ModelSnapshot) -> bool:
    policy = snapshot.owned(NETWORK_POLICY).get(policy_name(snapshot.model.short_name))
    return policy is not None and not _rules_for_callers(policy.spec)


def _rules_for_callers(spec: Json) -> list[Json]:
    return [rule for rule in spec.get("ingress", []) if PORTS["grpc"] in (p.get("port") for p in rule.get("ports", []))]


def _callers(snapshot: ModelSnapshot, policies: Sequence[Desired]) -> AccessStatus:
    """Reports whom the policies admit. While they are refused or left as they are, the stored ones count."""
    if not snapshot.settings.access.network_policies:
        return _open("the chart's access.networkPolicies is false")
    specs = [policy.body["spec"] for policy in policies]
    if snapshot.refusals or policies[0].on_drift is OnDrift.LEAVE:
        stored = [snapshot.objects.get(policy.key) for policy in policies]
        if not stored[0]:
            return _open("its NetworkPolicy was refused") if has_pods_to_protect(snapshot.objects) else AccessStatus()
        specs = [policy.spec for policy in stored if isinstance(policy, OwnedObject)]
    rules = [rule for spec in specs for rule in _rules_for_callers(spec)]
    if not all(rule.get("from") for rule in rules):
        kind = snapshot.model.spec.service.type
        return _open(f"its Service is a {kind}" if kind != "ClusterIP" else "its NetworkPolicy could not be changed")
    peers = [peer for rule in rules for peer in rule["from"]]
    callers = dict.fromkeys(_described(peer, snapshot.model)[:_MAX_DESCRIPTION_LENGTH] for peer in peers)
    return AccessStatus(open={"namespaceSelector": {}} in peers, callers=list(callers))


def _open(why: str) -> AccessStatus:
    return AccessStatus(open=True, callers=[f"anyone, since {why}"])


def _described(peer: Json, model: InferenceModel) -> str:
    if block := peer.get("ipBlock"):
        return f"addresses {block['cidr']}" + (f" except {', '.join(block['except'])}" if block.get("except") else "")
    namespaces = peer.get("namespaceSelector", {"matchLabels": {NAMESPACE_NAME_LABEL: model.namespace}})
    labels, terms = namespaces.get("matchLabels", {}), list(_terms(namespaces))
    if len(terms) == 1 and NAMESPACE_NAME_LABEL in labels:
        where = f"namespace {labels[NAMESPACE_NAME_LABEL]}"
    else:
        where = f"namespaces with {','.join(terms)}" if terms else "every namespace"
    pods = ",".join(_terms(peer.get("podSelector", {})))
    return f"pods with {pods} in {where}" if pods else where


def _terms(selector: Json) -> Iterator[str]:
    """Yields the selector's terms, as `kubectl --selector` takes them."""
    yield from (f"{key}={value}" for key, value in sorted(selector.get("matchLabels", {}).items()))
    for requirement in selector.get("matchExpressions", []):
        key, operator = requirement["key"], requirement["operator"]
        if operator in _OPERATORS:
            yield f"{key} {_OPERATORS[operator]} ({','.join(requirement['values'])})"
        else:
            yield key if operator == "Exists" else f"!{key}"
