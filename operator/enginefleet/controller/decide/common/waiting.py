"""Name what a model waits for, and call that a failure once it has lasted too long."""

from dataclasses import dataclass

from enginefleet.api.waits import WaitReason
from enginefleet.controller.decide.context import PlanContext


@dataclass(frozen=True)
class ModelWait:
    reason: WaitReason
    message: str


def lookup_wait(context: PlanContext) -> ModelWait | None:
    subjects = " or ".join(sorted(context.failed_lookups))
    return ModelWait(WaitReason.LOOKUP, f"the API server does not list {subjects}") if subjects else None
