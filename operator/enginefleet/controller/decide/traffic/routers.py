"""The observed state of a model's router pods, with their request counters."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property

from enginefleet.api.model import InferenceModel
from enginefleet.api.names import ROLE_LABEL
from enginefleet.api.problem import Problem, RefusedWrite
from enginefleet.controller.decide.context import PlanContext
from enginefleet.controller.lookups import CountersAt
from enginefleet.controller.manifests import router
from enginefleet.controller.snapshot import ModelSnapshot
from enginefleet.controller.views import OwnedObject, Pod, Role
from enginefleet.controller.views.router import RouterCounters, RouterLoad, SecretState
from enginefleet.kube.kinds import DEPLOYMENT, SERVICE


def is_about_routers(refusal: Problem, model: InferenceModel) -> bool:
    return isinstance(refusal, RefusedWrite) and router.is_router_object(model, refusal.object_name)


@dataclass(frozen=True)
class Routers:
    pods: Sequence[Pod]
    """The router pods. Stopping ones are included, since they keep their requests until those are answered."""
    service_selector: Mapping[str, str]
    deployment: OwnedObject | None
    refusal: str | None
    """Why the API server refuses the router's objects or its pods."""
    context: PlanContext

    @classmethod
    def observe(cls, snapshot: ModelSnapshot, context: PlanContext) -> "Routers":
        name, service = router.name(snapshot.model), snapshot.owned(SERVICE).get(snapshot.model.short_name)
        deployment = snapshot.owned(DEPLOYMENT, Role.ROUTER).get(name)
        refusals = (problem.message for problem in snapshot.refusals if is_about_routers(problem, snapshot.model))
        return cls(
            pods=[pod for pod in snapshot.pods(Role.ROUTER) if pod.deployment == name and not pod.has_ended],
            service_selector=service.spec.get("selector", {}) if service else {},
            deployment=deployment,
            refusal=next(refusals, None) or (deployment.cannot_create_pods if deployment else None),
            context=context,
        )

    @property
    def are_in_front(self) -> bool:
        """Whether the model's Service leads to them."""
        return self.service_selector.get(ROLE_LABEL) == Role.ROUTER

    @property
    def ready(self) -> list[Pod]:
        return [pod for pod in self.pods if pod.is_live and pod.ready]

    @property
    def silent(self) -> list[Pod]:
        """The ready routers that the operator cannot reach."""
        return [pod for pod in self.ready if pod.name not in self._answers]

    @property
    def have_no_sequence_pod(self) -> bool:
        """Whether every router that may have clients, even a stopping one, reports holding sequence requests back."""
        have_answered = all(pod.name in self._answers for pod in self.pods if pod.ready)
        return self.are_in_front and have_answered and self.counters.sequence_pods == 0

    @cached_property
    def counters(self) -> RouterCounters:
        return RouterCounters.total(self._answers.values())

    @cached_property
    def counters_of_ready(self) -> RouterCounters:
        """The counters of the routers that new connections go to."""
        return RouterCounters.total(self._answers[pod.name] for pod in self.ready if pod.name in self._answers)

    @cached_property
    def load(self) -> RouterLoad | None:
        """The load that the routers report, which is too low if some cannot be read."""
        reports = [answer.load for answer in self._answers.values() if answer.load]
        return RouterLoad.total(reports) if reports and self.are_in_front else None

    def secrets_of(self, pod: Pod) -> Mapping[str, SecretState]:
        """What the router has found in its Secrets. It is empty if the router cannot be read."""
        return answer.secrets if (answer := self._answers.get(pod.name)) else {}

    def have_seen_all_requests(self, window: timedelta) -> bool:
        """Whether `load` is complete for this long: every ready router answers, and has been counting throughout."""
        reports = [answer.load if (answer := self._answers.get(pod.name)) else None for pod in self.ready]
        return (
            bool(self.load and reports)
            and all(report and len(report.arrivals) >= window.total_seconds() for report in reports)
            and all(pod.ready_at and self.context.has_passed(window, pod.ready_at) for pod in self.ready)
        )

    @cached_property
    def _answers(self) -> dict[str, RouterCounters]:
        return {pod.name: found for pod in self.pods if pod.ip and (found := self.context.look_up(CountersAt(pod.ip)))}
