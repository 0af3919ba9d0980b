"""Plans a node's labels, annotations, holder pods and GpuNode, from what the models' plans require of it."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile

from enginefleet.api.gpunode import PROTOCOL_VERSION, AgentReport, Assignment, EngineState, GpuNodeSpec, NodeSummary
from enginefleet.api.names import CLASS_LABEL_PREFIX, FULL_LABEL_PREFIX, READY_LABEL_PREFIX, SM_LABEL, is_our_node_label
from enginefleet.controller.decide.placement.shared.admission import shared_node
from enginefleet.controller.decide.placement.shared.report import gpu_status, models_column, usage_column
from enginefleet.controller.decide.placement.shared.room import SharedNode
from enginefleet.controller.fleet import Share, ShareState
from enginefleet.controller.manifests.common import Desired
from enginefleet.controller.manifests.idle_pods import build_holders
from enginefleet.controller.snapshot import NodeSnapshot
from enginefleet.controller.views import GUARD_ANNOTATION, SCALE_DOWN_GUARDS, GpuNodeView, Node

Patch = Mapping[str, str | None]


@dataclass(frozen=True)
class NodePlan:
    """What a Node and its GpuNode should be. `labels` and `annotations` hold only the changes, and None removes."""

    labels: Patch
    annotations: Patch
    spec: GpuNodeSpec | None = None
    only_tidies: bool = False
    """Whether the spec at most drops the peers of finished engines, which can wait for housekeeping."""
    summary: NodeSummary | None = None
    holders: Sequence[Desired] = ()

    def needs_housekeeping(self, gpu_node: GpuNodeView | None) -> bool:
        """Whether writes remain that nothing waits for: the summary, or a spec that only tidies."""
        if not (gpu_node and self.summary):
            return False
        return self.summary != gpu_node.summary or (self.only_tidies and self.spec != gpu_node.spec)


def plan_node(snapshot: NodeSnapshot) -> NodePlan:
    node, gpu_node = snapshot.node, snapshot.gpu_node
    if node is None:
        return NodePlan({}, {})
    if not (gpu_node and gpu_node.agents and gpu_node.describes(node)):
        return NodePlan(label_changes(node, {}), guard_changes(node, needed=False))

    assignments = [*snapshot.unplanned, *(job for required in snapshot.requirements for job in required.assignments)]
    assignments.sort(key=lambda job: (job.namespace, job.model))
    still_ready = (job.revision.name for job in snapshot.unplanned if _is_done(job, gpu_node))
    ready = [name for name in still_ready if READY_LABEL_PREFIX + name in node.labels]
    ready += [name for required in snapshot.requirements for name in required.ready]
    retained = sorted(set(snapshot.kept) - {job.revision.name for job in assignments})
    shared = shared_node(snapshot.state) if snapshot.state else None
    spec = GpuNodeSpec.model_construct(
        revisions=assignments,
        retain=retained,
        time_sliced=bool(shared and shared.is_time_sliced),
        admitted=list(shared.admitted) if shared else [],
        protocol_version=PROTOCOL_VERSION,
    )

    agents = _current_agents(gpu_node, snapshot.settings.runtimes)
    up = {name: agent for name, agent in agents.items() if name in snapshot.agents_up}
    building = any(engine.state.is_at_work for agent in up.values() for engine in agent.engines)
    needed = building or any(required.is_awaited for required in snapshot.requirements)
    is_done = all(_is_done(job, gpu_node) for job in assignments)
    full = dict.fromkeys(_full_labels(snapshot, shared), "true")
    return NodePlan(
        labels=label_changes(node, node_labels(agents.values(), ready) | full),
        annotations=guard_changes(node, needed=needed),
        spec=spec,
        only_tidies=is_done and gpu_node.spec is not None and _without_peers(spec) == _without_peers(gpu_node.spec),
        summary=_with_shared_gpus(_summary(agents.values()), shared),
        holders=[
            pod
            for name, agent in up.items()
            if agent.reservation
            for pod in build_holders(gpu_node, name, agent.reservation, snapshot.settings)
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


def _full_labels(snapshot: NodeSnapshot, shared: SharedNode | None) -> Iterator[str]:
    """Yields a label for each release that the node's shared GPUs have no room for, which keeps its pods away."""
    if not (state := snapshot.state):
        return
    if snapshot.unplanned:  # their needs are not known yet
        yield from (key for key in state.node.labels if key.startswith(FULL_LABEL_PREFIX))
    for required in snapshot.requirements:
        for release, need in required.needs.items():
            if node := shared or shared_node(state, need):
                promised = _promised_before(required.model, node)
                if node.offers(need) and not node.with_expected(promised).gpus_with_room(need):
                    yield FULL_LABEL_PREFIX + release


def _promised_before(model: tuple[str, str] | None, node: SharedNode) -> list[Share]:
    """Returns the promises that the model must respect. They have an order, or two would keep each other out."""
    promised = (share for share in node.expected if share.state is ShareState.PROMISED)
    ordered = sorted(promised, key=lambda share: (share.namespace, share.model))
    return list(takewhile(lambda share: (share.namespace, share.model) != model, ordered))


def _current_agents(gpu_node: GpuNodeView, runtimes: Collection[str]) -> Mapping[str, AgentReport]:
    """Leaves out removed runtimes, whose reports are stale and stay only for the pods that they still serve."""
    return {name: agent for name, agent in gpu_node.agents.items() if name in runtimes} or gpu_node.agents


def label_changes(node: Node, wanted: Mapping[str, str]) -> Patch:
    stale: dict[str, str | None] = {key: None for key in node.labels if is_our_node_label(key) and key not in wanted}
    return stale | {key: value for key, value in wanted.items() if node.labels.get(key) != value}


def guard_changes(node: Node, *, needed: bool) -> Patch:
    """Sets or removes the annotations that stop autoscalers from removing the node.

    Our own annotation lists those that we set, so that an administrator's are never removed.
    """
    ours = node.guards.get(GUARD_ANNOTATION)
    if needed and ours is None:
        missing = [key for key in SCALE_DOWN_GUARDS if key not in node.guards]
        return {GUARD_ANNOTATION: ",".join(missing), **dict.fromkeys(missing, "true")}
    if not needed and ours is not None:
        return dict.fromkeys([GUARD_ANNOTATION, *(key for key in SCALE_DOWN_GUARDS if key in ours)])
    return {}


def _is_done(job: Assignment, gpu_node: GpuNodeView) -> bool:
    reports = (gpu_node.engines.get((job.revision.name, order.gpu_class)) for order in job.engines)
    return all(report and report.state == EngineState.READY for report in reports)


def _without_peers(spec: GpuNodeSpec) -> object:
    jobs = [
        (
            job.revision.name,
            job.token,
            job.recheck,
            job.comparison,
            job.calibrate,
            job.searches,
            [e.gpu_class for e in job.engines],
        )
        for job in spec.revisions
    ]
    return spec.protocol_version, spec.retain, spec.time_sliced, spec.admitted, jobs


def _with_shared_gpus(summary: NodeSummary, shared: SharedNode | None) -> NodeSummary:
    if not shared:
        return summary
    before = shared.gpu_node.summary.shared_gpus if shared.gpu_node.summary else []
    gpus = [gpu_status(shared.gpu_node.name, gpu, before) for gpu in shared.gpus]
    return summary.replace(shared=usage_column(gpus), models=models_column(gpus), shared_gpus=gpus)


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
