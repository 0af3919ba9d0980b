"""Make the cluster match the plans. Nothing is written that is already right."""

import logging
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from http import HTTPStatus

from enginefleet.api.model import InferenceModel
from enginefleet.api.names import API_VERSION, ROLE_LABEL, fingerprint
from enginefleet.api.problem import Problem
from enginefleet.api.schema import Json
from enginefleet.controller.decide.events import Event, events_between
from enginefleet.controller.decide.model import ModelPlan
from enginefleet.controller.decide.nodes import NodePlan
from enginefleet.controller.decide.objects import (
    Live,
    has_drifted,
    live_objects,
    must_be_replaced,
    stamped,
    surplus,
)
from enginefleet.controller.manifests.common import Desired
from enginefleet.controller.mirror import Mirror
from enginefleet.controller.snapshot import ObjectKey, Snapshot
from enginefleet.controller.views import Child, Pod
from enginefleet.diagnosis import Reason
from enginefleet.kube.client import ApiError, Kube
from enginefleet.kube.kinds import EVENT, GPU_NODE, INFERENCE_MODEL, NODE, POD

logger = logging.getLogger(__name__)

PARALLEL_WRITES = 8
_MANAGER = "enginefleet-operator"
_RETRY_SECONDS = 10
_CHORES_WHILE_BUSY, _CHORES_AT_ONCE = 8, 250
_REFUSALS = {
    HTTPStatus.BAD_REQUEST: Reason.INVALID_SPEC,
    HTTPStatus.UNPROCESSABLE_ENTITY: Reason.INVALID_SPEC,
    HTTPStatus.FORBIDDEN: Reason.POD_REJECTED,
}


@dataclass(frozen=True)
class _Refusal:
    owner_uid: str
    body_hash: str
    problem: Problem
    retry_at: float


class Writer:
    def __init__(self, kube: Kube, mirror: Mirror, may_write: Callable[[], bool]) -> None:
        self._client, self._mirror, self._may_write = kube, mirror, may_write
        self._pool = ThreadPoolExecutor(PARALLEL_WRITES)
        self._refused: dict[ObjectKey, _Refusal] = {}
        self._applied: dict[ObjectKey, str] = {}

    @property
    def _kube(self) -> Kube:
        """Checked at every request, since the lease can run out in the middle of a step."""
        if not self._may_write():
            raise ApiError(None, "this replica no longer leads")
        return self._client

    @property
    def refusals(self) -> dict[str, Problem]:
        return {refusal.owner_uid: refusal.problem for refusal in self._refused.values()}

    def write(self, snapshot: Snapshot, models: Sequence[ModelPlan], nodes: Sequence[NodePlan]) -> int:
        """Returns how many writes failed."""
        live = live_objects(snapshot)
        holders = [holder for plan in nodes for holder in plan.holders]
        wanted = {desired.key for desired in [*holders, *(d for plan in models for d in plan.objects)]}
        self._refused = {key: refusal for key, refusal in self._refused.items() if key in wanted}
        self._applied = {key: outcome for key, outcome in self._applied.items() if key in wanted}
        unwanted = [(key, live[key].metadata.uid) for key in surplus(live, wanted, models, snapshot)]
        left_over = [n for n in snapshot.gpu_nodes.values() if not n.describes(snapshot.nodes.get(n.name))]
        unwanted += [((GPU_NODE, "", gpu_node.name), gpu_node.uid) for gpu_node in left_over]
        stranded = [pod.metadata for plan in models for pod in plan.stranded_pods]
        new_specs = [plan for plan in nodes if plan.has_new_spec]
        orders = [partial(self._write_spec, plan) for plan in new_specs if not plan.only_tidies]
        chores = [partial(self._write_summary, plan) for plan in nodes if plan.has_new_summary]
        chores += [partial(self._write_spec, plan) for plan in new_specs if plan.only_tidies]

        # Labels first: a pod that is made or sent away next must land by the new ones.
        failed = self._run(partial(self._write_node, plan) for plan in nodes if plan.labels or plan.annotations)
        failed += self._run(orders)
        failed += self._run(partial(self._delete, key, uid) for key, uid in unwanted)
        failed += self._run(partial(self._ensure, holder, live.get(holder.key)) for holder in holders)
        failed += self._run(partial(self._write_model, plan, live, snapshot.now) for plan in models)
        failed += self._run(partial(self._delete, (POD, m.namespace, m.name), m.uid) for m in stranded)
        # Nobody waits for these, so a large fleet gets its engines first. Our own writes bring the next pass.
        return failed + self._run(chores[:_CHORES_WHILE_BUSY] if orders else chores[:_CHORES_AT_ONCE])

    def _run(self, steps: Iterable[Callable[[], None]]) -> int:
        def has_failed(step: Callable[[], None]) -> bool:
            try:
                if self._may_write():
                    step()
            except ApiError as error:
                logger.warning("a write failed and will be tried again: %s", error)
                return True
            return False

        return sum(self._pool.map(has_failed, steps))

    def _delete(self, key: ObjectKey, uid: str) -> None:
        self._kube.delete(*key, uid)

    def _write_node(self, plan: NodePlan) -> None:
        patch = {"metadata": {"labels": plan.labels, "annotations": plan.annotations}}
        self._mirror.observe(NODE, self._kube.merge(NODE, "", plan.node.name, patch))

    def _write_spec(self, plan: NodePlan) -> None:
        assert plan.spec is not None
        owner = {"apiVersion": NODE.api_version, "kind": NODE.name, "name": plan.node.name, "uid": plan.node.uid}
        spec: Json = {"revisions": [], "retain": []} | plan.spec.without_defaults()
        patch = {"metadata": {"ownerReferences": [owner]}, "spec": spec}
        self._mirror.observe(GPU_NODE, self._kube.merge(GPU_NODE, "", plan.node.name, patch))

    def _write_summary(self, plan: NodePlan) -> None:
        assert plan.summary is not None
        patch = {"status": {"summary": plan.summary.to_json()}}
        self._mirror.observe(GPU_NODE, self._kube.merge(GPU_NODE, "", plan.node.name, patch, "/status"))

    def _write_model(self, plan: ModelPlan, live: Live, now: datetime) -> None:
        model = plan.model
        # The status goes first, since it records the decisions that the objects carry out.
        if plan.status != model.status:
            status = plan.status.to_json() | {"history": plan.status.history.without_defaults()}
            self._mirror.observe(INFERENCE_MODEL, self._kube.set_status(INFERENCE_MODEL, model.metadata, status))
        for desired in plan.objects:
            self._ensure_for(model, desired, live.get(desired.key))
        for event in events_between(model.status, plan.status):
            logger.info("%s/%s: %s: %s", model.namespace, model.name, event.reason, event.message)
            self._kube.create(EVENT, _event(model, event, now))

    def _ensure_for(self, model: InferenceModel, desired: Desired, live: Child | Pod | None) -> None:
        """A refusal is the user's to mend, so it goes into the status rather than the log."""
        earlier = self._refused.get(desired.key)
        if earlier and earlier.body_hash == fingerprint(desired.body) and time.monotonic() < earlier.retry_at:
            return
        try:
            self._ensure(desired, live)
        except ApiError as error:
            if error.status not in _REFUSALS:
                raise
            problem = Problem.of(_REFUSALS[HTTPStatus(error.status)], str(error))
            retry_at = time.monotonic() + _RETRY_SECONDS
            self._refused[desired.key] = _Refusal(model.metadata.uid, fingerprint(desired.body), problem, retry_at)
        else:
            self._refused.pop(desired.key, None)
        if (earlier is None) != (desired.key not in self._refused):
            self._mirror.changed.set()

    def _ensure(self, desired: Desired, live: Child | Pod | None) -> None:
        kind = desired.kind
        if live is None:
            if (found := self._kube.get(*desired.key)) and not _is_ours(found):
                message = f"a {kind.name} named {desired.key[2]} exists and is not enginefleet's: rename one of them"
                raise ApiError(HTTPStatus.UNPROCESSABLE_ENTITY, message)
            if kind == POD:
                self._mirror.observe(POD, found or self._kube.create(POD, desired.body))
            else:
                self._apply(desired)
        elif live.metadata.deletion_timestamp:
            return
        elif must_be_replaced(desired, live):
            self._kube.delete(*desired.key, live.metadata.uid)
        # What an admission webhook rewrites looks like drift but is not worth a second write.
        elif isinstance(live, Child) and has_drifted(desired, live) and not self._is_as_applied(desired, live):
            self._apply(desired)

    def _is_as_applied(self, desired: Desired, live: Child) -> bool:
        return self._applied.get(desired.key) == _outcome(desired, live)

    def _apply(self, desired: Desired) -> None:
        result = self._kube.apply(desired.kind, stamped(desired), _MANAGER)
        self._applied[desired.key] = _outcome(desired, Child.parse(result))
        self._mirror.observe(desired.kind, result)


def _outcome(desired: Desired, live: Child) -> str:
    return fingerprint([desired.body, live.spec, live.metadata.labels])


def _is_ours(found: Json) -> bool:
    metadata = found["metadata"]
    owners = (owner["apiVersion"] for owner in metadata.get("ownerReferences", []))
    return ROLE_LABEL in metadata.get("labels", {}) or API_VERSION in owners


def _event(model: InferenceModel, event: Event, now: datetime) -> Json:
    subject = {"namespace": model.namespace, "name": model.name, "uid": model.metadata.uid}
    return EVENT.manifest(
        {"namespace": model.namespace, "generateName": f"{model.short_name}-"},
        involvedObject={"apiVersion": API_VERSION, "kind": INFERENCE_MODEL.name, **subject},
        type=event.type,
        reason=event.reason,
        message=event.message[:1024],
        source={"component": "enginefleet"},
        count=1,
        firstTimestamp=now.isoformat(),
        lastTimestamp=now.isoformat(),
    )
