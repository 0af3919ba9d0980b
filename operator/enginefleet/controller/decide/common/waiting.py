"""What a model waits for, as the steps of a plan report it."""

from dataclasses import dataclass

from enginefleet.api.waits import WaitReason
from enginefleet.controller.decide.context import PlanContext


@dataclass(frozen=True)
class ModelWait:
    reason: WaitReason
    message: str


def lookup_wait(context: PlanContext) -> ModelWait | None:
    """Returns a wait that names the lookups that have failed, if any have."""
    subjects = " or ".join(sorted(context.failed_lookups))
    return ModelWait(WaitReason.LOOKUP, f"the API server does not list {subjects}") if subjects else None
