"""What is kept of a model's plan until its next one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Self

from enginefleet.api.model import InferenceModel
from enginefleet.api.model_status import FailureInfo, ModelState, ModelStatus
from enginefleet.api.phases import phase_of
from enginefleet.api.tokens import Tokens
from enginefleet.controller.decide.model import ModelPlan
from enginefleet.controller.decide.placement.state import Placement
from enginefleet.controller.fleet import PoolKey
from enginefleet.controller.snapshot import NodeRequirements


@dataclass(frozen=True, slots=True)
class PlanRecord:
    """No placement, since each would keep its own outdated copy of its nodes alive."""

    model: InferenceModel
    status: ModelStatus
    tokens: Tokens
    failures: Sequence[FailureInfo]
    wanted_replicas: int
    duties: Mapping[str, NodeRequirements]
    revisions: frozenset[str]
    held: Mapping[str, set[str]]
    """The nodes of each revision."""
    pending_since: Mapping[str, datetime]
    """By GPU class, when the first of the target's unfinished engines was begun."""
    everywhere: bool
    wants_nodes: frozenset[PoolKey]
    wants_gpus: bool
    is_spreading: bool
    is_at_rest: bool
    """Whether only a change to a node's engines or standing could alter it."""

    @classmethod
    def of(cls, plan: ModelPlan) -> Self:
        placements, status = plan.placements, plan.status
        held: dict[str, set[str]] = {}
        for placement in placements:
            held.setdefault(placement.release.revision.name, set()).update(placement.nodes)
        is_spreading = any(placement.working_nodes for placement in placements)
        is_well = status.state in (ModelState.READY, ModelState.SLEEPING)
        return cls(
            model=plan.model,
            status=status,
            tokens=plan.tokens,
            failures=plan.failures,
            wanted_replicas=plan.wanted_replicas,
            duties=plan.duties,
            revisions=plan.revisions,
            held=held,
            pending_since=_pending_since(placements[0]) if placements else {},
            everywhere=any(placement.is_everywhere for placement in placements),
            wants_nodes=frozenset[PoolKey]().union(*(placement.short_of for placement in placements)),
            wants_gpus=bool(status.placeholders) or any(placement.wants_gpus for placement in placements),
            is_spreading=is_spreading,
            is_at_rest=is_well
            and not (phase_of(status.history).is_rolling_out or is_spreading or plan.traffic.unlabelled),
        )


def _pending_since(target: Placement) -> dict[str, datetime]:
    began = {
        name: [e.report.since for e in engines if not e.is_ready and e.report and e.report.since]
        for name, engines in target.classes.items()
    }
    return {name: min(moments) for name, moments in began.items() if moments}
