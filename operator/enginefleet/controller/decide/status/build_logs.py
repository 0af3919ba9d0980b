"""Chooses the node whose build log `enginefleet logs` shows."""

from collections.abc import Iterable
from dataclasses import dataclass

from enginefleet.api.gpunode import PROTOCOL_VERSION, AgentReport, EngineReport, EngineState
from enginefleet.api.model import InferenceModel
from enginefleet.controller.views import GpuNodeView


class NoLogError(Exception):
    """There is no log to show. The message is for the user."""


@dataclass(frozen=True)
class BuildLog:
    node: str
    agent: AgentReport
    engine: EngineReport
    has_order: bool = False
    """Whether the node is told to calibrate the model, or to search on this class."""

    @property
    def path(self) -> str:
        """The URL path at which the node's agent serves the log."""
        return f"/logs/{self.engine.revision}/{self.engine.gpu_class}"

    @property
    def heading(self) -> str:
        return f"Revision {self.engine.revision} on {self.node}, {self.engine.gpu_class}:"

    def not_started(self) -> NoLogError:
        if self.agent.protocol_version != PROTOCOL_VERSION:
            return NoLogError(f"the agent on {self.node} is of another release, and gives no log until it is upgraded")
        return NoLogError(f"{self.node} has not started on {self.engine.gpu_class} yet")


def choose_log(
    model: InferenceModel, gpu_nodes: Iterable[GpuNodeView], node: str | None, gpu_class: str | None
) -> BuildLog:
    """Returns the most useful matching log. Tenants read the errors, so those name only this model's nodes."""
    revisions = {model.status.target_revision or model.status.serving_revision}
    revisions |= {entry.revision for entry in model.status.gpu_classes}
    builds = [
        BuildLog(gpu_node.name, agent, engine, _has_order(gpu_node, engine))
        for gpu_node in gpu_nodes
        for agent in gpu_node.agents.values()
        for engine in agent.engines
        if engine.revision in revisions
    ]
    if not builds:
        hint = f"See `enginefleet explain {model.name} -n {model.namespace}`"
        raise NoLogError(f"no node has begun to build {model.name}, so there is no log. {hint}")
    if matching := [b for b in builds if node in (None, b.node) and gpu_class in (None, b.engine.gpu_class)]:
        return min(matching, key=_log_rank)
    known = sorted(f"{build.engine.gpu_class} on {build.node}" for build in builds)
    raise NoLogError(
        f"no such build of {model.name} is known, only: {', '.join(known[:10])}{', ...' * (len(known) > 10)}"
    )


def _has_order(gpu_node: GpuNodeView, engine: EngineReport) -> bool:
    return any(
        assignment.calibrate or any(order.gpu_class == engine.gpu_class for order in assignment.searches)
        for assignment in gpu_node.assignments
        if assignment.revision.name == engine.revision
    )


def _log_rank(build: BuildLog) -> tuple[object, ...]:
    """Ranks failed builds first, then nodes that calibrate or search, then those that compiled, and waits last."""
    engine = build.engine
    has_compiled = engine.origin == "Compiled" or engine.state == EngineState.BUILDING
    failed = not engine.problem, not engine.attempts
    return *failed, not build.has_order, not has_compiled, engine.state == EngineState.WAITING, build.node
