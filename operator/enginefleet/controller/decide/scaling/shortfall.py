"""Says why a model cannot meet its latency target, if it cannot."""

from enginefleet.api.problem import Problem, Scope, Stage
from enginefleet.api.spec.autoscaling import Autoscaling
from enginefleet.controller.decide.common.workload import Workload
from enginefleet.controller.decide.scaling.observation import Observation
from enginefleet.controller.decide.scaling.policy import ANY_GPU, Mix, capacity_of, on_gpus
from enginefleet.controller.decide.scaling.steps import describe
from enginefleet.controller.views.router import ClassLoad
from enginefleet.diagnosis import Failure, Reason


def why_target_is_missed(
    options: Autoscaling, chosen: Mix, seen: Observation, own: Workload, *, is_quota_bound: bool
) -> Problem | None:
    """Returns a problem only if the pods that were chosen and have GPUs will not meet the target either."""
    target, load = f"the target of {options.target_latency_ms} ms", seen.load
    mix = on_gpus(chosen)
    idle = {name: curve.idle_seconds for name, curve in seen.curves.items()}
    lines = [f"an idle pod on {name} takes {seconds * 1000:.4g} ms" for name, seconds in sorted(idle.items())]
    if not (fast := sorted(name for name in idle if idle[name] <= options.target_seconds)):
        fastest = min(idle, key=idle.__getitem__)
        message = f"no GPU class meets {target}: the fastest, {fastest}, takes {idle[fastest] * 1000:.4g} ms when idle"
        return _problem(Reason.TOO_SLOW_FOR_TARGET, message, lines)
    if slow := sorted({name for group in mix for name in group.classes}.difference(fast)):
        message = f"only {', '.join(fast)} can meet {target}, and none is free, so pods run on {', '.join(slow)}"
        return _problem(Reason.NO_GPU_FOR_LOAD, message, lines)
    if not load:
        return None

    # The problem must not come and go with every burst, so the mean raises it and only the peak clears it.
    was_missed = (failure := own.model.status.last_failure_info) is not None and failure.stage == Stage.SCALE
    rate, capacity = seen.peak if was_missed else load.mean_rate, capacity_of(mix, seen.supplies)
    numbers = f"the load is {rate:.3g} requests a second, and {describe(mix)} hold {capacity:.3g} within {target}"
    if rate > capacity and mix.total() >= options.max_replicas:
        return _problem(Reason.MAX_REPLICAS_REACHED, f"{numbers}; maxReplicas is {options.max_replicas}", [numbers])
    will_free_gpus = own.stopping and not was_missed
    if rate > capacity and (is_quota_bound or chosen[ANY_GPU]) and not will_free_gpus:
        why = "the namespace's quota admits no more pods" if is_quota_bound else "no other GPU is free"
        return _problem(Reason.NO_GPU_FOR_LOAD, f"{numbers}; {why}", [numbers])
    if seen.is_beyond_help:
        answers = ClassLoad.total(load.classes.values())
        message = f"{answers.late} of the last {answers.timed} answers missed {target}, with capacity to spare"
        return _problem(Reason.TOO_SLOW_FOR_TARGET, message, [numbers])
    return None


def _problem(reason: Reason, message: str, evidence: list[str]) -> Problem:
    return Problem.from_failure(Failure(reason, message, evidence), Stage.SCALE, Scope.MODEL)
