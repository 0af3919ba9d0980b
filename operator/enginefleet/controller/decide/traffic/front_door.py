"""Decides when a model admits only requests that have passed its tokens and TLS, and reports Secrets that fail.

A router checks what its pod template says, so turning a check on replaces the routers. The old ones keep serving until
a new one is ready, which loses no request that has a token. If none gets ready, the model is closed all the same.
Meanwhile the Service and the NetworkPolicies stay as they are, since the same edit may admit more callers.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from enginefleet.api.model_status import History
from enginefleet.api.problem import Problem, Scope, Stage
from enginefleet.api.spec.access import Access
from enginefleet.controller.decide.common.workload import Workload
from enginefleet.controller.decide.traffic.routers import Routers
from enginefleet.controller.manifests.common import SECRETS_LABEL, check_labels, secrets_label
from enginefleet.controller.views import Pod
from enginefleet.controller.views.router import SecretState
from enginefleet.diagnosis import Failure, Reason

_CLOSE_WITHIN = timedelta(seconds=60)
_POLL_WHILE_CLOSING, _POLL_WHILE_FAILING = timedelta(seconds=1), timedelta(seconds=10)
_REASONS = {
    "tokens": {"missing": Reason.TOKEN_SECRET_MISSING, "malformed": Reason.TOKEN_SECRET_MALFORMED},
    "tls": {"missing": Reason.TLS_SECRET_MISSING, "malformed": Reason.TLS_SECRET_MALFORMED},
}


@dataclass(frozen=True)
class FrontDoor:
    checks: Mapping[str, str] = field(default_factory=dict)
    """The labels that a router needs to be behind the Service. With any, only routers may reach the Triton pods."""
    closing_since: datetime | None = None
    """When a check was turned on for a model that serves, until its NetworkPolicies may change too."""
    is_waiting: bool = False
    """Whether the Service stays as it is for now, until a router with a new check is ready."""
    keeps_policies: bool = False
    """Whether the NetworkPolicies stay as they are for now, while callers may still be sent to the earlier pods."""
    unchecked: Sequence[Pod] = ()
    """The routers that may still answer, and lack a check that the spec asks for."""
    outdated: Sequence[Pod] = ()
    """The routers that may still answer, and have other Secrets than the spec's, or none."""
    admits_nobody: bool = False
    problems: Sequence[Problem] = ()


def plan_front_door(history: History, routers: Routers, workload: Workload) -> FrontDoor:
    model, context = workload.model, workload.context
    wanted, secrets = check_labels(model), secrets_label(model).get(SECRETS_LABEL)
    answering = [pod for pod in routers.pods if _may_answer(pod, workload)]
    outdated = [pod for pod in answering if pod.metadata.labels.get(SECRETS_LABEL) != secrets]
    if not wanted:
        return FrontDoor(outdated=outdated)

    current = [pod for pod in routers.pods if pod.is_live and pod.metadata.labels.get(SECRETS_LABEL) == secrets]
    problems = list(_secret_problems(current, routers, model.spec.access))
    checking = [pod for pod in routers.ready if _has(pod, wanted)]
    admitting = [pod for pod in checking if all(report.usable for report in routers.secrets_of(pod).values())]
    in_force = dict(wanted.items() & routers.service_selector.items())
    is_serving = bool(routers.ready if routers.are_in_front else routers.service_selector and workload.available)
    since = (history.closing_since or context.now) if in_force != wanted and is_serving else None
    is_waiting = since is not None and not (checking or problems or context.has_passed(_CLOSE_WITHIN, since))
    if not since and history.closing_since and _is_handing_over(admitting, workload):
        since = history.closing_since
    # No watch reports what a router finds in its Secrets.
    if is_waiting or problems or any(pod.ip and not pod.ready for pod in current):
        context.run_again_in(_POLL_WHILE_CLOSING if is_waiting else _POLL_WHILE_FAILING)
    return FrontDoor(
        checks=in_force if is_waiting else wanted,
        closing_since=since,
        is_waiting=is_waiting,
        keeps_policies=is_waiting or bool(since and _is_handing_over(admitting, workload)),
        unchecked=[pod for pod in answering if not _has(pod, wanted)],
        outdated=outdated,
        admits_nobody=not (is_waiting or admitting),
        problems=problems,
    )


def _is_handing_over(routers: Sequence[Pod], workload: Workload) -> bool:
    """Whether the first of these routers is so new that some nodes may not know of it."""
    first = min((pod.ready_at for pod in routers if pod.ready_at), default=None)
    drain = timedelta(seconds=workload.model.spec.rollout.drain_seconds)
    return first is not None and not workload.context.has_passed(min(drain, _CLOSE_WITHIN), first)


def _has(pod: Pod, labels: Mapping[str, str]) -> bool:
    return labels.items() <= pod.metadata.labels.items()


def _may_answer(pod: Pod, workload: Workload) -> bool:
    """A stopping router serves its open connections. A pod on a lost node outlasts its grace period, and does not."""
    end = pod.metadata.deletion_timestamp
    return end is None or not workload.context.has_passed(timedelta(0), end)


def _secret_problems(pods: Sequence[Pod], routers: Routers, access: Access) -> Iterator[Problem]:
    """Yields one problem for each Secret that fails. The kubelets update their pods' copies at different times."""
    for kind, name in (("tokens", access.token_secret_name), ("tls", access.tls_secret_name)):
        reports = [(pod.name, report) for pod in pods if (report := routers.secrets_of(pod).get(kind))]
        if failing := sorted((entry for entry in reports if entry[1].problem), key=lambda e: (e[1].usable, e[0])):
            yield _problem(kind, name or "", failing)


def _problem(kind: str, secret: str, reports: Sequence[tuple[str, SecretState]]) -> Problem:
    _, worst = reports[0]
    assert worst.problem
    what = "has a fault" if worst.usable else "cannot be used"
    evidence = [f"{pod}: {report.detail}" for pod, report in reports[:5]]
    failure = Failure(_REASONS[kind][worst.problem], f"the Secret {secret} {what}: {worst.detail}", evidence)
    return Problem.from_failure(failure, Stage.ACCESS, Scope.MODEL)
