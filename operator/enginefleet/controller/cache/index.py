"""File each object under the model or node that it matters to, and say whose plans a change touches."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, MutableMapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, TypeVar

from enginefleet.api.gpunode import EngineState
from enginefleet.api.model import InferenceModel
from enginefleet.api.names import MODEL_LABEL, NAMESPACE_LABEL, is_our_node_label, revision_stem, short_name
from enginefleet.api.tokens import Tokens
from enginefleet.controller.cache.plan_record import PlanRecord
from enginefleet.controller.decide.model import ModelPlan
from enginefleet.controller.decide.source.tokens import choose_tokens
from enginefleet.controller.fleet import Fleet, PoolKey
from enginefleet.controller.settings import Settings
from enginefleet.controller.snapshot import LiveObjects, ModelKey, ModelSnapshot, NodeSnapshot, ObjectKey
from enginefleet.controller.views import GpuNodeView, OwnedObject, Pod, Role
from enginefleet.controller.views.model import UnreadableModel
from enginefleet.kube import kinds

_Key = TypeVar("_Key", bound=Hashable)
_Value = TypeVar("_Value")


@dataclass
class Affected:
    models: set[ModelKey] = field(default_factory=set)
    nodes: set[str] = field(default_factory=set)
    is_progress: bool = False
    """Whether the models would only learn of a step forward, which many more may be about to follow."""


class Index:
    def __init__(self, settings: Settings) -> None:
        self.settings, self.fleet = settings, Fleet()
        self.plans: dict[ModelKey, PlanRecord] = {}
        self._models: dict[ModelKey, dict[str, InferenceModel | UnreadableModel]] = {}
        self._objects: dict[ModelKey, dict[ObjectKey, OwnedObject | Pod]] = {}
        self._holders: dict[str, dict[ObjectKey, OwnedObject | Pod]] = {}
        self._unplanned: dict[str, dict[ModelKey, bool]] = {}
        """By short name, which is all that a revision's name tells."""
        self._nodes_in_doubt: defaultdict[str, set[str]] = defaultdict(set)
        self._assigned: dict[str, dict[str, bool]] = {}
        """By revision and node: True where it is assigned, False where it is only retained."""
        self._planned_on: dict[str, dict[ModelKey, bool]] = {}
        self._planned_for: dict[str, ModelKey] = {}

    def everything(self) -> Affected:
        fleet = self.fleet
        return Affected({*self._models, *self._objects}, {*fleet.nodes, *fleet.gpu_nodes, *self._holders})

    def put(self, key: ObjectKey, old: Any, new: Any) -> Affected:
        """`old` and `new` are views, or None."""
        kind, namespace, name = key
        if kind == kinds.INFERENCE_MODEL:
            owner = ModelKey(namespace, short_name(name))
            _file(self._models, owner, name, new if new and not new.metadata.deletion_timestamp else None)
            self._note_unplanned(owner)
            return Affected({owner}, is_progress=_only_reports_more(old, new))
        if kind in (kinds.NODE, kinds.GPU_NODE):
            return self._put_node(kind, name, new)
        touched = Affected()
        for view, is_there in ((old, False), (new, True)):
            if view:
                self._put_object(key, view, is_there, touched)
        return touched

    def model(self, key: ModelKey) -> InferenceModel | UnreadableModel | None:
        """Two names can shorten to the same one. The older model then has it."""
        return min(self._models.get(key, {}).values(), key=lambda m: str(m.metadata.creation_timestamp), default=None)

    def objects(self, key: ModelKey) -> LiveObjects:
        return dict(self._objects.get(key, {}))

    def model_snapshot(self, model: InferenceModel, now: datetime) -> ModelSnapshot:
        key, history = ModelKey(model.namespace, model.short_name), model.status.history
        known = [part.revision.name for release in history.releases for part in release.parts]
        known.append(model.status.target_revision or "")
        held = {name: {node for node, assigned in self._assigned.get(name, {}).items() if assigned} for name in known}
        # A node that waits for its turn is not told so, and only the last plan knows of it.
        if plan := self.plans.get(key):
            held |= plan.held
        revisions = [*known, *filter(None, (entry.revision for entry in model.status.gpu_classes))]
        nodes = (node for revision in revisions for node in self._assigned.get(revision, {}))
        assigned = (job for node in nodes for job in self.fleet.gpu_nodes[node].assignments)
        tokens = choose_tokens(model, plan.tokens if plan else None, assigned, Tokens.generate(model.metadata))
        return ModelSnapshot(now, self.settings, model, self.fleet, tokens, self.objects(key), held)

    def node_snapshot(self, name: str) -> NodeSnapshot:
        gpu_node = self.fleet.gpu_nodes.get(name)
        assignments = gpu_node.assignments if gpu_node else []
        on_disk = {revision for agent in self.fleet.agents(name).values() for revision in agent.interfaces}
        stems = {revision_stem(revision) for revision in [*on_disk, *(job.revision.name for job in assignments)]}
        for stem in stems & self._unplanned.keys():
            self._nodes_in_doubt[stem].add(name)
        # The pods of a deleted model still mount its files while they drain.
        mounted = {pod.revision for pod in self.fleet.pods_on(name, Role.SERVER) if not pod.has_ended}
        return NodeSnapshot(
            settings=self.settings,
            node=self.fleet.nodes.get(name),
            gpu_node=gpu_node,
            agents_up=self.fleet.agents_up(name),
            holders=dict(self._holders.get(name, {})),
            duties=[self.plans[key].duties[name] for key in sorted(self._planned_on.get(name, {}))],
            unplanned=[
                job
                for job in assignments
                if (job.namespace, short_name(job.model)) in self._unplanned.get(short_name(job.model), {})
            ],
            kept={revision for revision in on_disk if revision in mounted or self._is_kept(revision, name)},
        )

    def spread_of(self, key: ModelKey) -> Collection[str]:
        """A model's nodes, for as long as it is not on all of them."""
        plan = self.plans.get(key)
        return plan.duties.keys() if plan and plan.is_spreading else ()

    def widest_spread(self, node: str) -> int:
        """How many nodes the largest of this node's models has, of those that are not yet on all of theirs."""
        return max((len(self.spread_of(key)) for key in self._planned_on.get(node, {})), default=0)

    def record(self, key: ModelKey, made: ModelPlan | None) -> set[str]:
        """Remember a model's plan, or that it is gone. Returns the nodes that must follow."""
        last, plan = self.plans.pop(key, None), made and PlanRecord.of(made)
        before, after = last.duties if last else {}, plan.duties if plan else {}
        nodes = {node for node in before.keys() | after.keys() if before.get(node) != after.get(node)}
        for node in before.keys() ^ after.keys():
            _file(self._planned_on, node, key, node in after or None)
        for revision in last.revisions if last else ():
            self._planned_for.pop(revision, None)
        if plan:
            self.plans[key] = plan
            self._planned_for |= dict.fromkeys(plan.revisions, key)
        if (last and (last.revisions, last.everywhere)) != (plan and (plan.revisions, plan.everywhere)):
            revisions = (revision for either in (last, plan) if either for revision in either.revisions)
            nodes.update(node for revision in revisions for node in self._assigned.get(revision, {}))
        self._note_unplanned(key)
        return nodes if last else nodes | self._nodes_in_doubt.pop(key.short_name, set())

    def forget_plans(self) -> None:
        """Another replica may have acted since they were made."""
        for key in list(self.plans):
            self.record(key, None)

    def _note_unplanned(self, key: ModelKey) -> None:
        _file(self._unplanned, key.short_name, key, (key in self._models and key not in self.plans) or None)

    def _is_kept(self, revision: str, node: str) -> bool:
        if owner := self._planned_for.get(revision):
            return self.plans[owner].everywhere or node in self.plans[owner].duties
        return revision_stem(revision) in self._unplanned

    def _put_object(self, key: ObjectKey, view: OwnedObject | Pod, is_there: bool, touched: Affected) -> None:
        kind, namespace, name = key
        labels, value = view.metadata.labels, view if is_there else None
        # Anyone can put our labels on an object, but not in our namespace.
        is_ours = namespace == self.settings.namespace
        if isinstance(view, Pod) and view.node and (view.role == Role.SERVER or (is_ours and view.role == Role.AGENT)):
            _file(self.fleet.pods, view.node, (namespace, name), view if is_there else None)
            touched.nodes.add(view.node)
            if view.role == Role.AGENT:
                touched.models |= self._hear_of_standing(view.node, self.fleet.pools_of(view.node))
        if model := labels.get(MODEL_LABEL):
            if isinstance(view, OwnedObject) and kind == kinds.VOLUME:
                namespace = view.spec.get("claimRef", {}).get("namespace", "")
            owner = ModelKey(labels.get(NAMESPACE_LABEL, namespace) if is_ours else namespace, model)
            _file(self._objects, owner, key, value)
            touched.models.add(owner)
        elif isinstance(view, Pod) and is_ours and view.role == Role.HOLDER:
            _file(self._holders, view.pinned_node, key, value)
            touched.nodes.add(view.pinned_node)

    def _put_node(self, kind: kinds.Kind, name: str, new: Any) -> Affected:
        fleet = self.fleet
        standing, free, pools = self._standing(name), self._free(name), fleet.pools_of(name)
        before, known_pools = fleet.gpu_nodes.get(name), set(fleet.pools)
        fleet.leave_pools(name)
        table: dict[str, Any] = fleet.nodes if kind == kinds.NODE else fleet.gpu_nodes
        table.update({name: new}) if new else table.pop(name, None)
        fleet.join_pools(name)
        after = fleet.gpu_nodes.get(name)
        if before is not after:
            self._note_assignments(name, before, after)

        if fleet.pools.keys() != known_pools:
            return Affected(set(self.plans), {name})
        if self._standing(name) != standing:
            return Affected(self._hear_of_standing(name, pools | fleet.pools_of(name)), {name})
        models = {key for key in self._planned_on.get(name, {}) if not self.plans[key].is_at_rest}
        was, now = (before.engines, after.engines) if before and after and before is not after else ({}, {})
        changed = [engine for engine in was.keys() | now.keys() if was.get(engine) != now.get(engine)]
        models.update(self._planned_for[revision] for revision, _ in changed if revision in self._planned_for)
        # A node that loses an engine must lose its label at once.
        has_lost = any(engine in was and was[engine].state == EngineState.READY for engine in changed)
        if has_freed := self._free(name) > free:
            models.update(key for key, plan in self.plans.items() if plan.wants_gpus)
        return Affected(models, {name}, is_progress=not (has_lost or has_freed))

    def _hear_of_standing(self, node: str, pools: Iterable[PoolKey]) -> set[ModelKey]:
        seekers = (key for key, plan in self.plans.items() if plan.wants_gpus or not plan.wants_nodes.isdisjoint(pools))
        return {*self._planned_on.get(node, {}), *seekers}

    def _standing(self, name: str) -> object:
        """All that decides whether a model can use the node."""
        node = self.fleet.nodes.get(name)
        return node and (
            {key: value for key, value in node.labels.items() if not is_our_node_label(key)},
            (node.taints, node.allocatable, node.schedulable),
            {
                runtime: (a.runtime, a.gpus, a.problems, a.protocol_version, a.url, a.certificate)
                for runtime, a in self.fleet.agents(name).items()
            },
        )

    def _free(self, name: str) -> int:
        return sum(sum((agent.free_gpus or {}).values()) for agent in self.fleet.agents(name).values())

    def _note_assignments(self, name: str, before: GpuNodeView | None, after: GpuNodeView | None) -> None:
        was, now = (
            dict.fromkeys(view.spec.retain, False) | {job.revision.name: True for job in view.assignments}
            if view and view.spec
            else {}
            for view in (before, after)
        )
        for revision in was.keys() | now.keys():
            _file(self._assigned, revision, name, now.get(revision))


def _only_reports_more(old: object, new: object) -> bool:
    """Of a model's status, only the history holds decisions that a next plan carries on from."""

    def essence(model: InferenceModel) -> object:
        return model.metadata.replace(resource_version=""), model.status.history, model.status.source

    return isinstance(old, InferenceModel) and isinstance(new, InferenceModel) and essence(old) == essence(new)


def _file(table: MutableMapping[Any, dict[_Key, _Value]], group: Hashable, key: _Key, value: _Value | None) -> None:
    """None removes, and an empty group goes too."""
    if value is not None:
        table.setdefault(group, {})[key] = value
    elif group in table:
        table[group].pop(key, None)
        if not table[group]:
            del table[group]
