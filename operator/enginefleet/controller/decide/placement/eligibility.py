"""Decides whether one node could hold a release, and with which of its GPUs."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from enginefleet.api.gpunode import PROTOCOL_VERSION, AgentReport, EngineReport, EngineState, Gpu
from enginefleet.api.model_status import Release
from enginefleet.api.problem import Problem, Scope
from enginefleet.api.revision import Revision
from enginefleet.api.scopes import with_default_scope
from enginefleet.controller.decide.placement.fallback_runtimes import awaits_earlier_runtime, gpus_left_to
from enginefleet.controller.decide.placement.scheduling import gpus_behind, why_not_schedulable
from enginefleet.controller.decide.placement.shared.admission import shared_node
from enginefleet.controller.decide.placement.shared.room import SharedNode
from enginefleet.controller.fleet import Fleet
from enginefleet.controller.views import GpuNodeView, Node, Role
from enginefleet.controller.views.memory_need import MemoryNeed
from enginefleet.diagnosis import Reason
from enginefleet.formats import FORMATS


@dataclass(frozen=True, slots=True)
class NodeEngine:
    """The state of a revision's engine for one GPU class on one node."""

    node: str
    gpus: Sequence[Gpu]
    report: EngineReport | None
    skipped: Problem | None
    """Why these GPUs are not used."""

    @property
    def gpu_class(self) -> str:
        return self.gpus[0].gpu_class

    @property
    def is_ready(self) -> bool:
        return not self.skipped and self.report is not None and self.report.state == EngineState.READY

    @property
    def problem(self) -> Problem | None:
        return self.report.problem if self.report else None

    @property
    def has_stalled(self) -> bool:
        """Whether the engine has a failure that is not retried."""
        return self.problem is not None and not self.problem.transient

    @property
    def is_doomed(self) -> bool:
        """Whether the engine has a lasting failure that every other node of the class would have too."""
        return self.problem is not None and self.has_stalled and not is_local(self.problem)


@dataclass(frozen=True, slots=True)
class EligibleNode:
    """A node that the release's selectors allow."""

    node: Node
    gpu_node: GpuNodeView
    agent: AgentReport
    agent_is_up: bool
    """Whether the node's agent is running, and has the operator's protocol version."""
    engines: Sequence[NodeEngine]
    free_slots: int
    """How many more pods its GPUs could take."""
    need: MemoryNeed
    shared: SharedNode | None
    """The node's GPUs, if a pod of the release would share one."""
    is_crowded: bool
    """Whether its shared GPUs are too full to verify an engine that it lacks."""

    @property
    def name(self) -> str:
        return self.node.name

    @property
    def wanted(self) -> list[NodeEngine]:
        """The engines that the node should hold, which are those that are not skipped."""
        return [engine for engine in self.engines if not engine.skipped]

    def has_idle_gpu(self, gpu_class: str) -> bool:
        """Whether a GPU of this class seems to have no pod. Only the agent can be sure."""
        gpus = [gpu for engine in self.wanted if engine.gpu_class == gpu_class for gpu in engine.gpus]
        unshared = sum(not ((use := self.agent.gpu_use.get(gpu.uuid)) and use.pods) for gpu in gpus)
        taken = 0 if self.agent.gpu_use else [*self.agent.pod_classes.values()].count(gpu_class)
        return bool(self.free_slots) and unshared > taken

    @property
    def is_faulty(self) -> bool:
        """Whether a fault of the node itself keeps it from building engines."""
        stalled_here = any(engine.has_stalled and not engine.is_doomed for engine in self.engines)
        return stalled_here or any(problem.reason != Reason.GPU_LOST for problem in self.agent.problems)

    @property
    def is_promising(self) -> bool:
        """Whether pods could be scheduled here, now or once the node has its engines."""
        wanted = self.wanted
        can_hold = all(engine.is_ready for engine in wanted) or (self.agent_is_up and not self.is_faulty)
        return bool(wanted) and self.node.schedulable and can_hold


def is_local(problem: Problem) -> bool:
    """Whether the problem is confined to one node or one GPU."""
    return with_default_scope(problem).scope in (Scope.NODE, Scope.GPU)


def eligible_node(fleet: Fleet, name: str, release: Release, need: MemoryNeed | None = None) -> EligibleNode | None:
    """Returns the node as the release sees it, or None if the release cannot use it."""
    revision = release.revision
    agent = fleet.agent(name, revision.runtime_name)
    if agent is None or why_not_schedulable(release.pod, node := fleet.nodes[name]):
        return None
    if awaits_earlier_runtime(fleet, name, revision) or not (
        engines := engines_on(node, fleet.gpu_nodes[name], release)
    ):
        return None
    usable = sum(len(engine.gpus) for engine in engines if not engine.skipped)
    offered = usable if release.dra else node.devices(release.gpu_resource)
    # The agent sees every pod, but a moment late. The operator sees its own pods at once.
    free = offered - sum(pod.demands.gpus for pod in fleet.pods_on(name, Role.SERVER) if not pod.has_ended)
    if agent.free_gpus is not None and not release.dra:
        free = min(free, agent.free_gpus.get(release.gpu_resource, 0))
    need, state = need or MemoryNeed.of_release(release), fleet.state_of(name)
    if shared := shared_node(state, need) if state else None:
        free = shared.room_for(need) if release.dra else min(free, shared.room_for(need))
    lacks_engine = any(not (e.skipped or e.is_ready or (e.report and e.report.state.is_at_work)) for e in engines)
    is_crowded = shared is not None and lacks_engine and not shared.can_verify(need)
    return EligibleNode(
        node=node,
        gpu_node=fleet.gpu_nodes[name],
        agent=agent,
        agent_is_up=revision.runtime_name in fleet.agents_up(name) and agent.protocol_version == PROTOCOL_VERSION,
        engines=engines,
        free_slots=max(free, 0) // revision.gpus_per_pod if node.schedulable and usable and not is_crowded else 0,
        need=need,
        shared=shared,
        is_crowded=is_crowded,
    )


def engines_on(node: Node, gpu_node: GpuNodeView, release: Release) -> list[NodeEngine]:
    """Returns an engine for each GPU class that the model selects on this node, and leaves to this runtime."""
    revision = release.revision
    agent = gpu_node.agents[revision.runtime_name]
    offered = agent.gpus if release.dra else gpus_behind(release.gpu_resource, agent.gpus, node)
    gpus = gpus_left_to(release, offered, gpu_node)
    by_class = defaultdict(list)
    for gpu in gpus:
        if gpu.gpu_class in by_class or revision.gpus.admits(gpu.product, gpu.sm):
            by_class[gpu.gpu_class].append(gpu)

    reports = {name: gpu_node.engines.get((revision.name, name)) for name in by_class}
    unfit = {name: _why_unfit(revision, of_class, reports[name]) for name, of_class in by_class.items()}
    left_out = None if release.dra else _why_left_out(node, revision, gpus, unfit)
    return [
        NodeEngine(node.name, of_class, reports[name], skipped=unfit[name] or left_out)
        for name, of_class in sorted(by_class.items())
    ]


def _why_unfit(revision: Revision, of_class: Sequence[Gpu], report: EngineReport | None) -> Problem | None:
    gpu, needed = of_class[0], revision.gpus_per_pod
    # An engine that the old runtime verified stays valid on a GPU that the agent's new runtime cannot use.
    is_verified = report is not None and report.state == EngineState.READY
    own_fault = next((m.problem for m in of_class if m.problem and not (is_verified and m.is_sound)), None)
    problem = own_fault or FORMATS[revision.format].why_not_gpu(revision, gpu)
    # One process can use only one MIG instance.
    if not problem and needed > (1 if gpu.mig_profile else len(of_class)):
        has = "only MIG instances" if gpu.mig_profile else len(of_class)
        return Problem.of(
            Reason.TOO_FEW_GPUS, f"a pod needs {needed} of {gpu.product}, and the node has {has}", scope=Scope.NODE
        )
    return problem


def _why_left_out(
    node: Node, revision: Revision, gpus: Sequence[Gpu], unfit: Mapping[str, Problem | None]
) -> Problem | None:
    """Returns why the whole node is unusable: the device plugin may give a pod any of its GPUs."""
    if bad := next((gpu for gpu in gpus if unfit.get(gpu.gpu_class, True)), None):
        problem = unfit.get(bad.gpu_class)
        given = f"its {bad.product} ({problem.reason if problem else 'acceleratorSelector excludes it'})"
    elif revision.gpus_per_pod > 1 and len(unfit) > 1:
        given = f"GPUs of different classes ({Reason.MIXED_GPUS.value})"
    else:
        return None
    message = f"node {node.name} is left out, since a pod there could be given {given}"
    return Problem.of(Reason.UNUSABLE_GPU_ON_NODE, message, scope=Scope.NODE)
