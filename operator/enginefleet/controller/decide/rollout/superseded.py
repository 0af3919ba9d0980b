"""Handles a deployed release that the spec no longer names, while the next one cannot be deployed yet."""

from enginefleet.api.model_status import History, Release
from enginefleet.api.phases import Phase, needs_old_pods, phase_of
from enginefleet.controller.decide.common.workload import Workload
from enginefleet.controller.decide.rollout import transitions
from enginefleet.controller.decide.rollout.target import Target


def abandon(history: History, target: Target, workload: Workload) -> History:
    """Restores the last good release in place of a superseded canary, or a superseded rollout of other weights.

    Any other superseded rollout is only halted, by `pod_limit`, so that no pod is replaced twice.
    """
    if workload.paused or not (history.last_good_before and _is_superseded(history, target.release)):
        return history
    if phase_of(history) is not Phase.CANARY and _has_target_weights(history, target):
        return history
    return transitions.restore_last_good(history, workload)


def pod_limit(history: History, target: Target, workload: Workload) -> int | None:
    """Returns the most pods that the deployed release may have if its rollout is halted, and otherwise None."""
    # A suspended canary keeps its pods, and any other suspended rollout stops where it is.
    is_suspended = workload.model.spec.suspend and phase_of(history) is not Phase.CANARY
    if not _is_superseded(history, None if is_suspended else target.release):
        return None
    if needs_old_pods(history):
        # The release still takes a GPU that is being freed for it, or that replica would be lost.
        return len(workload.of(history.deployed).placed) + history.is_handing_over
    has_served = history.proven_pods or workload.available
    return None if has_served or _has_target_weights(history, target) else 0


def _is_superseded(history: History, target: Release | None) -> bool:
    return phase_of(history) in (Phase.STARTING, Phase.REPLACING, Phase.CANARY) and history.deployed != target


def _has_target_weights(history: History, target: Target) -> bool:
    return history.deployed is not None and history.deployed.revision.weights_digest == target.weights_digest
