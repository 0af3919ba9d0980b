"""What each Node and GpuNode should say, given every model's plan."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from enginefleet.api.gpunode import AgentReport, Assignment, EngineState, GpuNodeSpec, NodeSummary
from enginefleet.api.names import CLASS_LABEL_PREFIX, READY_LABEL_PREFIX, SM_LABEL, is_our_node_label
from enginefleet.controller.decide.model import ModelPlan
from enginefleet.controller.manifests.common import Desired
from enginefleet.controller.manifests.idle_pods import holders
from enginefleet.controller.snapshot import Role, Snapshot
from enginefleet.controller.views import GUARD_ANNOTATION, SCALE_DOWN_GUARDS, GpuNodeView, Node

Patch = dict[str, str | None]


@dataclass(frozen=True)
class NodePlan:
    node: Node
    labels: Patch
    """Only what must change; None removes."""
    annotations: Patch
    gpu_node: GpuNodeView | None = None
    spec: GpuNodeSpec | None = None
    summary: NodeSummary | None = None
    holders: Sequence[Desired] = ()

    @property
    def has_new_spec(self) -> bool:
        live = self.gpu_node
        return live is not None and (live.spec, live.owner_uid) != (self.spec, self.node.uid)

    @property
    def only_tidies(self) -> bool:
        """Whether a new spec just takes back the peers of engines that are done, and so can wait."""
        if not (self.spec and self.gpu_node and self.gpu_node.spec):
            return False
        owed = ((job.revision.name, order.gpu_class) for job in self.spec.revisions for order in job.engines)
        is_done = all(report and report.state == EngineState.READY for report in map(self.gpu_node.engines.get, owed))
        return is_done and _duties(self.spec) == _duties(self.gpu_node.spec)

    @property
    def has_new_summary(self) -> bool:
        return self.gpu_node is not None and self.gpu_node.summary != self.summary


def plan_nodes(plans: Sequence[ModelPlan], snapshot: Snapshot) -> Iterator[NodePlan]:
    ready = defaultdict(set)
    for placement in (placement for plan in plans for placement in plan.placements):
        for site in placement.ready_sites:
            ready[site.node.name].add(placement.release.revision.name)
    # The pods of a deleted model still mount its files while they drain.
    mounted = {pod.revision for pod in snapshot.pods if pod.role == Role.SERVER and not pod.has_failed}
    kept = mounted.union(*(plan.revisions for plan in plans))

    for node in snapshot.nodes.values():
        gpu_node = snapshot.gpu_nodes.get(node.name)
        if not (gpu_node and gpu_node.agents and gpu_node.describes(node)):
            yield NodePlan(node, label_changes(node, {}), guard_changes(node, building=False))
            continue
        agents = _current_agents(gpu_node, snapshot.settings.runtimes)
        assignments = [assignment for plan in plans for assignment in plan.assignments.get(node.name, [])]
        up = {name: agent for name, agent in agents.items() if snapshot.agent_is_up(node.name, name)}
        working = (EngineState.FETCHING, EngineState.BUILDING, EngineState.VERIFYING)
        building = any(engine.state in working for agent in up.values() for engine in agent.engines)
        yield NodePlan(
            node=node,
            labels=label_changes(node, node_labels(agents.values(), ready[node.name])),
            annotations=guard_changes(node, building=building),
            gpu_node=gpu_node,
            spec=_spec(gpu_node, assignments, kept),
            summary=_summary(agents.values()),
            holders=[
                pod
                for name, agent in up.items()
                if agent.reservation
                for pod in holders(node, name, agent.reservation, snapshot.settings)
            ],
        )


def node_labels(agents: Collection[AgentReport], ready_revisions: Collection[str]) -> dict[str, str]:
    gpus = [gpu for agent in agents for gpu in agent.gpus]
    sms = {gpu.sm for gpu in gpus}
    marks = [f"{SM_LABEL}-{sm}" for sm in sms]
    marks += [f"{CLASS_LABEL_PREFIX}{gpu.gpu_class}" for gpu in gpus]
    marks += [f"{READY_LABEL_PREFIX}{revision}" for revision in ready_revisions]
    headline = {SM_LABEL: str(min(sms)) if len(sms) == 1 else "mixed"} if sms else {}
    return headline | dict.fromkeys(marks, "true")


def _current_agents(gpu_node: GpuNodeView, runtimes: Collection[str]) -> Mapping[str, AgentReport]:
    """A removed runtime's entry stays for the pods that it still serves, but its news is old."""
    return {name: agent for name, agent in gpu_node.agents.items() if name in runtimes} or gpu_node.agents


def label_changes(node: Node, wanted: Mapping[str, str]) -> Patch:
    stale: Patch = {key: None for key in node.labels if is_our_node_label(key) and key not in wanted}
    return stale | {key: value for key, value in wanted.items() if node.labels.get(key) != value}


def guard_changes(node: Node, *, building: bool) -> Patch:
    """Our own annotation lists the guards that we set, so that an administrator's are never lifted."""
    ours = node.guards.get(GUARD_ANNOTATION)
    if building and ours is None:
        missing = [key for key in SCALE_DOWN_GUARDS if key not in node.guards]
        return {GUARD_ANNOTATION: ",".join(missing), **dict.fromkeys(missing, "true")}
    if not building and ours is not None:
        return dict.fromkeys([GUARD_ANNOTATION, *(key for key in SCALE_DOWN_GUARDS if key in ours)])
    return {}


def _spec(gpu_node: GpuNodeView, assignments: Sequence[Assignment], kept: Collection[str | None]) -> GpuNodeSpec:
    on_disk = {revision for agent in gpu_node.agents.values() for revision in agent.interfaces}
    unassigned = on_disk - {assignment.revision.name for assignment in assignments}
    return GpuNodeSpec.model_construct(
        revisions=list(assignments), retain=sorted(name for name in unassigned if name in kept)
    )


def _duties(spec: GpuNodeSpec) -> object:
    return spec.retain, [(job.revision.name, job.recheck, [e.gpu_class for e in job.engines]) for job in spec.revisions]


def _summary(agents: Collection[AgentReport]) -> NodeSummary:
    gpus = {gpu.uuid: gpu for agent in agents for gpu in agent.gpus}.values()
    engines = [engine for agent in agents for engine in agent.engines]
    problems = [problem for agent in agents for problem in agent.problems]
    problems += [gpu.problem for agent in agents for gpu in agent.gpus if gpu.problem]
    problems += [engine.problem for engine in engines if engine.problem]
    products = Counter(gpu.product.removeprefix("NVIDIA ").removeprefix("GeForce ") for gpu in gpus)
    return NodeSummary(
        gpus=", ".join(f"{count}x {product}" for product, count in sorted(products.items())),
        sm=",".join(map(str, sorted({gpu.sm for gpu in gpus}))),
        classes=",".join(sorted({gpu.gpu_class for gpu in gpus})),
        driver=next((agent.driver_version for agent in agents if agent.driver_version), ""),
        engines=f"{sum(engine.state == EngineState.READY for engine in engines)}/{len(engines)}",
        problem=",".join(dict.fromkeys(problem.reason for problem in problems)),
    )
