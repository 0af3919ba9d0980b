"""What the node owes, and what stands in the way. Pure."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Self

from enginefleet.agent.cache.published import EngineManifest
from enginefleet.agent.gpus.inventory import Inventory
from enginefleet.api.gpunode import Assignment, EngineOrder, Gpu, Offer
from enginefleet.api.names import fingerprint
from enginefleet.api.problem import Problem, Stage
from enginefleet.api.revision import Revision
from enginefleet.api.runtime import Runtime
from enginefleet.api.waits import WaitReason
from enginefleet.diagnosis import Reason

EngineId = tuple[str, str]
"""A revision and a GPU class."""

_FIRST_DELAY_SECONDS, _LONGEST_DELAY_SECONDS = 5, 600
_COPIES_BEFORE_COMPILING = 2


@dataclass(frozen=True)
class AssignedEngine:
    assignment: Assignment
    engine: EngineOrder
    gpus: Sequence[Gpu]
    driver: str

    @property
    def gpu_class(self) -> str:
        return self.engine.gpu_class

    @property
    def key(self) -> EngineId:
        return self.assignment.revision.name, self.gpu_class

    @property
    def revision(self) -> Revision:
        """With the options that hold on this class."""
        return self.assignment.revision.for_class(self.gpu_class)

    @property
    def owner(self) -> str:
        return self.assignment.cache_owner

    @property
    def source_key(self) -> str:
        return self.assignment.revision.source_key(self.assignment.namespace)

    @property
    def source_digests(self) -> dict[str, str]:
        return self.assignment.revision.source_digests(self.assignment.namespace)

    def offers_of(self, key: str) -> list[Offer]:
        """The revision says which bytes it is made of. An offer of any others is none."""
        return [offer for offer in self.assignment.sources if offer.digest == self.source_digests[key]]

    @property
    def engine_key(self) -> str:
        return self.assignment.revision.engine_key(self.assignment.namespace, self.gpu_class)

    @property
    def circumstances(self) -> str:
        """While these stay the same, so does a permanent failure."""
        return fingerprint([self.assignment.retry, self.driver, sorted(gpu.uuid for gpu in self.gpus)])

    def is_met_by(self, manifest: EngineManifest | None) -> bool:
        """A new driver or a swapped card asks for a new verification."""
        return (
            manifest is not None
            and manifest.driver_version == self.driver
            and {gpu.uuid for gpu in self.gpus} <= set(manifest.verified_gpus)
        )

    def __str__(self) -> str:
        return f"{self.assignment.namespace}/{self.assignment.revision.name} on {self.gpu_class}"


@dataclass(frozen=True)
class FailedAttempt:
    problem: Problem
    circumstances: str
    attempts: int = 0
    failed_at: float = float("-inf")
    gpu_uuids: Collection[str] = ()

    def is_due(self, now: float) -> bool:
        delay = min(_FIRST_DELAY_SECONDS << min(max(self.attempts - 1, 0), 16), _LONGEST_DELAY_SECONDS)
        return self.problem.transient and now >= self.failed_at + delay


@dataclass(frozen=True)
class EngineWait:
    reason: WaitReason | Reason
    message: str
    problem: Problem | None = None
    """Set for a failed check, with a remedy, rather than a turn in a queue."""

    @classmethod
    def on(cls, problem: Problem) -> Self:
        return cls(Reason(problem.reason), problem.message, problem)


def assigned_engines(assignments: Sequence[Assignment], inventory: Inventory, runtime: Runtime) -> list[AssignedEngine]:
    """Those with pods waiting come first. An upgrade that a GPU cannot run takes no older engine from it."""
    return [
        AssignedEngine(assignment, engine, gpus, inventory.driver or "")
        for assignment in sorted(assignments, key=lambda assignment: not assignment.urgent)
        for engine in assignment.engines
        if (gpus := inventory.usable(engine.gpu_class, by_this_runtime=assignment.revision.runtime == runtime))
    ]


def may_compile(order: AssignedEngine, failure: FailedAttempt | None) -> bool:
    """Where peers cannot be reached, as under a strict network policy, compiling beats never serving."""
    return order.engine.compile or bool(
        failure and failure.problem.stage == Stage.FETCH and failure.attempts >= _COPIES_BEFORE_COMPILING
    )


def missing_input(order: AssignedEngine, runtime: Runtime, cached: Collection[str]) -> EngineWait | None:
    if order.assignment.revision.runtime != runtime:
        return EngineWait(WaitReason.RUNTIME, f"this node's agent still runs {runtime.triton_image}")
    if any(key not in cached and not order.offers_of(key) for key in order.source_digests):
        return EngineWait(WaitReason.SOURCE, "the model is being fetched")
    if order.engine_key not in cached and not (order.engine.compile or order.engine.peers):
        return EngineWait(WaitReason.BUILDER, "another node of this class compiles the engine")
    return None
