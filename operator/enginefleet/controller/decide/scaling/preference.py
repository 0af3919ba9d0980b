"""Keeps a fixed number of replicas on the model's `preferredClasses`, as far as those have free GPUs."""

from collections import Counter
from dataclasses import replace
from datetime import timedelta

from enginefleet.api.capacity import ScalingRecord, ScalingStep
from enginefleet.api.model_status import History
from enginefleet.api.phases import Phase, phase_of
from enginefleet.controller.decide.common.workload import Workload
from enginefleet.controller.decide.scaling.policy import ANY_GPU, choose_preferred, on_gpus, running_in
from enginefleet.controller.decide.scaling.quota import pods_within_quota
from enginefleet.controller.decide.scaling.state import Scaling, mix_of
from enginefleet.controller.decide.scaling.steps import describe, with_avoided, with_mix
from enginefleet.controller.decide.scaling.supply import Gpus
from enginefleet.controller.decide.traffic.sequences import sequences_of

_AVOIDED_FOR = timedelta(minutes=10)


def prefer(history: History, gpus: Gpus, own: Workload, *, is_replacing: bool) -> Scaling:
    """The scheduler places new pods. A pod that it put on a lesser class moves once a better one has a free GPU."""
    replicas = own.model.spec.replicas
    record = with_avoided((history.scaling or ScalingRecord()).replace(sized_for=None), gpus, own, _AVOIDED_FOR)
    gpus = replace(gpus, avoided=record.avoided)
    supplies = gpus.supplies({}, own.placed)
    running = running_in(supplies)
    if is_replacing or own.is_asleep:
        return Scaling(with_mix(record, Counter({ANY_GPU: replicas}), gpus, own, is_replacing=True), gpus, supplies)

    mix = choose_preferred(supplies, replicas, 0)
    # Pods that are to leave count as moves under way.
    moves = replicas + max(replicas // 4, 1) - running.total() if may_move(history, own) and not own.is_moving else 0
    if moves > 0 and choose_preferred(supplies, replicas, moves) != mix:
        mix = choose_preferred(supplies, replicas, min(moves, pods_within_quota(own, moves)))
    if (arriving := on_gpus(mix) - running - mix_of(record)) and running - mix:
        message = f"a preferred GPU is free: from {describe(running - mix)} to {describe(arriving)}"
        record = record.replace(last_step=ScalingStep(time=own.context.now, reason="Moved", message=message))
    return Scaling(with_mix(record, mix, gpus, own, is_replacing=False), gpus, supplies)


def may_move(history: History, own: Workload) -> bool:
    """Whether all replicas serve, and a move would end no sequence."""
    model = own.model
    is_steady = phase_of(history) is Phase.STABLE and len(own.proven) >= model.spec.least_replicas
    return is_steady and not (model.spec.suspend or own.paused or sequences_of([model.status.interface]))
