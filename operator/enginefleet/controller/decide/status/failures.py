"""Collects a model's current failures, the most severe first."""

from collections.abc import Iterator, Sequence
from datetime import timedelta

from enginefleet.api.model_status import FailureInfo, History
from enginefleet.api.phases import phase_of
from enginefleet.api.problem import Problem, Scope, Stage
from enginefleet.api.waits import WaitReason
from enginefleet.controller.decide.common.pod_problems import SCHEDULING_GRACE, is_unschedulable, unschedulable_problem
from enginefleet.controller.decide.common.waiting import ModelWait
from enginefleet.controller.decide.common.workload import Workload
from enginefleet.controller.decide.placement.state import Placement
from enginefleet.controller.decide.rollout.deploy import Hold
from enginefleet.controller.decide.rollout.sleep import wake_problem
from enginefleet.controller.decide.status.decisions import Decisions
from enginefleet.controller.fleet import Fleet
from enginefleet.diagnosis import Reason

_LOOK_FOR_NODES_EVERY = timedelta(seconds=30)


def current_failures(decisions: Decisions) -> list[FailureInfo]:
    rollout, workload, history = decisions.rollout, decisions.workload, decisions.rollout.history
    whole_model = [
        *decisions.traffic.door.problems,
        decisions.target.problem,
        decisions.source.problem,
        wake_problem(history, workload),
        *decisions.snapshot.refusals,
        history.failed_rollout.problem if history.failed_rollout else None,
        rollout.obstacle if isinstance(rollout.obstacle, Problem) else None,
        rollout.obstacle.cause if isinstance(rollout.obstacle, Hold) else None,
        _refused_pods(history, workload),
    ]
    by_class = [failure for placement in decisions.placements for failure in _engine_failures(placement)]
    is_gpu_coming = isinstance(rollout.obstacle, ModelWait) and rollout.obstacle.reason == WaitReason.STOPPING_POD
    no_nodes = None if is_gpu_coming else _lack_of_nodes(rollout.target, history, workload, decisions.snapshot.fleet)
    in_service = _serving_engine_failures(rollout.target, history)
    return _by_severity(whole_model, [*by_class, *in_service, *rollout.failing_pods], no_nodes)


def _engine_failures(placement: Placement) -> list[FailureInfo]:
    """Returns one failure for each GPU class, stage and reason."""
    found: dict[tuple[str, str, str], FailureInfo] = {}
    for name, engines in placement.classes.items():
        for engine in engines:
            if (problem := engine.problem) and (key := (name, problem.stage, problem.reason)) not in found:
                found[key] = FailureInfo(**dict(problem), gpu_class=name, node=engine.node)
    return list(found.values())


def _serving_engine_failures(target: Placement | None, history: History) -> Iterator[FailureInfo]:
    """Yields a failure for each serving engine whose rebuild after an upgrade fails the accuracy check.

    Both come from the same inputs, so the engine that serves is probably wrong too.
    """
    serving = history.deployed.revision if history.deployed else None
    if not (target and serving and serving.is_outdated):
        return
    asked = target.release.revision
    rebuilt = serving.replace(conversion=asked.conversion)
    for failure in (failure for part in target.parts for failure in _engine_failures(part)):
        name = failure.gpu_class or ""
        if failure.reason == Reason.ACCURACY_LOSS and rebuilt.engine_key("", name) == asked.engine_key("", name):
            reason = Reason.SERVING_FAILED_ENGINE
            message = (
                f"revision {serving.name} still serves, and its rebuild fails the accuracy check: {failure.message}"
            )
            yield failure.replace(reason=reason.value, message=message, remedy=reason.remedy)


def _refused_pods(history: History, workload: Workload) -> Problem | None:
    """Reports pods that the API server refuses. Rollouts and scaling expect a full quota, and handle it."""
    is_replacing = _is_replacing_pods(history, workload)
    own = workload.of(history.deployed)
    is_scaling = history.scaling and len(own.live) >= workload.needed_replicas
    if not own.refusal or ((is_replacing or is_scaling) and own.is_over_quota):
        return None
    return Problem.of(Reason.POD_REJECTED, own.refusal, Stage.LOAD, Scope.MODEL)


def _lack_of_nodes(target: Placement | None, history: History, workload: Workload, fleet: Fleet) -> Problem | None:
    """Reports that no node can hold the target, or that a pod of the deployed release is unschedulable."""
    if target is None or target.working_nodes:
        return None
    # A node whose agent has gone may have lost its GPUs too, so a new model cannot count on it.
    runtimes = {part.revision.runtime_name for part in target.release.parts}
    nodes = (node for node in target.nodes.values() if history.deployed or runtimes & fleet.agents_up(node.name))
    engines = [engine for node in nodes for engine in node.engines]
    if not target.ready_nodes and all(engine.skipped for engine in engines):
        workload.context.run_again_in(_LOOK_FOR_NODES_EVERY)  # a node without GPUs is in no class, and triggers no plan
        causes = [engine.skipped for engine in engines if engine.skipped]
        cause = min(causes or _why_no_node(target, fleet), key=lambda p: p.reason != Reason.UNUSABLE_GPU_ON_NODE)
        return cause.replace(stage=Stage.SCHEDULE)
    verified, context = target.last_verified, workload.context
    # The scheduler's messages from before a node gained its engine are stale.
    is_stale = (
        verified
        and abs(verified - context.now) < SCHEDULING_GRACE
        and not context.has_passed(SCHEDULING_GRACE, verified)
    )
    if is_stale or _is_replacing_pods(history, workload):
        return None
    # Scaling has its own words for a pod that it added, if the load suffers from the wait.
    if history.scaling and len(workload.placed) >= workload.needed_replicas:
        return None
    pending = workload.of(history.deployed).pending
    return next((unschedulable_problem(pod) for pod in pending if is_unschedulable(pod, context)), None)


def _by_severity(
    whole_model: Sequence[Problem | None], by_class: Sequence[FailureInfo], last: Problem | None
) -> list[FailureInfo]:
    """Puts causes before their effects, and failures that need a person before those that are retried."""
    problems = [*whole_model, *sorted(by_class, key=lambda failure: failure.transient), last]
    return [FailureInfo(**dict(problem)) for problem in problems if problem]


def _is_replacing_pods(history: History, workload: Workload) -> bool:
    has_old_pods = phase_of(history).is_rolling_out and bool(workload.without(history.deployed).running)
    return history.is_handing_over or has_old_pods


def _why_no_node(target: Placement, fleet: Fleet) -> Iterator[Problem]:
    runtime = target.release.revision.runtime_name
    classes = sorted(gpu_class for name, gpu_class in fleet.pools if name == runtime)
    if classes:
        message = f"no allowed node has a running agent and a GPU that fits; the GPU classes are {', '.join(classes)}"
    else:
        agents = [
            agent
            for name in fleet.gpu_nodes
            if runtime in fleet.agents_up(name) and (agent := fleet.agent(name, runtime))
        ]
        yield from (problem for agent in agents for problem in agent.problems)
        message = f"{len(agents)} nodes have a running agent of runtime {runtime!r}, and none has a GPU"
    yield Problem.of(Reason.NO_ELIGIBLE_NODES, message, scope=Scope.MODEL)
