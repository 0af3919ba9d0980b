"""The record of a model's last plan, and which changes to nodes make that plan stale."""

from collections.abc import Mapping, Sequence, Set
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
from enginefleet.controller.snapshot import NodeRequirements, Sleeper

_SLACK_SECONDS_PER_NODE, _MAX_SLACK_SECONDS = 0.05, 60


@dataclass(frozen=True, slots=True)
class NodeChange:
    """How a change to a Node, its GpuNode or its agent pod matters to plans."""

    node: str
    changes_pools: bool = False
    """Whether a GPU class appeared in the cluster, or left it."""
    changes_eligibility: bool = False
    """Whether models that could use the node now may not, or the reverse."""
    pools: Set[PoolKey] = frozenset()
    """The node's pools, before and after."""
    revisions: Set[str] = frozenset()
    """The revisions whose engine reports changed."""
    loses_engine: bool = False
    frees_gpu: bool = False

    @property
    def is_progress(self) -> bool:
        """Whether it is a routine step, which a plan can hear of later, together with others."""
        return not (self.changes_pools or self.changes_eligibility or self.loses_engine or self.frees_gpu)


@dataclass(frozen=True, slots=True)
class PlanRecord:
    """What is kept of a plan until the next. Placements are left out, since they keep outdated node views alive."""

    model: InferenceModel
    status: ModelStatus
    tokens: Tokens
    failures: Sequence[FailureInfo]
    wanted_replicas: int
    requirements: Mapping[str, NodeRequirements]
    revisions: frozenset[str]
    held: Mapping[str, set[str]]
    """The nodes of each revision."""
    pending_since: Mapping[str, datetime]
    """By GPU class, when the longest wait for one of the target's engines began."""
    everywhere: bool
    wants_nodes: frozenset[PoolKey]
    """The pools in which the model would take another node."""
    wants_gpus: bool
    is_at_rest: bool
    """Whether the model is healthy and settled, so that its nodes matter only by their engines and eligibility."""
    sleeper: Sleeper | None

    @classmethod
    def of(cls, plan: ModelPlan) -> Self:
        placements, status = plan.placements, plan.status
        held: dict[str, set[str]] = {}
        for placement in (*placements, *plan.standby):
            held.setdefault(placement.release.revision.name, set()).update(placement.nodes)
        is_spreading = any(placement.working_nodes for placement in (*placements, *plan.standby))
        is_healthy = status.state in (ModelState.READY, ModelState.SLEEPING)
        is_rolling_out = phase_of(status.history).is_rolling_out
        is_tuning = not all(record.is_settled for record in status.tuning or [])
        return cls(
            model=plan.model,
            status=status,
            tokens=plan.tokens,
            failures=plan.failures,
            wanted_replicas=plan.wanted_replicas,
            requirements=plan.requirements,
            revisions=plan.revisions,
            held=held,
            pending_since=_pending_since(placements[0]) if placements else {},
            everywhere=any(placement.is_everywhere for placement in placements),
            wants_nodes=frozenset[PoolKey]().union(*(placement.short_of for placement in placements)),
            wants_gpus=bool(status.placeholders) or any(placement.wants_gpus for placement in placements),
            is_at_rest=is_healthy and not (is_rolling_out or is_spreading or is_tuning or plan.traffic.unlabelled),
            sleeper=plan.sleeper,
        )

    @property
    def slack_seconds(self) -> float:
        """How long the model's routine work may wait in the queue. A small model goes ahead of a large one."""
        return min(len(self.requirements) * _SLACK_SECONDS_PER_NODE, _MAX_SLACK_SECONDS)

    def is_affected_by(self, change: NodeChange) -> bool:
        if change.changes_pools:
            return True
        uses_node = change.node in self.requirements
        if change.changes_eligibility:
            return uses_node or self.wants_gpus or not self.wants_nodes.isdisjoint(change.pools)
        return (
            (uses_node and not self.is_at_rest)
            or (change.frees_gpu and self.wants_gpus)
            or not self.revisions.isdisjoint(change.revisions)
        )


def _pending_since(target: Placement) -> dict[str, datetime]:
    began = {
        name: [e.report.since for e in engines if not e.is_ready and e.report and e.report.since]
        for name, engines in target.classes.items()
    }
    return {name: min(moments) for name, moments in began.items() if moments}
