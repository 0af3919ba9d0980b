"""Records a new mix, and keeps the pods that it leaves out until its own have taken over."""

from collections import Counter
from collections.abc import Sequence
from datetime import timedelta
from statistics import median

from enginefleet.api.capacity import GpuGroup, GroupPods, ScalingRecord, ScalingStep
from enginefleet.api.names import GPU_GROUP_LABEL
from enginefleet.controller.decide.common.pod_problems import is_unschedulable
from enginefleet.controller.decide.common.workload import Workload
from enginefleet.controller.decide.scaling.policy import Mix, Supplies, capacity_of, cost_of, on_gpus
from enginefleet.controller.decide.scaling.state import mix_of
from enginefleet.controller.decide.scaling.supply import Gpus
from enginefleet.controller.manifests.serving import group_label
from enginefleet.controller.views import Pod

_STUCK_AFTER = timedelta(seconds=5)
_USUAL_START_SECONDS, _MIN_SECONDS_TO_LOSS = 30, 30


def start_seconds(own: Workload) -> float:
    """Returns how long the pods that serve took to become ready."""
    times = [
        (pod.ready_at - pod.scheduled_at).total_seconds() for pod in own.available if pod.ready_at and pod.scheduled_at
    ]
    return max(median(times or [_USUAL_START_SECONDS]), 1)


def lost_pods(own: Workload) -> list[Pod]:
    """Returns the scheduled pods that do not serve, and are not just starting."""
    patience = timedelta(seconds=max(3 * start_seconds(own), _MIN_SECONDS_TO_LOSS))
    unready = (pod for pod in own.placed if not pod.ready)
    return [
        pod
        for pod in unready
        if pod.complaints or (own.available and pod.scheduled_at and own.context.has_passed(patience, pod.scheduled_at))
    ]


def with_avoided(record: ScalingRecord, gpus: Gpus, own: Workload, for_how_long: timedelta) -> ScalingRecord:
    """Notes the groups whose free GPUs proved useless: a pod could not be scheduled there, or failed in a move."""
    context = own.context
    stuck = {
        pod.metadata.labels.get(GPU_GROUP_LABEL) for pod in own.pending if is_unschedulable(pod, context, _STUCK_AFTER)
    }
    found = {group for group in gpus.free if group_label(group) in stuck}
    if record.replicas > mix_of(record).total():
        found |= set(gpus.groups_of(lost_pods(own)))
    if found - set(record.avoided):
        return record.replace(avoided=sorted({*found, *record.avoided}, key=str), avoided_at=context.now)
    is_over = record.avoided_at and context.has_passed(for_how_long, record.avoided_at)
    return record.replace(avoided=[], avoided_at=None) if is_over else record


def is_overtaken(record: ScalingRecord, running: Mix) -> bool:
    """Whether pods got other GPUs than the mix names, so that too few are still to come for it."""
    return (mix_of(record) - running).total() > max(record.replicas - running.total(), 0)


def with_price_labels(record: ScalingRecord, running: Mix) -> ScalingRecord:
    """Follows the pods whose nodes have been given another price, since they are still the same pods."""
    mix = mix_of(record)
    for group in (mix - running).elements():
        if twin := next((other for other in running - mix if other.classes == group.classes), None):
            mix = mix - Counter([group]) + Counter([twin])
    return record.replace(mix=_entries(mix))


def with_mix(
    record: ScalingRecord, mix: Mix, gpus: Gpus, own: Workload, *, is_replacing: bool, are_routed: bool = False
) -> ScalingRecord:
    """Returns the record with this mix. While a rollout replaces pods, it is the rollout that keeps the old ones.

    A new pod takes over once it has stayed ready, or as soon as the routers send requests to all pods that are ready.
    """
    lost = lost_pods(own)
    is_complete = not mix - gpus.groups_of([*(own.available if are_routed else own.proven), *lost])
    given_up = max(len(own.placed) - own.asked_replicas, 0)  # their Deployments have shrunk already
    must_wait = own.available and not (is_complete or is_replacing)
    leaving = max((gpus.groups_of(own.placed) - mix).total() - given_up, 0) if must_wait else 0
    return record.replace(
        mix=_entries(mix),
        replicas=mix.total() + leaving,
        grown_at=own.context.now if mix - mix_of(record) else record.grown_at,
    )


def scaling_step(before: Mix, after: Mix, supplies: Supplies, cause: str, own: Workload) -> ScalingStep:
    """Describes a change of the mix, with its numbers."""
    held, holds = (capacity_of(on_gpus(mix), supplies) for mix in (before, after))
    was, costs = (cost_of(mix, supplies) for mix in (before, after))
    gains, loses = after - before, before - after
    is_larger = holds > held * 1.001 and costs >= was
    reason = "ScaledUp" if not loses or is_larger else "Moved" if gains else "ScaledDown"
    message = (
        f"{cause}: from {describe(before)} to {describe(after)}; "
        f"capacity from {held:.4g} to {holds:.4g} requests a second; cost from {was:.4g} to {costs:.4g} an hour"
    )
    return ScalingStep(time=own.context.now, reason=reason, message=message)


def describe(mix: Mix) -> str:
    return " + ".join(f"{mix[group]} on {group}" for group in sorted(mix, key=str)) or "no pods"


def unmatched(mix: Mix, groups: Sequence[GpuGroup], supplies: Supplies) -> Mix:
    """Returns the mix without the pods that pods in these groups stand in for: each the largest that it can."""
    left = mix - Counter(groups)
    for group in (Counter(groups) - mix).elements():
        own, sizes = capacity_of({group: 1}, supplies), {each: capacity_of({each: 1}, supplies) for each in left}
        covered = [each for each in left if sizes[each] <= own]
        if left:
            left -= Counter([max(covered, key=sizes.__getitem__) if covered else min(left, key=sizes.__getitem__)])
    return left


def _entries(mix: Mix) -> list[GroupPods]:
    return [GroupPods(group=group, pods=mix[group]) for group in sorted(mix, key=str)]
