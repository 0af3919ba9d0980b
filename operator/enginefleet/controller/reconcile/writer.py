"""Sends a plan's writes to the API server, and tracks those that fail."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from http import HTTPStatus

from enginefleet.api.names import API_VERSION, ROLE_LABEL, fingerprint
from enginefleet.api.problem import Problem, RefusedWrite, Scope
from enginefleet.api.schema import Json
from enginefleet.controller.cache.cluster import ClusterCache
from enginefleet.controller.decide.objects.drift import apply_fingerprint
from enginefleet.controller.decide.writes import Verb, Write
from enginefleet.controller.reconcile.work_queue import backoff_seconds
from enginefleet.controller.snapshot import ObjectKey
from enginefleet.controller.views import OwnedObject
from enginefleet.diagnosis import Reason
from enginefleet.kube.client import ApiError, Kube
from enginefleet.kube.kinds import POD

logger = logging.getLogger(__name__)

FIELD_MANAGER = "enginefleet-operator"
_MAX_BACKOFF_SECONDS = 15
_SLOW_SECONDS = 3
_MAX_UNSENT_EVENTS = 64  # of one model
_REFUSAL_REASONS: dict[int | None, Reason] = {
    HTTPStatus.BAD_REQUEST: Reason.INVALID_SPEC,
    HTTPStatus.UNPROCESSABLE_ENTITY: Reason.INVALID_SPEC,
    HTTPStatus.FORBIDDEN: Reason.POD_REJECTED,
}


class NotLeadingError(Exception):
    """This replica lost the lease before it could write."""


@dataclass(frozen=True)
class _FailedWrite:
    problem: Problem | None
    """What the status reports. It is None while the failure may still be transient."""
    body_hash: str
    attempts: int
    retry_at: float


@dataclass
class WriteHistory:
    """One model's failed writes, applied objects and unsent events."""

    refused: dict[tuple[ObjectKey, Verb], _FailedWrite] = field(default_factory=dict)
    applied: dict[ObjectKey, str] = field(default_factory=dict)
    unsent_events: list[Write] = field(default_factory=list)
    events_due_at: float | None = None

    @property
    def problems(self) -> list[Problem]:
        return [refusal.problem for refusal in self.refused.values() if refusal.problem]

    @property
    def retry_at(self) -> float | None:
        moments = [refusal.retry_at for refusal in self.refused.values()]
        return min(moments if self.events_due_at is None else [*moments, self.events_due_at], default=None)


class Writer:
    def __init__(
        self, kube: Kube, cache: ClusterCache, may_write: Callable[[], bool], clock: Callable[[], float]
    ) -> None:
        self._client, self._cache, self._may_write, self._clock = kube, cache, may_write, clock

    @property
    def _kube(self) -> Kube:
        """The client, if this replica still leads. The lease can expire between two writes of one plan."""
        if not self._may_write():
            raise NotLeadingError
        return self._client

    def write_all(self, writes: Sequence[Write], history: WriteHistory) -> int:
        """Sends the writes, and returns how many failed. Each failed one backs off alone, recorded in `history`."""
        wanted = {(write.key, write.verb) for write in writes}
        history.refused = {key: refusal for key, refusal in history.refused.items() if key in wanted}
        failed = 0
        for write in writes:
            earlier, began = history.refused.get((write.key, write.verb)), self._clock()
            if earlier and earlier.body_hash == fingerprint(write.body) and began < earlier.retry_at:
                continue
            if (write.needs, Verb.CREATE) in history.refused:
                continue
            try:
                result = self.write(write)
            except ApiError as error:
                failed += 1
                is_slow = self._clock() - began > _SLOW_SECONDS
                refusal = history.refused[write.key, write.verb] = _failed_write(
                    write, error, earlier, is_slow, self._clock()
                )
                # Several time-outs in a row would keep the first one out of the status for too long.
                if (is_slow and not earlier) or (write.must_come_first and not refusal.problem):
                    break
            else:
                history.refused.pop((write.key, write.verb), None)
                if result and write.verb in (Verb.CREATE, Verb.APPLY) and write.key[0] != POD:
                    history.applied[write.key] = apply_fingerprint(write.body, OwnedObject.parse(result))
        return failed

    def post_events(self, events: Sequence[Write], history: WriteHistory) -> None:
        """Posts events, and keeps those that fail transiently, since no later plan would produce them again."""
        history.unsent_events = [*history.unsent_events, *events][-_MAX_UNSENT_EVENTS:]
        if history.events_due_at and self._clock() < history.events_due_at:
            return
        while history.unsent_events:
            try:
                self.write(history.unsent_events[0])
            except ApiError as error:
                if error.status not in _REFUSAL_REASONS:
                    logger.warning("an event is delayed: %s", error)
                    history.events_due_at = self._clock() + max(_MAX_BACKOFF_SECONDS, error.retry_after)
                    return
                logger.warning("an event is lost: %s", error)
            history.unsent_events.pop(0)
        history.events_due_at = None

    def write(self, write: Write) -> Json | None:
        result = self._request(write)
        if result and write.key[0] in self._cache.selectors:
            self._cache.observe_own_write(write.key[0], result)
        return result

    def _request(self, write: Write) -> Json | None:
        kind, namespace, name = write.key
        match write.verb:
            case Verb.CREATE:
                if (found := self._kube.get(*write.key)) and not _is_ours(found):
                    message = f"a {kind.name} named {name} exists and is not enginefleet's: rename one of them"
                    raise ApiError(HTTPStatus.UNPROCESSABLE_ENTITY, message)
                if kind == POD:
                    return found or self._kube.create(kind, write.body)
                return self._kube.apply(kind, write.body, FIELD_MANAGER)
            case Verb.APPLY:
                return self._kube.apply(kind, write.body, FIELD_MANAGER)
            case Verb.POST:
                return self._kube.create(kind, write.body)
            case Verb.SET_STATUS:
                assert write.subject
                return self._kube.set_status(kind, write.subject, write.body)
            case Verb.PATCH | Verb.PATCH_STATUS:
                with _unless_gone():
                    return self._kube.merge(kind, namespace, name, write.body, write.verb.subresource)
            case Verb.SET_FIELDS:
                operations = [{"op": "add", "path": path, "value": value} for path, value in write.body.items()]
                with _unless_gone():
                    return self._kube.patch(kind, namespace, name, operations)
            case Verb.DELETE:
                assert write.subject
                self._kube.delete(kind, namespace, name, write.subject.uid)
        return None


@contextmanager
def _unless_gone() -> Iterator[None]:
    """Ignores a 404, since the watch is about to report the deletion."""
    try:
        yield
    except ApiError as error:
        if error.status != HTTPStatus.NOT_FOUND:
            raise


def _failed_write(
    write: Write, error: ApiError, earlier: _FailedWrite | None, is_slow: bool, now: float
) -> _FailedWrite:
    kind, namespace, name = write.key
    logger.warning("cannot write %s %s/%s: %s", kind.name, namespace, name, error)
    attempts = earlier.attempts + 1 if earlier else 1
    is_overtaken = write.may_be_overtaken and error.status == HTTPStatus.UNPROCESSABLE_ENTITY
    reason = None if is_overtaken else _REFUSAL_REASONS.get(error.status)
    is_certain = reason or is_slow or attempts > 2
    message = str(error) if name in str(error) else f"{kind.name} {name}: {error}"
    problem = RefusedWrite.of(reason or Reason.WRITE_FAILED, message, scope=Scope.MODEL)
    return _FailedWrite(
        problem=problem.replace(object_name=name) if is_certain else None,
        body_hash=fingerprint(write.body),
        attempts=attempts,
        retry_at=now + max(backoff_seconds(attempts + 4 * is_slow, _MAX_BACKOFF_SECONDS), error.retry_after),
    )


def _is_ours(found: Json) -> bool:
    metadata = found["metadata"]
    owners = (owner["apiVersion"] for owner in metadata.get("ownerReferences", []))
    return ROLE_LABEL in metadata.get("labels", {}) or API_VERSION in owners
