"""A release that the spec no longer names, while its successor cannot be deployed yet."""

from enginefleet.api.model_status import History, Release
from enginefleet.controller.decide.common.workload import Workload
from enginefleet.controller.decide.rollout.deploy import start
from enginefleet.controller.decide.rollout.target import Target


def give_up(history: History, target: Target, workload: Workload) -> History:
    """A canary, or a rollout of other weights, is taken back. Any other is only halted, so no pod is replaced twice."""
    if workload.paused or not (history.last_good_before and _is_superseded(history, target.release)):
        return history
    if history.canary_percent is None and _has_named_weights(history, target):
        return history
    return start(history, history.last_good_before, workload, undoing=True)


def most_pods(history: History, target: Target, workload: Workload) -> int | None:
    """The limit for the deployed release, if its rollout is halted."""
    # A suspended canary keeps its pods, and any other suspended rollout stops where it is.
    is_suspended = workload.model.spec.suspend and history.canary_percent is None
    if not (history.roll and _is_superseded(history, None if is_suspended else target.release)):
        return None
    if not history.roll.alone:
        # It still takes the place that was made for it, or that replica would be lost.
        return len(workload.of(history.deployed).placed) + history.is_handing_over
    has_served = history.roll.proven or workload.available
    return None if has_served or _has_named_weights(history, target) else 0


def _is_superseded(history: History, target: Release | None) -> bool:
    """Whether the deployed release is neither the target, nor one that was gone back to."""
    return bool(history.roll) and history.deployed not in (target, history.last_good) and not history.failed_rollout


def _has_named_weights(history: History, target: Target) -> bool:
    return history.deployed is not None and history.deployed.revision.weights_digest == target.weights_digest
