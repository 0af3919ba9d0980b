"""Indexes the cached objects by model and by node, builds snapshots, and works out what each change affects."""

from collections import defaultdict, deque
from collections.abc import Hashable, MutableMapping
from dataclasses import replace
from datetime import datetime
from itertools import islice
from typing import Any, TypeVar

from enginefleet.api.gpunode import EngineState
from enginefleet.api.model import InferenceModel
from enginefleet.api.names import MODEL_LABEL, NAMESPACE_LABEL, is_our_node_label, revision_stem, short_name
from enginefleet.api.tokens import Tokens
from enginefleet.controller.cache.plan_record import NodeChange, PlanRecord
from enginefleet.controller.decide.source.tokens import choose_tokens
from enginefleet.controller.fleet import Fleet
from enginefleet.controller.settings import Settings
from enginefleet.controller.snapshot import (
    Key,
    LiveObjects,
    ModelKey,
    ModelSnapshot,
    NodeKey,
    NodeRequirements,
    NodeSnapshot,
    ObjectKey,
    Sleeper,
)
from enginefleet.controller.views import GpuNodeView, OwnedObject, Pod, Role
from enginefleet.controller.views.model import UnreadableModel
from enginefleet.kube import kinds

_Key = TypeVar("_Key", bound=Hashable)
_Value = TypeVar("_Value")
_NODE_CHANGES_KEPT = 1000

Affected = dict[Key, float]
"""The keys to reconcile, each with the seconds that it may wait."""


class Index:
    """The cache's indexes, and each model's last plan. Callers hold the cache's lock."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.fleet = settings, Fleet(uses_dra=settings.serving.dra.enabled)
        self.plans: dict[ModelKey, PlanRecord] = {}
        self._models: dict[ModelKey, dict[str, InferenceModel | UnreadableModel]] = {}
        self._objects: dict[ModelKey, dict[ObjectKey, OwnedObject | Pod]] = {}
        self._holders: dict[str, dict[ObjectKey, OwnedObject | Pod]] = {}
        self._unplanned: dict[str, dict[ModelKey, bool]] = {}
        """The models that have no plan yet, by short name, which is all that a revision's name tells."""
        self._nodes_awaiting_plan: defaultdict[str, set[str]] = defaultdict(set)
        """By short name, the nodes that keep an unplanned model's files until its plan says otherwise."""
        self._assigned: dict[str, dict[str, bool]] = {}
        """For each revision and node, True if the GpuNode assigns the revision and False if it only retains it."""
        self._models_by_node: dict[str, dict[ModelKey, bool]] = {}
        self._model_by_revision: dict[str, ModelKey] = {}
        self._sleepers: dict[str, dict[str, Sleeper]] = {}
        """The models that may sleep, by namespace and short name."""
        self.node_change_count = 0
        self._node_changes = deque[NodeChange](maxlen=_NODE_CHANGES_KEPT)
        """The latest changes to nodes, newest first, for plans that were being made meanwhile."""

    def everything(self) -> Affected:
        nodes = {*self.fleet.nodes, *self.fleet.gpu_nodes, *self._holders}
        return dict.fromkeys([*self._models, *self._objects, *map(NodeKey, nodes)], 0)

    def put(self, key: ObjectKey, old: Any, new: Any) -> Affected:
        """Replaces an object's view. `old` is None for a new object, and `new` for a deleted one."""
        kind, namespace, name = key
        if kind == kinds.INFERENCE_MODEL:
            owner = ModelKey(namespace, short_name(name))
            _put(self._models, owner, name, new if new and not new.metadata.deletion_timestamp else None)
            self._note_unplanned(owner)
            plan = self.plans.get(owner)
            return {owner: plan.slack_seconds if plan and _is_progress_report(old, new) else 0}
        if kind in (kinds.NODE, kinds.GPU_NODE):
            return self._affected_by(self._put_node(kind, name, new))
        removed = self._put_object(key, old, is_there=False) if old else {}
        return removed | (self._put_object(key, new, is_there=True) if new else {})

    def model(self, key: ModelKey) -> InferenceModel | UnreadableModel | None:
        """Returns the model with this key. If two names shorten to the same one, the older model has it."""
        return min(self._models.get(key, {}).values(), key=lambda m: str(m.metadata.creation_timestamp), default=None)

    def objects(self, key: ModelKey) -> LiveObjects:
        return dict(self._objects.get(key, {}))

    def model_snapshot(self, model: InferenceModel, now: datetime) -> ModelSnapshot:
        """Returns a snapshot that later changes do not affect, so that it can be planned without the lock."""
        key, history = ModelKey(model.namespace, model.short_name), model.status.history
        known = [part.revision.name for release in history.releases for part in release.parts]
        known.append(model.status.target_revision or "")
        known += [name for spec in history.release_specs.values() for name in spec.revisions if name in self._assigned]
        held = {name: {node for node, assigned in self._assigned.get(name, {}).items() if assigned} for name in known}
        # A node that waits for a peer has no assignment yet, so only the last plan knows that it was chosen.
        if plan := self.plans.get(key):
            held |= plan.held
        revisions = [*known, *filter(None, (entry.revision for entry in model.status.gpu_classes))]
        nodes = (node for revision in revisions for node in self._assigned.get(revision, {}))
        assigned = (job for node in nodes for job in self.fleet.gpu_nodes[node].assignments)
        tokens = choose_tokens(model, plan.tokens if plan else None, assigned, Tokens.generate(model.metadata))
        snapshot = ModelSnapshot(now, self.settings, model, self.fleet.copy(), tokens, self.objects(key), held)
        if not (model.spec.sleep_after_seconds or (plan and plan.sleeper)):
            return snapshot
        others = (other for other in self._sleepers.get(key.namespace, {}).values() if other.name != key.short_name)
        return replace(snapshot, sleepers=sorted(others, key=lambda other: (other.idle_since or now, other.name)))

    def node_snapshot(self, name: str) -> NodeSnapshot:
        gpu_node = self.fleet.gpu_nodes.get(name)
        assignments = gpu_node.assignments if gpu_node else []
        on_disk = {revision for agent in self.fleet.agents(name).values() for revision in agent.interfaces}
        stems = {revision_stem(revision) for revision in [*on_disk, *(job.revision.name for job in assignments)]}
        for stem in stems & self._unplanned.keys():
            self._nodes_awaiting_plan[stem].add(name)
        # The pods of a deleted model still mount its files while they drain.
        mounted = {pod.revision for pod in self.fleet.pods_on(name, Role.SERVER) if not pod.has_ended}
        return NodeSnapshot(
            settings=self.settings,
            node=self.fleet.nodes.get(name),
            gpu_node=gpu_node,
            agents_up=self.fleet.agents_up(name),
            holders=dict(self._holders.get(name, {})),
            requirements=[self.plans[key].requirements[name] for key in sorted(self._models_by_node.get(name, {}))],
            unplanned=[
                job
                for job in assignments
                if (job.namespace, short_name(job.model)) in self._unplanned.get(short_name(job.model), {})
            ],
            kept={revision for revision in on_disk if revision in mounted or self._is_kept(revision, name)},
            state=self.fleet.state_of(name),
        )

    def record(self, key: ModelKey, plan: PlanRecord | None, node_change_count: int | None = None) -> Affected:
        """Records a model's plan, or that the model is gone, and returns what must be reconciled as a result.

        `node_change_count` is the index's when the plan's snapshot was taken. Changes since then were matched against
        the previous plan, so they are matched against this one here.
        """
        last = self.plans.pop(key, None)
        before, after = last.requirements if last else {}, plan.requirements if plan else {}
        nodes = {node for node in before.keys() | after.keys() if not _is_same(before.get(node), after.get(node))}
        for node in nodes:
            self.fleet.put_shares(node, key, after[node].shares if node in after else ())
        for node in before.keys() ^ after.keys():
            _put(self._models_by_node, node, key, node in after or None)
        for revision in last.revisions if last else ():
            self._model_by_revision.pop(revision, None)
        if plan:
            self.plans[key] = plan
            self._model_by_revision |= dict.fromkeys(plan.revisions, key)
        if (last and (last.revisions, last.everywhere)) != (plan and (plan.revisions, plan.everywhere)):
            revisions = (revision for either in (last, plan) if either for revision in either.revisions)
            nodes.update(node for revision in revisions for node in self._assigned.get(revision, {}))
        self._note_unplanned(key)
        if not last:
            nodes |= self._nodes_awaiting_plan.pop(key.short_name, set())
        slack = plan.slack_seconds if plan else 0
        affected: Affected = {
            NodeKey(node): 0 if _loses_label(before.get(node), after.get(node)) else slack for node in sorted(nodes)
        }
        _put(self._sleepers, key.namespace, key.short_name, sleeper := plan.sleeper if plan else None)
        if sleeper and sleeper.asks != (last.sleeper.asks if last and last.sleeper else {}):
            affected |= {ModelKey(key.namespace, name): 0 for name in sleeper.asks}
        if plan and node_change_count is not None:
            affected |= self._missed_changes(key, plan, self.node_change_count - node_change_count)
        return affected

    def forget_plans(self) -> None:
        """Drops all plans, since another replica may have acted after they were made."""
        for key in list(self.plans):
            self.record(key, None)

    def _missed_changes(self, key: ModelKey, plan: PlanRecord, count: int) -> Affected:
        missed = [change for change in islice(self._node_changes, count) if plan.is_affected_by(change)]
        if count > len(self._node_changes) or not all(change.is_progress for change in missed):
            return {key: 0}
        return {key: plan.slack_seconds} if missed else {}

    def _affected_by(self, change: NodeChange) -> Affected:
        self.node_change_count += 1
        self._node_changes.appendleft(change)
        plans = ((key, plan) for key, plan in self.plans.items() if plan.is_affected_by(change))
        affected: Affected = {key: plan.slack_seconds if change.is_progress else 0 for key, plan in plans}
        return affected | {NodeKey(change.node): 0}

    def _note_unplanned(self, key: ModelKey) -> None:
        _put(self._unplanned, key.short_name, key, (key in self._models and key not in self.plans) or None)

    def _is_kept(self, revision: str, node: str) -> bool:
        """Whether the revision's model may still need its files on the node."""
        if owner := self._model_by_revision.get(revision):
            return self.plans[owner].everywhere or node in self.plans[owner].requirements
        return revision_stem(revision) in self._unplanned

    def _put_object(self, key: ObjectKey, view: OwnedObject | Pod, *, is_there: bool) -> Affected:
        affected: Affected = {}
        kind, namespace, name = key
        labels, value = view.metadata.labels, view if is_there else None
        # Anyone can put our labels on an object, but not on one in the operator's namespace.
        is_ours = namespace == self.settings.namespace
        if isinstance(view, Pod) and view.node and (view.role == Role.SERVER or (is_ours and view.role == Role.AGENT)):
            self.fleet.put_pod(view.node, (namespace, name), view if is_there else None)
            affected[NodeKey(view.node)] = 0
            if view.role == Role.AGENT:
                pools = set(self.fleet.pools_of(view.node))
                affected |= self._affected_by(NodeChange(view.node, changes_eligibility=True, pools=pools))
        if model := labels.get(MODEL_LABEL):
            if isinstance(view, OwnedObject) and kind == kinds.VOLUME:
                namespace = view.spec.get("claimRef", {}).get("namespace", "")
            owner = ModelKey(labels.get(NAMESPACE_LABEL, namespace) if is_ours else namespace, model)
            _put(self._objects, owner, key, value)
            affected[owner] = 0
        elif isinstance(view, Pod) and is_ours and view.role == Role.HOLDER:
            _put(self._holders, view.pinned_node, key, value)
            affected[NodeKey(view.pinned_node)] = 0
        return affected

    def _put_node(self, kind: kinds.Kind, name: str, new: Any) -> NodeChange:
        fleet = self.fleet
        eligibility, free, pools = self._eligibility(name), self._free_gpus(name), fleet.pools_of(name)
        before, known_pools = fleet.gpu_nodes.get(name), set(fleet.pools)
        node, after = (new, before) if kind == kinds.NODE else (fleet.nodes.get(name), new)
        fleet.put_node(name, node, after)
        if before is not after:
            self._note_assignments(name, before, after)

        if fleet.pools.keys() != known_pools:
            return NodeChange(name, changes_pools=True)
        if self._eligibility(name) != eligibility:
            return NodeChange(name, changes_eligibility=True, pools={*pools, *fleet.pools_of(name)})
        was, now = (before.engines, after.engines) if before and after and before is not after else ({}, {})
        changed = [key for key in was.keys() | now.keys() if not _is_same(was.get(key), now.get(key))]
        return NodeChange(
            name,
            revisions={revision for revision, _ in changed},
            loses_engine=any(key in was and was[key].state == EngineState.READY for key in changed),
            frees_gpu=self._free_gpus(name) > free,
        )

    def _eligibility(self, name: str) -> object:
        """Returns everything that decides whether a model can use the node, for comparison."""
        node = self.fleet.nodes.get(name)
        return node and (
            {key: value for key, value in node.labels.items() if not is_our_node_label(key)},
            (node.taints, node.allocatable, node.schedulable),
            {
                runtime: (a.runtime, a.gpus, a.problems, a.protocol_version, a.url, a.certificate)
                for runtime, a in self.fleet.agents(name).items()
            },
        )

    def _free_gpus(self, name: str) -> int:
        """Returns a number that rises when a pod gives up a GPU, or a share of one."""
        agents = self.fleet.agents(name).values()
        sharing = sum(len(use.pods) for agent in agents for use in agent.gpu_use.values())
        return sum(sum((agent.free_gpus or {}).values()) for agent in agents) - sharing

    def _note_assignments(self, name: str, before: GpuNodeView | None, after: GpuNodeView | None) -> None:
        was, now = (
            dict.fromkeys(view.spec.retain, False) | {job.revision.name: True for job in view.assignments}
            if view and view.spec
            else {}
            for view in (before, after)
        )
        for revision in was.keys() | now.keys():
            _put(self._assigned, revision, name, now.get(revision))


def _is_same(one: object, other: object) -> bool:
    """Compares by identity first, since unchanged parts of a view are shared, and pydantic's `==` is slow."""
    return one is other or one == other


def _loses_label(before: NodeRequirements | None, after: NodeRequirements | None) -> bool:
    """Whether the node must stop attracting some revision's pods, which cannot wait."""
    return before is not None and not set(before.ready) <= set(after.ready if after else ())


def _is_progress_report(old: object, new: object) -> bool:
    """Whether a model changed only in parts of its status that hold no decision for the next plan to act on."""

    def essence(model: InferenceModel) -> object:
        tuned = [record.setting for record in model.status.tuning or []]
        return model.metadata.replace(resource_version=""), model.status.history, model.status.source, tuned

    return isinstance(old, InferenceModel) and isinstance(new, InferenceModel) and essence(old) == essence(new)


def _put(table: MutableMapping[Any, dict[_Key, _Value]], group: Hashable, key: _Key, value: _Value | None) -> None:
    """Sets a key in one of the table's groups. None removes the key, and then the group if it is empty."""
    if value is not None:
        table.setdefault(group, {})[key] = value
    elif group in table:
        table[group].pop(key, None)
        if not table[group]:
            del table[group]
