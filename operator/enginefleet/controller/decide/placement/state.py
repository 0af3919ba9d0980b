"""The nodes that hold a release, and how far each has got with its engines."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property

from enginefleet.api.interface import Interface
from enginefleet.api.model_status import Release
from enginefleet.api.names import READY_LABEL_PREFIX
from enginefleet.controller.decide.placement.eligibility import EligibleNode, NodeEngine
from enginefleet.controller.decide.placement.node_replacement import NodeReplacement
from enginefleet.controller.fleet import PoolKey


@dataclass(frozen=True, eq=False)
class Placement:
    """The nodes that were chosen for one release."""

    release: Release
    nodes: Mapping[str, EligibleNode]
    is_everywhere: bool = False
    short_of: frozenset[PoolKey] = frozenset()
    """The pools from which it would take another node, if one became eligible."""
    wants_gpus: bool = False
    """Whether it would take a node on which a GPU became free."""
    replacement: NodeReplacement | None = None
    outvoted: frozenset[str] = frozenset()
    """The nodes with an engine that passed its verification, but whose answers differ from the other GPUs'."""

    @property
    def parts(self) -> Sequence["Placement"]:
        """The placement of each of the release's runtimes."""
        return [self]

    @cached_property
    def classes(self) -> dict[str, list[NodeEngine]]:
        grouped = defaultdict(list)
        for node in self.nodes.values():
            for engine in node.engines:
                grouped[engine.gpu_class].append(engine)
        return dict(sorted(grouped.items()))

    @cached_property
    def ready_classes(self) -> set[str]:
        return {name for name, engines in self.classes.items() if any(engine.is_ready for engine in engines)}

    @cached_property
    def doomed_classes(self) -> set[str]:
        """The GPU classes whose engine is ready nowhere, and would fail on any node."""
        doomed = {name for name, engines in self.classes.items() if any(engine.is_doomed for engine in engines)}
        return doomed - self.ready_classes

    @cached_property
    def ready_nodes(self) -> list[EligibleNode]:
        """The nodes on which every GPU that a pod could get has its engine."""
        return [node for node in self.nodes.values() if self._is_ready(node)]

    @cached_property
    def open_nodes(self) -> list[EligibleNode]:
        """The ready nodes that already have the revision's ready label, so that the scheduler knows of them."""
        label = READY_LABEL_PREFIX + self.release.revision.name
        return [node for node in self.ready_nodes if label in node.node.labels]

    @cached_property
    def usable_nodes(self) -> dict[str, EligibleNode]:
        """The open nodes that take new pods, by name."""
        return {node.name: node for node in self.open_nodes if node.node.schedulable}

    @cached_property
    def working_nodes(self) -> list[EligibleNode]:
        """The nodes that are not open yet, but should become so without anyone's help."""
        done = {node.name for node in self.open_nodes}
        return [
            node
            for node in self.nodes.values()
            if node.name not in done and (self._is_ready(node) or (node.agent_is_up and self._has_work(node)))
        ]

    @cached_property
    def last_verified(self) -> datetime | None:
        reports = [engine.report for node in self.ready_nodes for engine in node.engines]
        return max((report.since for report in reports if report and report.since), default=None)

    @cached_property
    def interface(self) -> Interface | None:
        known = (n.agent.interfaces.get(part.release.revision.name) for part in self.parts for n in part.ready_nodes)
        return next(filter(None, known), None)

    def _has_work(self, node: EligibleNode) -> bool:
        return any(not (e.is_ready or e.problem or e.gpu_class in self.doomed_classes) for e in node.wanted)

    def _is_ready(self, node: EligibleNode) -> bool:
        engines: Sequence[NodeEngine] = node.engines
        if self.release.dra:
            engines = [engine for engine in engines if engine.gpu_class in self.ready_classes]
        return bool(engines) and all(engine.is_ready for engine in engines)


@dataclass(frozen=True, eq=False)
class JointPlacement(Placement):
    """The placement of a release with several runtimes. Each node appears as the runtime that serves there sees it."""

    by_runtime: Sequence[Placement] = ()

    @classmethod
    def of(cls, release: Release, parts: Sequence[Placement]) -> "JointPlacement":
        seen = [node for part in reversed(parts) for node in part.nodes.values()]
        nodes = {node.name: node for node in sorted(seen, key=lambda node: bool(node.wanted))}
        return cls(release, dict(sorted(nodes.items())), by_runtime=parts)

    @property
    def parts(self) -> Sequence[Placement]:
        return self.by_runtime

    @cached_property
    def open_nodes(self) -> list[EligibleNode]:
        return [node for part in self.parts for node in part.open_nodes]
