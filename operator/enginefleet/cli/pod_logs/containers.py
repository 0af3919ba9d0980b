"""Chooses the containers whose logs are printed, and says why a pod has none."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from enginefleet.api.model import InferenceModel
from enginefleet.api.model_status import ModelState
from enginefleet.api.names import GPU_CLASS_LABEL, RELEASE_LABEL
from enginefleet.api.schema import Json
from enginefleet.cli.output import listed
from enginefleet.controller.views import Pod, Role


@dataclass(frozen=True)
class Container:
    """One run of a pod's main container. It is the same run after a restart has made it the previous one."""

    pod_name: str
    id: str
    name: str = field(compare=False)
    pod: Pod = field(compare=False)
    is_previous: bool = field(compare=False)
    is_running: bool = field(compare=False)


@dataclass(frozen=True)
class PodFilter:
    role: Role
    release: str | None = None
    node: str | None = None
    gpu_class: str | None = None

    def admits(self, pod: Pod) -> bool:
        asked = (self.release, self.node, self.gpu_class)
        return all(wanted in (None, found) for wanted, found in zip(asked, facts(pod).values(), strict=True))


def facts(pod: Pod) -> dict[str, str | None]:
    labels = pod.metadata.labels
    return {"release": labels.get(RELEASE_LABEL), "node": pod.node or None, "gpuClass": labels.get(GPU_CLASS_LABEL)}


def containers_of(raw: Json) -> Iterator[Container]:
    """Yields the pod's last ended container, which has the cause of a crash, and then its current one."""
    pod, status = Pod.parse(raw), _main_status(raw)
    if ended := status.get("lastState", {}).get("terminated"):
        yield Container(pod.name, ended.get("containerID", ""), status["name"], pod, is_previous=True, is_running=False)
    if (state := status.get("state", {})).keys() & {"running", "terminated"}:
        yield Container(
            pod.name,
            status.get("containerID", ""),
            status["name"],
            pod,
            is_previous=False,
            is_running="running" in state,
        )


def why_not_started(raw: Json) -> str:
    pod, waiting = Pod.parse(raw), _main_status(raw).get("state", {}).get("waiting", {})
    cause = pod.unschedulable or next(iter(pod.complaints), None) or waiting.get("reason") or f"it is {pod.phase}"
    return f"pod {pod.name} has not started: {cause}"


def why_no_pods(model: InferenceModel, wanted: PodFilter, pods: Sequence[Pod]) -> str:
    """Says why the filter admits none of `pods`, which are all of the model's in that role."""
    if pods:
        known = {
            f"{flag} {listed(sorted(values))}"
            for flag, key in (("--release", "release"), ("--node", "node"), ("--gpu-class", "gpuClass"))
            if (values := {value for pod in pods if (value := facts(pod)[key])})
        }
        return f"no such pod of {model.name}. Its pods have {'; '.join(sorted(known)) or 'no node yet'}"
    if wanted.role is Role.ROUTER and not model.spec.router_settings.enabled:
        return f"{model.name} has no routers, since router.enabled is false"
    if wanted.role is Role.SERVER and model.status.state == ModelState.SLEEPING:
        return f"{model.name} sleeps, and its pods' logs went with them. The next request starts a pod"
    ready = model.status.condition("Ready")
    detail = f"It is {model.status.state}: {ready.message}" if ready else "The operator has not seen it yet"
    kind = "router" if wanted.role is Role.ROUTER else "Triton"
    return f"{model.name} has no {kind} pod. {detail}\nSee `enginefleet explain {model.name} -n {model.namespace}`"


def _main_status(raw: Json) -> Json:
    """Returns the status of our own container. A service mesh may put its proxy before it."""
    statuses = raw.get("status", {}).get("containerStatuses", [])
    return next((status for status in statuses if status["name"] in ("triton", "haproxy")), {})
