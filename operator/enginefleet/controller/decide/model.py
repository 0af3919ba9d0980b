"""Everything that one model should have, given a snapshot."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta

from enginefleet.api.gpunode import Assignment
from enginefleet.api.model import InferenceModel
from enginefleet.api.model_status import FailureInfo, ModelState, ModelStatus, Release
from enginefleet.api.problem import Problem, Stage
from enginefleet.controller.decide.assignments import Needs, assign, lacks_source
from enginefleet.controller.decide.classes import engine_failures
from enginefleet.controller.decide.placement import Placement, place
from enginefleet.controller.decide.rollout import RolloutState, decide_rollout
from enginefleet.controller.decide.source import SourceState, observe_source
from enginefleet.controller.decide.status import Findings, summarise
from enginefleet.controller.decide.target import check_before_fetching, target_release
from enginefleet.controller.decide.workload import Workload, load_failures
from enginefleet.controller.manifests import idle_pods, serving, volumes
from enginefleet.controller.manifests.common import Desired
from enginefleet.controller.manifests.source_pod import source_pod
from enginefleet.controller.snapshot import Role, Snapshot
from enginefleet.controller.views import Pod
from enginefleet.diagnosis import Failure, Reason
from enginefleet.kube.kinds import DEPLOYMENT


@dataclass(frozen=True)
class ModelPlan:
    model: InferenceModel
    status: ModelStatus
    objects: Sequence[Desired]
    placements: Sequence[Placement]
    """The target's first, then those of the releases that serve or may have to again."""
    assignments: Mapping[str, Sequence[Assignment]]
    """By node."""
    revisions: frozenset[str]
    """Those that stay on any node that has them."""
    stranded_pods: Sequence[Pod]
    failures: Sequence[FailureInfo]


def plan_model(model: InferenceModel, snapshot: Snapshot) -> ModelPlan:
    source = observe_source(model, snapshot)
    if model.spec.suspend:
        source = SourceState(model.status.source, source.is_current and source.pinned == model.status.source)
    release, spec_problem = _target(model, source, snapshot)
    history = model.status.history
    placed = {r.id: r for r in (release, history.deployed, history.last_good) if r}
    by_release = {key: place(model, value, snapshot) for key, value in placed.items()}

    def placement_of(wanted: Release | None) -> Placement | None:
        return by_release[wanted.id] if wanted else None

    placements = list(by_release.values())
    target = placement_of(release)
    workload = Workload(snapshot.pods_of(model, Role.SERVER), snapshot.now, target.last_verified if target else None)
    failing_pods = load_failures(workload, model.spec.replicas, placements, snapshot)
    rollout = decide_rollout(model, target, placement_of(history.deployed), workload, failing_pods)
    deployed = placement_of(rollout.history.deployed)

    failures = _failures(model, snapshot, [spec_problem, source.problem], placements, rollout, failing_pods)
    failures += _scheduling_failures(model, target, workload, snapshot)
    is_refused = model.metadata.uid in snapshot.refusals
    status = summarise(model, Findings(source, target, deployed, rollout, workload, failures, failing_pods, is_refused))

    objects = _serving_objects(model, snapshot, placements, deployed, rollout)
    if not (model.spec.suspend or source.stalled or spec_problem) and _needs_source_pod(model, source, placements):
        objects.append(source_pod(model, source.pinned if source.is_current else None, snapshot.settings))
    if unplaced := _unplaced_replicas(model, target, deployed, workload, snapshot):
        assert target is not None
        objects.append(idle_pods.placeholders(model, target.release, unplaced, snapshot.settings))
    in_use = {p.release.revision.name for p in placements} | {pod.revision for pod in workload.running}
    return ModelPlan(
        model=model,
        status=status,
        objects=objects,
        placements=placements,
        assignments=_assignments(model, placements, source, workload),
        revisions=frozenset(filter(None, [*in_use, rollout.history.previous_revision])),
        stranded_pods=_stranded(workload, placements),
        failures=failures,
    )


def hold_model(model: InferenceModel, problem: Problem, snapshot: Snapshot) -> ModelPlan:
    """Keep what serves, as `suspend` would, and say why."""
    held = model.replace(spec=model.spec.replace(suspend=True))
    plan = plan_model(held, replace(snapshot, refusals={model.metadata.uid: problem}))
    state = ModelState.DEGRADED if plan.status.available_replicas else ModelState.FAILED
    return replace(plan, status=plan.status.replace(state=state))


def _target(model: InferenceModel, source: SourceState, snapshot: Snapshot) -> tuple[Release | None, Problem | None]:
    if model.spec.suspend:
        return model.status.history.deployed, None
    try:
        check_before_fetching(model, snapshot.settings)
        pinned = source.pinned if source.is_current else None
        return (target_release(model, pinned, snapshot.settings) if pinned else None), None
    except Failure as failure:
        return None, Problem.from_failure(failure)


def _failures(
    model: InferenceModel,
    snapshot: Snapshot,
    early: Sequence[Problem | None],
    placements: Sequence[Placement],
    rollout: RolloutState,
    failing_pods: Sequence[FailureInfo],
) -> list[FailureInfo]:
    """Causes before their effects, and what needs a person before what is retried."""
    deployment = snapshot.children.get((DEPLOYMENT, model.namespace, model.short_name))
    no_pods = deployment and deployment.cannot_create_pods
    setback = rollout.history.failed_rollout
    whole_model = [
        *early,
        snapshot.refusals.get(model.metadata.uid),
        setback.problem if setback else None,
        Problem.of(Reason.POD_REJECTED, no_pods, Stage.LOAD) if no_pods else None,
    ]
    by_class = [failure for placement in placements for failure in engine_failures(placement)]
    by_class = sorted([*by_class, *failing_pods], key=lambda failure: failure.transient)
    return [FailureInfo(**dict(problem)) for problem in whole_model if problem] + by_class


def _scheduling_failures(
    model: InferenceModel, target: Placement | None, workload: Workload, snapshot: Snapshot
) -> list[FailureInfo]:
    if target is None or target.working_sites:
        return []
    copies = [copy for site in target.sites.values() if site.agent_is_up for copy in site.copies]
    if not target.ready_sites and all(copy.skipped for copy in copies):
        runtime = target.release.revision.runtime_name
        up = [node for node in snapshot.gpu_nodes.values() if snapshot.agent_is_up(node.name, runtime)]
        agents = [node.agents[runtime] for node in up if runtime in node.agents]
        message = f"{len(agents)} nodes have a running agent of runtime {runtime!r}, and none has a GPU that fits"
        causes = [copy.skipped for copy in copies if copy.skipped]
        causes += [] if any(agent.gpus for agent in agents) else [p for agent in agents for p in agent.problems]
        cause = min(
            causes,
            key=lambda problem: problem.reason != Reason.UNUSABLE_GPU_ON_NODE,
            default=Problem.of(Reason.NO_ELIGIBLE_NODES, message),
        )
        return [FailureInfo(**dict(cause.replace(stage=Stage.SCHEDULE)))]
    # While old pods make way, a new one is expected to wait for their GPU, though not for ever.
    is_rolling = len(workload.of(target.release).running) < len(workload.running)
    patience = timedelta(seconds=model.spec.rollout.progress_deadline_seconds if is_rolling else 0)
    pending = [pod for pod in workload.unschedulable if pod.last_step and workload.now - pod.last_step >= patience]
    return [
        FailureInfo(**dict(Problem.of(Reason.UNSCHEDULABLE, pod.unschedulable or "", Stage.SCHEDULE)))
        for pod in pending[:1]
    ]


def _serving_objects(
    model: InferenceModel,
    snapshot: Snapshot,
    placements: Sequence[Placement],
    deployed: Placement | None,
    rollout: RolloutState,
) -> list[Desired]:
    objects = [serving.service(model)]
    # Made while the engines build, so that the claim is bound by the time a pod needs it.
    for placement in {p.release.revision.name: p for p in reversed(placements)}.values():
        revision = placement.release.revision
        objects += [volumes.volume(model, revision, snapshot.settings), volumes.claim(model, revision)]
        if placement.release.dra and placement.ready_classes:
            products = {placement.classes[name][0].gpus[0].product for name in placement.ready_classes}
            objects.append(serving.gpu_claim_template(model, revision, sorted(products), snapshot.settings))
    if deployed:
        objects.append(serving.deployment(model, deployed.release, rollout.max_unavailable))
        objects.append(serving.disruption_budget(model))
    return objects


def _needs_source_pod(model: InferenceModel, source: SourceState, placements: Sequence[Placement]) -> bool:
    if not (source.is_current and source.pinned):
        return True
    return any(
        lacks_source(model, placement, placements)
        for placement in placements
        if placement.release.revision.source_digest == source.pinned.digest
    )


def _assignments(
    model: InferenceModel, placements: Sequence[Placement], source: SourceState, workload: Workload
) -> dict[str, list[Assignment]]:
    needs = Needs(
        source=source.pinned,
        source_pod=source.offer,
        urgent=len(workload.available) < model.spec.replicas,
        recheck={pod.node: pod.metadata.uid for pod in workload.live if pod.node and pod.complaints},
    )
    by_node: dict[str, dict[str, Assignment]] = {}
    for placement in placements:
        others = [other for other in placements if other is not placement]
        revision = placement.release.revision
        for node, assignment in assign(model, placement, others, needs).items():
            agent = placement.sites[node].agent
            # An upgraded agent can keep an older runtime's engines, but can make no more of them.
            if placement is placements[0] or agent.runtime == revision.runtime or revision.name in agent.interfaces:
                by_node.setdefault(node, {}).setdefault(revision.name, assignment)
    return {node: list(assignments.values()) for node, assignments in by_node.items()}


def _unplaced_replicas(
    model: InferenceModel,
    target: Placement | None,
    deployed: Placement | None,
    workload: Workload,
    snapshot: Snapshot,
) -> int:
    """Replicas that only a new node could take."""
    if not target or target.release.dra or not snapshot.settings.placeholder_priority_class:
        return 0
    copies = [copy for copies in target.classes.values() for copy in copies]
    if any(copy.has_stalled for copy in copies) and not target.ready_sites:
        return 0  # more nodes would only fail the same way
    waiting = len(workload.unschedulable) if deployed else model.spec.replicas
    placed = sum(bool(pod.node) for pod in workload.live)
    coming = sum(site.capacity for site in target.working_sites)
    return max(min(waiting, model.spec.replicas - placed) - coming, 0)


def _stranded(workload: Workload, placements: Sequence[Placement]) -> list[Pod]:
    """Removing a label evicts nothing, so a pod that cannot start on its node has to be sent away."""
    known = {placement.release.revision.name for placement in placements}
    held = {(p.release.revision.name, site.node.name) for p in placements for site in p.ready_sites}
    return [
        pod
        for pod in workload.live
        if pod.node and not pod.ready and pod.revision in known and (pod.revision, pod.node) not in held
    ]
