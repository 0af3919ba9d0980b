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
        BuildLog(gpu_node.name, agent, engine)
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


def _log_rank(build: BuildLog) -> tuple[object, ...]:
    """Ranks failed builds first, then nodes that compiled, and last those that have not begun."""
    engine = build.engine
    has_compiled = engine.origin == "Compiled" or engine.state == EngineState.BUILDING
    return not engine.problem, not has_compiled, engine.state == EngineState.WAITING, build.node
