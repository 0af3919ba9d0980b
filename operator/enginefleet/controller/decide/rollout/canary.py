"""Sizes and checks a canary: a rollout that stops at its first pods, beside all pods of the last good release.

A canary takes at most one GPU from that release, so withdrawing it at any moment costs at most one replica.
"""

import math
from datetime import timedelta

from enginefleet.api.model import ModelSpec
from enginefleet.api.model_status import CanaryStatus, History, Release
from enginefleet.api.names import RELEASE_LABEL
from enginefleet.api.phases import Phase, SleepPhase, is_asleep, needs_old_pods, phase_of, sleep_phase_of
from enginefleet.api.problem import Problem, Scope, Stage
from enginefleet.api.waits import WaitReason
from enginefleet.controller.decide.common.waiting import ModelWait
from enginefleet.controller.decide.common.workload import Workload
from enginefleet.controller.decide.rollout import transitions
from enginefleet.controller.decide.rollout.difference import difference_of, limit_problem
from enginefleet.controller.decide.traffic.routers import Routers
from enginefleet.controller.views.router import ReleaseCounters
from enginefleet.diagnosis import Failure, Reason

_CHECK_INTERVAL = timedelta(seconds=3)
_MIN_ERRORS, _MIN_EXCESS_RATE = 5, 0.01
_DEVIATIONS = 3  # wide, since the same growing counts are tested again and again


def follow_spec(history: History, target: Release | None, workload: Workload) -> History:
    """Applies a new share, a new limit or a promotion, and forgets the withdrawn canaries whose pods have gone."""
    present = {pod.metadata.labels.get(RELEASE_LABEL) for pod in workload.running}
    history = history.replace(withdrawn=[release for release in history.withdrawn if release in present])
    # The share belongs to the release that the spec names. An edit that drops both promotes nothing.
    if phase_of(history) is not Phase.CANARY or target != history.deployed or workload.model.spec.suspend:
        return history
    assert history.deployed
    if limit_problem(difference_of(history.deployed, history.last_good_before, history), workload.model):
        return transitions.restore_last_good(history, workload)
    percent = _percent_in(workload.model.spec)
    return transitions.promote(history) if percent is None else history.replace(canary_percent=percent)


def starting_percent(release: Release, history: History, spec: ModelSpec) -> int | None:
    """Returns the share that the release would start with as a canary, or None if it would roll out in full."""
    has_baseline = history.outgoing or history.last_good or phase_of(history) not in (Phase.NOT_DEPLOYED, Phase.CANARY)
    is_new = release not in (history.outgoing, history.last_good)
    return _percent_in(spec) if has_baseline and is_new else None


def wait_before_start(history: History, routers: Routers, workload: Workload) -> ModelWait | None:
    if not routers.are_in_front and workload.available:
        return ModelWait(WaitReason.ROUTER, "a canary starts once the router has taken over the Service")
    is_replacing = needs_old_pods(history) and phase_of(history) is not Phase.CANARY
    if is_replacing and workload.without(history.outgoing or history.last_good).proven:
        return ModelWait(WaitReason.ROLLING_OUT, "a canary starts once the rollout under way has ended")
    return None


def canary_replicas(history: History, workload: Workload) -> int:
    """Returns how many pods the canary should have: its share of the replicas, and at least one."""
    wanted = max(math.ceil(workload.replicas * (history.canary_percent or 0) / 100), min(workload.replicas, 1))
    # On waking, the last good release gets its GPUs first.
    may_grow = workload.of(history.last_good_before).available or sleep_phase_of(history) is SleepPhase.AWAKE
    return wanted if may_grow else min(wanted, len(workload.of(history.deployed).placed))


def may_take_a_gpu(history: History, workload: Workload) -> bool:
    """Whether an old pod may stop for the canary's first pod.

    It may not while the last good release lacks a pod, since an earlier canary may be the reason.
    """
    has_all = len(workload.of(history.last_good_before).available) >= workload.replicas
    return has_all and not workload.of(history.deployed).placed


def gpu_wait(history: History, workload: Workload) -> ModelWait | None:
    """Returns a wait if the canary has no GPU and may not take one."""
    serving = len(workload.of(history.last_good_before).available)
    if workload.of(history.deployed).placed or serving >= workload.replicas:
        return None
    message = f"the canary finds no GPU, and takes none while only {serving} of {workload.replicas} replicas serve"
    return ModelWait(WaitReason.CAPACITY, message)


def too_many_errors(history: History, routers: Routers) -> Problem | None:
    """Returns a problem if the routers count clearly more errors for the canary than for the last good release."""
    if not (history.canary_percent and history.deployed and history.last_good_before) or is_asleep(history):
        return None
    routers.context.run_again_in(_CHECK_INTERVAL)
    new, old = counters_of(history.deployed, routers), counters_of(history.last_good_before, routers)
    if not is_clearly_worse(new, old):
        return None
    counts = (
        f"{new.errors} of the canary's {new.requests} requests ended in a server error, "
        f"against {old.errors} of the last good release's {old.requests}"
    )
    return Problem.from_failure(Failure(Reason.CANARY_FAILED, counts, [counts]), Stage.LOAD, Scope.MODEL)


def counters_of(release: Release, routers: Routers) -> ReleaseCounters:
    return routers.counters.of({part.name for part in release.parts})


def is_clearly_worse(new: ReleaseCounters, old: ReleaseCounters) -> bool:
    return new.errors >= _MIN_ERRORS and _error_rates(new)[0] > _error_rates(old)[1] + _MIN_EXCESS_RATE


def canary_status(history: History, workload: Workload) -> CanaryStatus | None:
    if phase_of(history) is not Phase.CANARY:
        return None
    assert history.deployed
    assert history.canary_percent is not None
    return CanaryStatus(
        release=history.deployed.name,
        revision=history.deployed.revision.name,
        traffic_percent=history.canary_percent,
        replicas=canary_replicas(history, workload),
        available_replicas=len(workload.of(history.deployed).available),
        difference=difference_of(history.deployed, history.last_good_before, history),
    )


def _percent_in(spec: ModelSpec) -> int | None:
    return None if spec.canary_traffic_percent == 100 else spec.canary_traffic_percent


def _error_rates(counters: ReleaseCounters) -> tuple[float, float]:
    """Returns the lowest and the highest true error rate that fit the counts, by Wilson's score interval."""
    errors, requests, padding = counters.errors, max(counters.requests, counters.errors), _DEVIATIONS**2
    spread = _DEVIATIONS * math.sqrt(errors * (requests - errors) / max(requests, 1) + padding / 4)
    centre, total = errors + padding / 2, requests + padding
    return (centre - spread) / total, (centre + spread) / total
