"""The view of a GpuNode. Parts that repeat across nodes are parsed once and shared."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

from enginefleet.api.gpunode import (
    AgentReport,
    Assignment,
    EngineOrder,
    EngineReport,
    Gpu,
    GpuNodeSpec,
    NodeSummary,
    Offer,
)
from enginefleet.api.interface import Interface
from enginefleet.api.revision import Revision
from enginefleet.api.runtime import Runtime
from enginefleet.api.schema import Json, Schema
from enginefleet.controller.views.interning import compact, parse_shared_ordered
from enginefleet.controller.views.node import Node
from enginefleet.controller.views.raw import interned


@dataclass(frozen=True)
class GpuNodeView:
    name: str
    uid: str
    owner_uid: str | None = None
    spec: GpuNodeSpec | None = None
    agents: Mapping[str, AgentReport] = field(default_factory=dict)
    summary: NodeSummary | None = None

    @cached_property
    def engines(self) -> dict[tuple[str, str], EngineReport]:
        """The engine reports of all runtimes, by revision and GPU class."""
        return {(e.revision, e.gpu_class): e for agent in self.agents.values() for e in agent.engines}

    @property
    def gpu_uuids(self) -> list[str]:
        return sorted({gpu.uuid for agent in self.agents.values() for gpu in agent.gpus})

    @property
    def assignments(self) -> list[Assignment]:
        return self.spec.revisions if self.spec else []

    def order(self, revision: str, gpu_class: str) -> EngineOrder:
        """Returns what the node was last told to do about this engine."""
        jobs = (job for job in self.assignments if job.revision.name == revision)
        found = next((order for job in jobs for order in job.engines if order.gpu_class == gpu_class), None)
        return found or _no_order(gpu_class)

    def describes(self, node: Node | None) -> bool:
        """Whether it belongs to this Node, and not to an earlier machine with the same name."""
        return node is not None and self.owner_uid in (None, node.uid)

    @classmethod
    def parse(cls, raw: Json) -> "GpuNodeView":
        metadata, status = raw["metadata"], raw.get("status", {})
        return cls(
            name=metadata["name"],
            uid=metadata["uid"],
            owner_uid=next((owner["uid"] for owner in metadata.get("ownerReferences", [])), None),
            spec=_spec(raw["spec"]) if "spec" in raw else None,
            agents={name: _report(report) for name, report in status.get("runtimes", {}).items()},
            summary=parse_shared_ordered(NodeSummary, status["summary"]) if "summary" in status else None,
        )


@lru_cache(maxsize=256)
def _no_order(gpu_class: str) -> EngineOrder:
    return EngineOrder(gpu_class=gpu_class)


def _spec(raw: Json) -> GpuNodeSpec:
    parts: dict[str, type[Schema]] = {"revision": Revision, "engines": EngineOrder, "sources": Offer, "peers": Offer}
    jobs = [parse_shared_ordered(Assignment, job, **parts) for job in raw.get("revisions", [])]
    return compact(GpuNodeSpec.model_validate(raw | {"revisions": jobs}))


def _report(raw: Json) -> AgentReport:
    """Parses an agent's report, reusing each engine that has not changed since the last one."""
    interfaces = {
        revision: parse_shared_ordered(Interface, found) for revision, found in raw.get("interfaces", {}).items()
    }
    parts = {
        "runtime": parse_shared_ordered(Runtime, raw["runtime"]),
        "gpus": [compact(Gpu.model_validate(interned(gpu))) for gpu in raw.get("gpus", [])],
        "engines": [parse_shared_ordered(EngineReport, engine) for engine in raw.get("engines", [])],
        "interfaces": interned(interfaces),
        "sources": [*map(sys.intern, raw.get("sources", []))],
    }
    return compact(AgentReport.model_validate(interned(raw) | parts))
