"""A model's Triton pods and their Deployments, as one plan sees them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cached_property

from enginefleet.api.model import InferenceModel
from enginefleet.api.model_status import History, Release
from enginefleet.api.names import RELEASE_LABEL
from enginefleet.api.phases import is_asleep
from enginefleet.controller.decide.context import PlanContext
from enginefleet.controller.manifests.serving import deployment_name, part_name
from enginefleet.controller.snapshot import ModelSnapshot
from enginefleet.controller.views import OwnedObject, Pod, Role
from enginefleet.kube.kinds import DEPLOYMENT


@dataclass(frozen=True)
class Workload:
    """A model's Triton pods and Deployments. `of`, `without` and `only` narrow it to some releases.

    A part of a release goes by the name of its own Deployment, and includes those that it has on chosen GPUs.
    """

    model: InferenceModel
    pods: Sequence[Pod]
    deployments: Mapping[str, OwnedObject]
    context: PlanContext
    wanted_replicas: int
    """How many pods should serve while the model is awake."""
    is_asleep: bool = False
    withdrawn: Collection[str] = ()
    """The release labels of former canaries, whose pods get no requests."""
    moving_pod: str | None = None
    """The pod that is being replaced on another shared GPU. Its replacement is one of the wanted pods."""
    is_on_shared_gpus: bool = False
    pod_load: float = 0
    """On shared GPUs, the share of its GPU's time that each pod needs."""

    @classmethod
    def observe(cls, snapshot: ModelSnapshot, context: PlanContext, wanted_replicas: int) -> "Workload":
        """Collects the model's own Deployments and pods, and ignores others that only have its labels."""
        model = snapshot.model
        deployments = {name: found for name, found in snapshot.owned(DEPLOYMENT).items() if part_name(model, name)}
        pods = [pod for pod in snapshot.pods(Role.SERVER) if part_name(model, pod.deployment)]
        return cls(model, pods, deployments, context, wanted_replicas)

    def with_history(self, history: History) -> "Workload":
        moving = history.move.pod if history.move and history.is_moving else None
        return replace(self, is_asleep=is_asleep(history), withdrawn=history.withdrawn, moving_pod=moving)

    def moving(self, pod: str) -> "Workload":
        return replace(self, moving_pod=pod)

    @property
    def is_moving(self) -> bool:
        return self.moving_pod is not None

    @property
    def replicas(self) -> int:
        """How many pods should serve now, which is none while the model is asleep."""
        return 0 if self.is_asleep else self.wanted_replicas

    @property
    def needed_replicas(self) -> int:
        """How many pods must serve for the model to be ready. Scaling adds and moves the others as a routine."""
        return min(self.replicas, self.model.spec.least_replicas)

    @cached_property
    def running(self) -> list[Pod]:
        """The pods that have not ended, including pending and stopping ones."""
        return [pod for pod in self.pods if not pod.has_ended]

    @cached_property
    def stopping(self) -> list[Pod]:
        """The pods that are being deleted, and still hold a node's resources."""
        return [pod for pod in self.running if pod.node and not pod.is_live]

    @cached_property
    def live(self) -> list[Pod]:
        """The pods that have not ended and are not being deleted."""
        return [pod for pod in self.pods if pod.is_live]

    @cached_property
    def placed(self) -> list[Pod]:
        """The live pods that have been scheduled to a node."""
        return [pod for pod in self.live if pod.node]

    @cached_property
    def pending(self) -> list[Pod]:
        """The live pods that have no node yet."""
        return [pod for pod in self.live if not pod.node]

    @cached_property
    def available(self) -> list[Pod]:
        """The live pods that are ready."""
        return [pod for pod in self.live if pod.ready]

    @cached_property
    def proven(self) -> list[Pod]:
        """The pods that have stayed ready for `rollout.minReadySeconds`, except those of a withdrawn canary."""
        span = timedelta(seconds=self.model.spec.rollout.min_ready_seconds)
        in_traffic = (pod for pod in self.available if pod.metadata.labels.get(RELEASE_LABEL) not in self.withdrawn)
        return [pod for pod in in_traffic if pod.ready_at and self.context.has_passed(span, pod.ready_at)]

    @property
    def has_unproven_pods(self) -> bool:
        """Whether some pod has been scheduled, and has yet to show that it stays ready."""
        return len(self.proven) < len(self.placed)

    @property
    def refusal(self) -> str | None:
        """Why the API server refused to create a pod that one of the Deployments still lacks."""
        short = (
            found
            for name, found in self.deployments.items()
            if sum(pod.deployment == name for pod in self.live) < found.spec["replicas"]
        )
        return next((found.cannot_create_pods for found in short if found.cannot_create_pods), None)

    @property
    def is_over_quota(self) -> bool:
        return "exceeded quota" in (self.refusal or "")  # the API server's own words

    @property
    def paused(self) -> str | None:
        """The name of a Deployment that `kubectl rollout pause` has paused."""
        return next((name for name, found in self.deployments.items() if found.spec.get("paused")), None)

    @property
    def names(self) -> set[str]:
        """The names of the parts, including those whose Deployments are deleted and whose pods still run."""
        return {self.part_name(name) for name in (*self.deployments, *(pod.deployment for pod in self.running))}

    @property
    def asked_replicas(self) -> int:
        """The replicas that the Deployments have now."""
        return sum(found.spec["replicas"] for found in self.deployments.values())

    @property
    def has_chosen_gpus(self) -> bool:
        """Whether some Deployment is for chosen GPUs."""
        return any(self.part_name(name) != name for name in self.deployments)

    def part_name(self, deployment: str | None) -> str:
        return part_name(self.model, deployment) or ""

    def names_of(self, *releases: Release | None) -> set[str]:
        """Returns the names of these releases' parts."""
        return {deployment_name(self.model, part) for release in releases if release for part in release.parts}

    def of(self, release: Release | None) -> "Workload":
        return self.only(self.names_of(release))

    def without(self, *releases: Release | None) -> "Workload":
        return self.only(self.names - self.names_of(*releases))

    def only(self, names: set[str]) -> "Workload":
        deployments = {name: found for name, found in self.deployments.items() if self.part_name(name) in names}
        pods = [pod for pod in self.pods if self.part_name(pod.deployment) in names]
        if (len(pods), len(deployments)) == (len(self.pods), len(self.deployments)):
            return self  # with what it has cached
        return replace(self, pods=pods, deployments=deployments)
