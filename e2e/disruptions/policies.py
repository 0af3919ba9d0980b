"""What the administrators and the other teams of a shared cluster put in a model's way. Each lasts for a `with`."""

import base64
import json
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from e2e.cluster.shell import CommandError, wait_until
from e2e.harness.fleet import Fleet, Json
from tests.servers.authority import PrivateAuthority
from tests.servers.base import Reply, Request, Server

_ADMISSION = "admissionregistration.k8s.io/v1"
_WORKLOADS = {
    "apiGroups": ["", "apps", "policy", "networking.k8s.io"],
    "apiVersions": ["v1"],
    "operations": ["CREATE", "UPDATE"],
    "resources": [
        *("pods", "services", "persistentvolumeclaims"),
        *("deployments", "poddisruptionbudgets", "networkpolicies"),
    ],
}


@contextmanager
def applied(fleet: Fleet, *objects: Json) -> Iterator[None]:
    text = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
    fleet.cluster.kubectl("apply", "-f=-", input=text)
    try:
        yield
    finally:
        fleet.cluster.kubectl("delete", "-f=-", "--ignore-not-found", input=text)


@contextmanager
def quota(fleet: Fleet, hard: dict[str, str]) -> Iterator[None]:
    with applied(fleet, _object("v1", "ResourceQuota", "quota", fleet.namespace, spec={"hard": hard})):
        wait_until("the quota to count", lambda: fleet.kubectl("get", "quota/quota", "-o=jsonpath={.status.used}"))
        yield


def limit_range(fleet: Fleet, *limits: Json) -> AbstractContextManager[None]:
    return applied(fleet, _object("v1", "LimitRange", "limits", fleet.namespace, spec={"limits": limits}))


@contextmanager
def required_label(fleet: Fleet, key: str) -> Iterator[None]:
    name, message = fleet.namespace, f"the label {key} is required"
    rule = {"expression": f"has(object.metadata.labels) && '{key}' in object.metadata.labels", "message": message}
    policy = {"matchConstraints": {"resourceRules": [_WORKLOADS]}, "validations": [rule]}
    binding = {"policyName": name, "validationActions": ["Deny"], "matchResources": _only_in(fleet.namespace)}
    with applied(
        fleet,
        _object(_ADMISSION, "ValidatingAdmissionPolicy", name, spec=policy),
        _object(_ADMISSION, "ValidatingAdmissionPolicyBinding", name, spec=binding),
    ):
        wait_until("the policy to apply", lambda: message in _refusal(fleet))
        yield


class Webhook(Server):
    """Admits everything, but while `is_open` is clear it keeps its callers waiting."""

    def __init__(self, host: str) -> None:
        self.authority, self.is_open = PrivateAuthority(), threading.Event()
        self.waiting: list[str] = []
        """The names of the objects that it was asked about while shut."""
        super().__init__(host, tls=self.authority)
        self.is_open.set()

    def answer(self, request: Request) -> Reply:
        review = json.loads(request.body)
        asked = review.pop("request")
        if not self.is_open.is_set():
            self.waiting.append(asked["name"])
            self.is_open.wait()
        review["response"] = {"uid": asked["uid"], "allowed": True}
        return Reply(200, json.dumps(review).encode(), {"Content-Type": "application/json"})


@contextmanager
def slow_webhook(fleet: Fleet) -> Iterator[Webhook]:
    """It answers nobody until the end. The API server gives it the longest time that it can, 30 s."""
    with Webhook(fleet.cluster.host_address) as webhook, _registered(fleet, webhook):
        wait_until("the webhook to be called", lambda: not _refusal(fleet) and webhook.requests)
        webhook.is_open.clear()
        try:
            yield webhook
        finally:
            webhook.is_open.set()


@contextmanager
def dead_webhook(fleet: Fleet) -> Iterator[None]:
    with Webhook(fleet.cluster.host_address) as stopped:
        pass
    with _registered(fleet, stopped):
        wait_until("the webhook to be missed", lambda: "failed calling webhook" in _refusal(fleet))
        yield


def competing_pod(fleet: Fleet, name: str, priority: int = 0) -> AbstractContextManager[None]:
    """Another team's pod, in `default`, that takes a GPU when one is free. It preempts nobody."""
    rank = _object("scheduling.k8s.io/v1", "PriorityClass", name, value=priority, preemptionPolicy="Never")
    container = {
        "name": "job",
        "image": fleet.images.operator,
        "command": ["sleep", "infinity"],
        "resources": {"limits": {"nvidia.com/gpu": "1"}},
    }
    spec = {"containers": [container], "priorityClassName": name, "terminationGracePeriodSeconds": 0}
    return applied(fleet, rank, _object("v1", "Pod", name, "default", spec=spec))


def _registered(fleet: Fleet, webhook: Webhook) -> AbstractContextManager[None]:
    hook = {
        "name": "guard.e2e.test",
        "clientConfig": {"url": webhook.url, "caBundle": base64.b64encode(webhook.authority.pem.encode()).decode()},
        "rules": [_WORKLOADS],
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "timeoutSeconds": 30,
        **_only_in(fleet.namespace),
    }
    return applied(fleet, _object(_ADMISSION, "ValidatingWebhookConfiguration", fleet.namespace, webhooks=[hook]))


def _refusal(fleet: Fleet) -> str:
    """What admission says to a plain Service. The API server takes a moment to learn of a new rule."""
    try:
        fleet.kubectl("create", "service", "clusterip", "probe", "--tcp=80", "--dry-run=server")
    except CommandError as error:
        return error.stderr
    return ""


def _only_in(namespace: str) -> Json:
    return {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}}}


def _object(api_version: str, kind: str, name: str, namespace: str | None = None, **body: object) -> Json:
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": name, "namespace": namespace}, **body}
