"""Works out why a node does or does not serve a model, with the operator's own placement rules."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from enginefleet.api.model import InferenceModel
from enginefleet.api.model_status import Release
from enginefleet.api.names import READY_LABEL_PREFIX, RUNTIME_LABEL
from enginefleet.api.problem import Problem, Stage
from enginefleet.api.revision import Revision
from enginefleet.api.runtime import Runtime
from enginefleet.cli.validation.server.settings import assumed_serving
from enginefleet.controller.decide.common.pod_problems import reported_problem
from enginefleet.controller.decide.placement.eligibility import NodeEngine, engines_on
from enginefleet.controller.decide.placement.scheduling import why_not_schedulable
from enginefleet.controller.settings import ServingSettings
from enginefleet.controller.views import GpuNodeView, Node, Pod, Role


@dataclass(frozen=True)
class Explanation:
    """Why a node or a GPU class is in its state. `has_log` says whether `enginefleet logs` shows more."""

    summary: str
    problems: Sequence[Problem] = ()
    has_log: bool = False


def wanted_releases(
    model: InferenceModel, gpu_nodes: Collection[GpuNodeView], serving: ServingSettings | None = None
) -> list[Release]:
    """Returns the release that the spec asks for on its own runtime, then on each fallback runtime in use.

    Without the chart's `serving` values, they are inferred from the model's earlier releases.
    """
    serving = serving or assumed_serving(model, [model])
    resource = serving.gpu_resource_for(shares_gpus=model.spec.shares_gpus)
    status, deployed = model.status, model.status.history.deployed
    names = {model.spec.runtime: status.target_revision or (deployed.revision.name if deployed else "")}
    left = {entry.runtime: entry.revision for entry in status.gpu_classes if entry.runtime and entry.revision}
    names |= {runtime: left[runtime] for runtime in model.spec.fallback_runtimes or [] if runtime in left}
    assigned = {job.revision.name: job.revision for node in gpu_nodes for job in node.assignments}
    reported = {name: agent.runtime for node in gpu_nodes for name, agent in node.agents.items()}
    return [
        Release(
            # Only an assignment shows how the chart's defaults complete the spec.
            revision=assigned.get(name)
            or _unassigned_revision(model, name, runtime, reported, list(names)[:index], resource),
            pod=model.spec.pod_settings(),
            drain_seconds=model.spec.rollout.drain_seconds,
            dra=serving.dra.enabled,
            sharing=model.spec.sharing if model.spec.shares_gpus else None,
        )
        for index, (runtime, name) in enumerate(names.items())
    ]


def _unassigned_revision(
    model: InferenceModel, name: str, runtime: str, reported: Mapping[str, Runtime], after: list[str], resource: str
) -> Revision:
    """Builds a stand-in for a revision that no node is assigned yet, with only the fields that select GPUs."""
    spec, status = model.spec, model.status
    return Revision(
        name=name,
        runtime_name=runtime,
        runtime=reported.get(runtime) or Runtime(triton_image=""),
        after=after,
        format=spec.model_format.name,
        source_digest="",
        # Without a target, the limits may be ones that the checkpoint contradicts.
        checkpoint=status.source.checkpoint if status.source and status.target_revision else None,
        engine=spec.build.engine_options(),
        gpus=spec.accelerator_selector.gpu_filter(resource),
    )


def release_for(releases: Sequence[Release], node: Node, gpu_node: GpuNodeView | None) -> Release:
    """Returns the first release whose runtime can use the node, or else that of the model's own runtime."""
    for release in releases:
        has_agent = gpu_node and release.revision.runtime_name in gpu_node.agents
        if gpu_node and has_agent and not all(engine.skipped for engine in engines_on(node, gpu_node, release)):
            return release
    return releases[0]


def explain_node(
    release: Release,
    node: Node,
    gpu_node: GpuNodeView | None,
    pods: Sequence[Pod],
    *,
    asleep: bool = False,
    autoscaled: bool = False,
) -> Explanation:
    """Explains one node. `pods` are the model's Triton pods and the agents' pods on it."""
    servers = [pod for pod in pods if pod.role == Role.SERVER and pod.is_live]
    if explanation := explain_pods(servers, _find_obstacle(release, node, gpu_node, pods)):
        return explanation
    if not node.schedulable:
        return Explanation("holds the engine, but is cordoned or not ready")
    if not (release.dra or node.allocatable.get(release.gpu_resource)):
        return Explanation(f"holds the engine, but offers no {release.gpu_resource}. Check its device plugin")
    if asleep:
        return Explanation("holds the engine, for when the model wakes")
    if release.sharing:
        return Explanation("holds the engine, but no pod was placed here. Pods fill shared GPUs by memory and load")
    if autoscaled:
        return Explanation("holds the engine, but autoscaling needs no pod here, or none of its GPUs is free")
    return Explanation("holds the engine, but no replica was placed here. Raise `replicas`, or free one of its GPUs")


def explain_pods(servers: Sequence[Pod], obstacle: Explanation | None = None) -> Explanation | None:
    """Explains a node from its live Triton pods and any other obstacle. Returns None if it has neither."""
    serving = sum(pod.ready for pod in servers)
    if problems := [problem for pod in servers if (problem := reported_problem(pod, Stage.LOAD))]:
        obstacle = Explanation("a Triton pod cannot start", problems[:1])
    if serving:
        headline = f"serving, with {serving} pod{'s' * (serving > 1)}"
        return (
            Explanation(f"{headline}, but {obstacle.summary}", obstacle.problems, obstacle.has_log)
            if obstacle
            else Explanation(headline)
        )
    if obstacle:
        return Explanation(f"not serving: {obstacle.summary}", obstacle.problems, obstacle.has_log)
    return Explanation("a Triton pod is starting") if servers else None


def _find_obstacle(
    release: Release, node: Node, gpu_node: GpuNodeView | None, pods: Sequence[Pod]
) -> Explanation | None:
    """Returns what keeps the node from holding the release's engine, if anything does."""
    runtime = release.revision.runtime_name
    if why := why_not_schedulable(release.pod, node):
        return Explanation(why)
    agent_pods = [pod for pod in pods if pod.metadata.labels.get(RUNTIME_LABEL) == runtime]
    if gpu_node is None or runtime not in gpu_node.agents:
        return _explain_missing_agent(runtime, agent_pods)
    if f"{READY_LABEL_PREFIX}{release.revision.name}" in node.labels:
        return None
    agent, engines = gpu_node.agents[runtime], engines_on(node, gpu_node, release)
    if not agent.gpus:
        return Explanation("the agent finds no GPU", agent.problems)
    if not engines:
        products = ", ".join(sorted({gpu.product for gpu in agent.gpus}))
        return Explanation(f"acceleratorSelector, or the resource {release.gpu_resource}, selects none of: {products}")
    if not any(pod.ready for pod in agent_pods):
        return _explain_missing_agent(runtime, agent_pods)
    if not release.revision.name:
        return Explanation("there is no revision to build yet")
    is_chosen = any(job.revision.name == release.revision.name for job in gpu_node.assignments)
    if not (is_chosen or any(engine.skipped or engine.report for engine in engines)):
        return Explanation("it is not among the nodes that hold the engine now. `placement` decides how many do")
    return _explain_engines(engines)


def _explain_missing_agent(runtime: str, agent_pods: Sequence[Pod]) -> Explanation:
    if not agent_pods:
        return Explanation(f"no agent of runtime {runtime!r} runs here. Check the chart's agent.nodeSelector")
    complaints = "\n".join(agent_pods[0].complaints)
    problems = [Problem.from_log(complaints, Stage.CHECK)] if complaints else []
    return Explanation(f"the agent's pod {agent_pods[0].metadata.name} is not ready", problems)


def _explain_engines(engines: Sequence[NodeEngine]) -> Explanation:
    def state_of(engine: NodeEngine) -> str:
        if engine.skipped or engine.report is None:
            return "is skipped" if engine.skipped else "waits for its turn"
        detail = f" ({engine.report.message})" if engine.report.message else ""
        return f"is {engine.report.state.lower()}{detail}".replace("is failed", "has failed")

    problems = [problem for engine in engines if (problem := engine.skipped or engine.problem)]
    return Explanation(
        "; ".join(f"{engine.gpu_class} {state_of(engine)}" for engine in engines),
        list({str(problem): problem for problem in problems}.values()),
        has_log=any(problem.stage in (Stage.BUILD, Stage.VERIFY) for problem in problems),
    )
