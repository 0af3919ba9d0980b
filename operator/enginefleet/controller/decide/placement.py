"""Where a release could run, and how far each of those nodes has got with it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property

from enginefleet.api.gpunode import AgentReport, EngineReport, EngineState, Gpu
from enginefleet.api.model import InferenceModel
from enginefleet.api.model_status import Release
from enginefleet.api.names import DEFAULT_GPU_RESOURCE
from enginefleet.api.problem import Problem
from enginefleet.api.revision import Revision
from enginefleet.controller.decide.scheduling import gpus_behind, why_not_schedulable
from enginefleet.controller.snapshot import Role, Snapshot, gpus_by_node
from enginefleet.controller.views import GpuNodeView, Node
from enginefleet.diagnosis import Reason
from enginefleet.formats import FORMATS


@dataclass(frozen=True, slots=True)
class Copy:
    """One GPU class on one node."""

    node: str
    gpus: Sequence[Gpu]
    report: EngineReport | None
    skipped: Problem | None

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
        return self.problem is not None and not self.problem.transient


@dataclass(frozen=True, slots=True)
class Site:
    """A node that the release's selectors allow."""

    node: Node
    gpu_node: GpuNodeView
    agent: AgentReport
    agent_is_up: bool
    copies: Sequence[Copy]
    capacity: int
    """Pods of this model that it could run, as far as the operator can see."""

    @property
    def wanted(self) -> list[Copy]:
        return [copy for copy in self.copies if not copy.skipped]


@dataclass(frozen=True)
class Placement:
    release: Release
    sites: Mapping[str, Site]

    @cached_property
    def classes(self) -> dict[str, list[Copy]]:
        grouped = defaultdict(list)
        for site in self.sites.values():
            for copy in site.copies:
                grouped[copy.gpu_class].append(copy)
        return dict(sorted(grouped.items()))

    @cached_property
    def ready_classes(self) -> set[str]:
        return {name for name, copies in self.classes.items() if any(copy.is_ready for copy in copies)}

    @cached_property
    def ready_sites(self) -> list[Site]:
        return [site for site in self.sites.values() if self._is_ready(site)]

    @cached_property
    def working_sites(self) -> list[Site]:
        """Those that should become ready with nobody's help."""
        blocked = {
            name for name, copies in self.classes.items() if any(copy.has_stalled for copy in copies)
        } - self.ready_classes
        return [
            site
            for site in self.sites.values()
            if site.agent_is_up and any(not (c.is_ready or c.problem or c.gpu_class in blocked) for c in site.wanted)
        ]

    @cached_property
    def last_verified(self) -> datetime | None:
        reports = [copy.report for site in self.ready_sites for copy in site.copies]
        return max((report.since for report in reports if report and report.since), default=None)

    def _is_ready(self, site: Site) -> bool:
        """Whether every GPU that a pod could get here has its engine."""
        if not self.release.dra:
            return all(copy.is_ready for copy in site.copies)
        claimable = [copy for copy in site.copies if copy.gpu_class in self.ready_classes]
        return bool(claimable) and all(copy.is_ready for copy in claimable)


def place(model: InferenceModel, release: Release, snapshot: Snapshot) -> Placement:
    own_gpus = gpus_by_node(snapshot.pods_of(model, Role.SERVER))
    runtime = release.revision.runtime_name
    sites = {}
    for name, gpu_node in snapshot.gpu_nodes.items():
        node, agent = snapshot.nodes.get(name), gpu_node.agents.get(runtime)
        if not (node and agent and gpu_node.describes(node)) or why_not_schedulable(release.pod, node):
            continue
        if copies := copies_on(node, gpu_node, release):
            usable = sum(len(copy.gpus) for copy in copies if not copy.skipped)
            offered = usable if release.dra else node.allocatable.get(resource_of(release), 0)
            taken = snapshot.serving_gpus.get(name, 0) - own_gpus.get(name, 0)
            capacity = max(offered - taken, 0) // release.revision.gpus_per_pod if node.schedulable and usable else 0
            sites[name] = Site(node, gpu_node, agent, snapshot.agent_is_up(name, runtime), copies, capacity)
    return Placement(release, sites)


def resource_of(release: Release) -> str:
    return release.revision.gpus.resource_name or DEFAULT_GPU_RESOURCE


def copies_on(node: Node, gpu_node: GpuNodeView, release: Release) -> list[Copy]:
    """One for each GPU class that the model selects here. Empty where it selects none."""
    revision = release.revision
    agent = gpu_node.agents[revision.runtime_name]
    gpus = agent.gpus if release.dra else gpus_behind(resource_of(release), agent.gpus, node)
    by_class = defaultdict(list)
    for gpu in gpus:
        if gpu.gpu_class in by_class or revision.gpus.admits(gpu.product, gpu.sm):
            by_class[gpu.gpu_class].append(gpu)

    reports = {name: gpu_node.engines.get((revision.name, name)) for name in by_class}
    unfit = {name: _why_unfit(revision, members, reports[name]) for name, members in by_class.items()}
    left_out = None if release.dra else _why_left_out(node, revision, gpus, unfit)
    return [
        Copy(node.name, members, reports[name], skipped=unfit[name] or left_out)
        for name, members in sorted(by_class.items())
    ]


def _why_unfit(revision: Revision, members: Sequence[Gpu], report: EngineReport | None) -> Problem | None:
    gpu, needed = members[0], revision.gpus_per_pod
    # An agent whose new runtime cannot use a GPU still vouches for the engines that the old one verified on it.
    is_vouched_for = report is not None and report.state == EngineState.READY
    own_fault = next((m.problem for m in members if m.problem and not (is_vouched_for and m.is_sound)), None)
    problem = own_fault or FORMATS[revision.format].why_not_gpu(revision, gpu)
    # One process can use only one MIG instance.
    if not problem and needed > (1 if gpu.mig_profile else len(members)):
        has = "only MIG instances" if gpu.mig_profile else len(members)
        return Problem.of(Reason.TOO_FEW_GPUS, f"a pod needs {needed} of {gpu.product}, and the node has {has}")
    return problem


def _why_left_out(
    node: Node, revision: Revision, gpus: Sequence[Gpu], unfit: Mapping[str, Problem | None]
) -> Problem | None:
    """The device plugin may give a pod any of these GPUs."""
    if bad := next((gpu for gpu in gpus if unfit.get(gpu.gpu_class, True)), None):
        problem = unfit.get(bad.gpu_class)
        given = f"its {bad.product} ({problem.reason if problem else 'acceleratorSelector excludes it'})"
    elif revision.gpus_per_pod > 1 and len(unfit) > 1:
        given = f"GPUs of different classes ({Reason.MIXED_GPUS.value})"
    else:
        return None
    message = f"node {node.name} is left out, since a pod there could be given {given}"
    return Problem.of(Reason.UNUSABLE_GPU_ON_NODE, message)
