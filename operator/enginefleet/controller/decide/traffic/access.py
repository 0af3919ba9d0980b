"""Decides whether a model has a NetworkPolicy and when that may be deleted, and reports who may call the model."""

from collections.abc import Iterator, Mapping

from enginefleet.api.model import InferenceModel
from enginefleet.api.names import MODEL_LABEL, PROTOCOL_LABEL
from enginefleet.api.protocols import PORTS, protocol_named
from enginefleet.api.schema import Json
from enginefleet.api.spec.access import NAMESPACE_NAME_LABEL, AccessStatus
from enginefleet.controller.manifests.common import Desired
from enginefleet.controller.manifests.network_policy import CLOSED_ROLES, network_policy, policy_name
from enginefleet.controller.snapshot import LiveObjects, ModelSnapshot, ObjectKey
from enginefleet.controller.views import OwnedObject, Pod, Role
from enginefleet.kube.kinds import DEPLOYMENT, NETWORK_POLICY

_MAX_DESCRIPTION_LENGTH = 300
_OPERATORS = {"In": "in", "NotIn": "notin"}


def wanted_policy(snapshot: ModelSnapshot, labels: Mapping[str, str]) -> Desired | None:
    if not snapshot.settings.access.network_policies:
        return None
    # During a rollout, the pods may speak another protocol than the spec.
    names = [pod.metadata.labels.get(PROTOCOL_LABEL) for pod in snapshot.pods(Role.SERVER)]
    protocols = {protocol_named(name) for name in (snapshot.model.spec.protocol, *names)}
    return network_policy(snapshot.model, labels, snapshot.settings, protocols)


def is_models_policy(key: ObjectKey, found: OwnedObject | Pod) -> bool:
    """Whether this is the operator's NetworkPolicy. A user's copy of it has its labels too, but not its name."""
    return key[0] == NETWORK_POLICY and key[2] == policy_name(found.metadata.labels.get(MODEL_LABEL, ""))


def has_pods_to_protect(live: LiveObjects) -> bool:
    """Whether any pod may still answer. A deleted model's pods drain, and its Deployments may still create more."""
    return any(
        found.role in CLOSED_ROLES and (not found.has_ended if isinstance(found, Pod) else key[0] == DEPLOYMENT)
        for key, found in live.items()
    )


def access_status(snapshot: ModelSnapshot, policy: Desired | None) -> AccessStatus:
    """Reports who may call the model. While the API server refuses a write, the stored policy is what counts."""
    if not policy:
        return _open("the chart's access.networkPolicies is false")
    spec = policy.body["spec"]
    if snapshot.refusals:
        if not isinstance(live := snapshot.objects.get(policy.key), OwnedObject):
            return _open("its NetworkPolicy was refused") if has_pods_to_protect(snapshot.objects) else AccessStatus()
        spec = live.spec
    rules = [
        rule for rule in spec.get("ingress", []) if PORTS["grpc"] in (p.get("port") for p in rule.get("ports", []))
    ]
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
