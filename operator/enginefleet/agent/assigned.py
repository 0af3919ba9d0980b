"""Describes the engines that are assigned to this node, and what keeps each from being built. It does no I/O."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Self

from enginefleet.agent.cache.records import EngineManifest
from enginefleet.agent.gpus.inventory import Inventory
from enginefleet.api.calibration import Calibration, Recipe
from enginefleet.api.gpunode import Assignment, EngineOrder, Gpu, Offer
from enginefleet.api.names import fingerprint
from enginefleet.api.problem import Problem, Stage
from enginefleet.api.revision import Revision
from enginefleet.api.runtime import Runtime
from enginefleet.api.scopes import with_default_scope
from enginefleet.api.spec.build import QUANTIZED
from enginefleet.api.tuning import SearchOrder
from enginefleet.api.waits import WaitReason
from enginefleet.diagnosis import Reason

EngineId = tuple[str, str]
"""A revision's name and a GPU class."""

_FIRST_DELAY_SECONDS, _LONGEST_DELAY_SECONDS = 5, 600
_COPIES_BEFORE_COMPILING = 2


@dataclass(frozen=True)
class AssignedEngine:
    """One engine that the node must hold: an assignment's revision on one GPU class, with that class's usable GPUs."""

    assignment: Assignment
    engine: EngineOrder
    gpus: Sequence[Gpu]
    driver: str
    needs_samples: bool = True

    @property
    def gpu_class(self) -> str:
        return self.engine.gpu_class

    @property
    def key(self) -> EngineId:
        return self.assignment.revision.name, self.gpu_class

    @property
    def revision(self) -> Revision:
        """The revision, with the overrides for this GPU class applied."""
        return self.assignment.revision.for_class(self.gpu_class)

    @property
    def owner(self) -> str:
        return self.assignment.cache_owner

    @property
    def source_key(self) -> str:
        return self.assignment.revision.source_key(self.assignment.namespace)

    @property
    def source_digests(self) -> dict[str, str]:
        digests = self.assignment.revision.source_digests(self.assignment.namespace)
        return digests if self.needs_samples else {self.source_key: digests[self.source_key]}

    def offers_of(self, key: str) -> list[Offer]:
        """Returns the offers of a source whose digest is the one that the revision pins."""
        return [offer for offer in self.assignment.sources if offer.digest == self.source_digests[key]]

    @property
    def engine_key(self) -> str:
        return self.assignment.revision.engine_key(self.assignment.namespace, self.gpu_class)

    @property
    def retry_key(self) -> str:
        """A hash of the retry token, the driver and the GPUs. A permanent failure is retried only when it changes."""
        return fingerprint([self.assignment.retry, self.driver, sorted(gpu.uuid for gpu in self.gpus)])

    @property
    def comparison_id(self) -> str:
        """The ID of the comparison that is ordered for this engine, or an empty string."""
        order = self.assignment.comparison
        return order.id if order and order.gpu_class == self.gpu_class else ""

    @property
    def baseline(self) -> Self | None:
        """The engine that this one is compared with, which the node need not hold."""
        if not (self.comparison_id and (order := self.assignment.comparison)):
            return None
        other = self.assignment.replace(revision=order.baseline, sources=order.sources, calibration=order.calibration)
        return replace(self, assignment=other, needs_samples=False)  # the canary's are used

    @property
    def calibration(self) -> Calibration | None:
        """The assignment's recipes, if they are this revision's."""
        given = self.assignment.calibration
        return given if given and given.key == self.assignment.revision.calibration_key else None

    @property
    def is_quantized(self) -> bool:
        return self.revision.engine.precision in QUANTIZED

    @property
    def recipe(self) -> Recipe | None:
        return self.calibration.recipes.get(self.revision.engine.precision or "") if self.calibration else None

    @property
    def calibration_is_awaited(self) -> bool:
        """Whether some class's engine cannot be built without it. With `auto`, only a search waits."""
        revision = self.assignment.revision
        asked = {revision.engine.precision, *(override.precision for override in revision.overrides)}
        return not asked.union(setting.precision for setting in revision.tuned.values()).isdisjoint(QUANTIZED)

    @property
    def search(self) -> SearchOrder | None:
        return next((order for order in self.assignment.searches if order.gpu_class == self.gpu_class), None)

    @property
    def search_owner(self) -> str:
        """The ID that marks the plans of the search's candidates in the cache. No token leads to it."""
        return fingerprint([self.owner, self.search and self.search.id])

    def candidate(self, revision: Revision, seconds: int) -> Self:
        """Returns one of the search's candidates, each of whose steps may take this long."""
        changes = {"owner": self.search_owner, "timeout_seconds": seconds, "verbose_log": False}
        return replace(self, assignment=self.assignment.replace(revision=revision, **changes))

    def is_met_by(self, manifest: EngineManifest | None) -> bool:
        """Whether the published engine was verified with this driver on all of these GPUs."""
        return (
            manifest is not None
            and manifest.driver_version == self.driver
            and {gpu.uuid for gpu in self.gpus} <= set(manifest.verified_gpus)
        )

    def __str__(self) -> str:
        return f"{self.assignment.namespace}/{self.assignment.revision.name} on {self.gpu_class}"


@dataclass(frozen=True)
class LastFailure:
    """The last failure of an engine's job, with the number of attempts so far."""

    problem: Problem
    retry_key: str
    attempts: int = 0
    failed_at: float = float("-inf")
    gpu_uuids: Collection[str] = ()

    def is_due(self, now: float) -> bool:
        """Whether the failure is transient and its exponential back-off has passed."""
        delay = min(_FIRST_DELAY_SECONDS << min(max(self.attempts - 1, 0), 16), _LONGEST_DELAY_SECONDS)
        return self.problem.transient and now >= self.failed_at + delay


@dataclass(frozen=True)
class EngineWait:
    """The reason why an engine's job cannot start yet."""

    reason: WaitReason | Reason
    message: str
    problem: Problem | None = None
    """The failed check behind the wait, which has a remedy. It is None for a mere turn in a queue."""
    is_timed: bool = False
    """Whether it ends with time, and so with no event."""

    @classmethod
    def on(cls, problem: Problem) -> Self:
        return cls(Reason(problem.reason), problem.message, problem)


NO_GPU = EngineWait(WaitReason.GPU, "this node has no usable GPU for the model")


def assigned_engines(assignments: Sequence[Assignment], inventory: Inventory, runtime: Runtime) -> list[AssignedEngine]:
    """Returns the assigned engines that this node has GPUs for, starting with those that pods are waiting for.

    A GPU that cannot run the upgraded runtime still keeps the engines of the previous one.
    """
    return [
        AssignedEngine(assignment, engine, gpus, inventory.driver or "")
        for assignment in sorted(assignments, key=lambda assignment: not assignment.urgent)
        for engine in assignment.engines
        if (gpus := inventory.usable(engine.gpu_class, by_this_runtime=assignment.revision.runtime == runtime))
    ]


def may_compile(assigned: AssignedEngine, failure: LastFailure | None) -> bool:
    """Whether this node may compile the engine: it was told to, or copying from its peers keeps failing.

    Peers may be unreachable, as under a strict NetworkPolicy, and compiling is better than never serving.
    """
    if assigned.is_quantized and (not assigned.recipe or assigned.recipe.problem):
        return False
    return assigned.engine.compile or bool(
        failure and failure.problem.stage == Stage.FETCH and failure.attempts >= _COPIES_BEFORE_COMPILING
    )


def missing_source(assigned: AssignedEngine, runtime: Runtime, cached: Collection[str]) -> EngineWait | None:
    """Returns a wait if the job's runtime or source is not available yet."""
    if assigned.assignment.revision.runtime != runtime:
        return EngineWait(WaitReason.RUNTIME, f"this node's agent still runs {runtime.triton_image}")
    if any(key not in cached and not assigned.offers_of(key) for key in assigned.source_digests):
        return EngineWait(WaitReason.SOURCE, "the model is being fetched")
    return None


def missing_input(assigned: AssignedEngine, runtime: Runtime, cached: Collection[str]) -> EngineWait | None:
    """Returns a wait if the job's runtime, source, engine or recipe is not available yet."""
    if (wait := missing_source(assigned, runtime, cached)) or _has_plan(assigned, cached):
        return wait
    # A node that only copies the engine is never given the recipe.
    if assigned.is_quantized and not assigned.recipe and (assigned.engine.compile or assigned.assignment.calibrate):
        return EngineWait(WaitReason.CALIBRATION, "the model is being calibrated")
    if not assigned.engine.compile:
        return EngineWait(WaitReason.BUILDER, "another node of this class compiles the engine")
    return None


def refused_recipe(assigned: AssignedEngine, cached: Collection[str]) -> Problem | None:
    """Returns why the calibration found no recipe for an engine that has to be compiled."""
    problem = assigned.recipe and assigned.recipe.problem
    return with_default_scope(problem) if problem and not _has_plan(assigned, cached) else None


def _has_plan(assigned: AssignedEngine, cached: Collection[str]) -> bool:
    return assigned.engine_key in cached or bool(assigned.engine.peers)
