"""Chooses the pod to forward a port to: a router, or a Triton pod of a model that has no routers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import click

from enginefleet.api.model import InferenceModel
from enginefleet.api.names import RELEASE_LABEL, ROLE_LABEL
from enginefleet.api.schema import Json
from enginefleet.cli.output import listed
from enginefleet.controller.manifests.common import TOKENS_LABEL
from enginefleet.controller.views import Pod, Role
from enginefleet.kube.client import Kube
from enginefleet.kube.kinds import POD, SERVICE

_PORT_NAME = "http"


@dataclass(frozen=True)
class ForwardTarget:
    """The pod and port to which `kubectl port-forward service/NAME` would connect."""

    service_port: int
    pod: str
    pod_port: int
    labels: Mapping[str, str]

    @property
    def is_router(self) -> bool:
        return self.labels.get(ROLE_LABEL) == Role.ROUTER

    @property
    def release(self) -> str | None:
        return None if self.is_router else self.labels.get(RELEASE_LABEL)

    @property
    def checks_tokens(self) -> bool:
        return TOKENS_LABEL in self.labels


def find_target(kube: Kube, model: InferenceModel, release: str | None) -> ForwardTarget | None:
    """Returns the newest ready pod that can answer, since `status.interface` describes the newest release."""
    if not (service := kube.get(SERVICE, model.namespace, model.short_name)):
        return None
    selector = ",".join(f"{key}={value}" for key, value in service["spec"].get("selector", {}).items())
    targets = _targets(service, list(kube.list(POD, model.namespace, label_selector=selector)) if selector else [])
    fitting = [target for target in targets if target.is_router or release in (None, target.release)]
    if targets and not fitting:
        others = listed(sorted({target.release for target in targets if target.release}))
        raise click.ClickException(f"{model.name} serves from no ready pod of release {release}, only of: {others}")
    return next(iter(fitting), None)


def _targets(service: Json, pods: Sequence[Json]) -> list[ForwardTarget]:
    ready = (raw for raw in pods if (pod := Pod.parse(raw)).ready and pod.is_live)
    targets = []
    for raw in sorted(ready, key=lambda raw: raw["metadata"]["creationTimestamp"], reverse=True):
        named = {
            port.get("name"): port["containerPort"] for c in raw["spec"]["containers"] for port in c.get("ports", [])
        }
        for port in (port for port in service["spec"].get("ports", []) if port.get("name") == _PORT_NAME):
            target, metadata = port["targetPort"], raw["metadata"]
            if number := named.get(target) if isinstance(target, str) else target:
                targets.append(ForwardTarget(port["port"], metadata["name"], number, metadata["labels"]))
    return targets
