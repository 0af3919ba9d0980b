"""Pins a model's files and its samples once, from what its source pod reports."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from pydantic import ValidationError

from enginefleet.api.gpunode import Offer
from enginefleet.api.model import InferenceModel
from enginefleet.api.model_status import FailedAttempt, FailureInfo
from enginefleet.api.problem import Problem, Scope, Stage
from enginefleet.api.source.fetch import FetchProgress, FetchResult, PinnedSource, SourcePart
from enginefleet.controller.decide.source.origins import has_stale_digest, model_origin
from enginefleet.controller.decide.source.pins import Pins, earlier_pins, recall_pins, with_origin
from enginefleet.controller.manifests.common import Desired
from enginefleet.controller.manifests.source_pod import FetchTarget, source_pod_name
from enginefleet.controller.snapshot import ModelSnapshot
from enginefleet.controller.views import Pod, Role
from enginefleet.diagnosis import Reason
from enginefleet.formats import FORMATS
from enginefleet.transfer.offer import MODEL_PATH, SAMPLES_PATH
from enginefleet.transfer.server import base_url


@dataclass(frozen=True)
class SourceState:
    pinned: PinnedSource | None
    """The pin for the status. It may be that of an earlier `storageUri`."""
    is_current: bool
    """Whether `pinned` is what the spec asks for."""
    pins: Pins
    """The pins that exist so far for the current spec."""
    earlier: dict[str, PinnedSource]
    """The pins of earlier revisions, by revision."""
    pod: Pod | None = None
    supplied: Mapping[SourcePart, Offer | None] | None = None
    """The pinned parts that the pod has, with their offers once it has an address. It is None until it has fetched."""
    problem: FailureInfo | None = None
    # `plan_fetch` adds the rest, and may add the problem.
    progress: FetchProgress | None = None
    stalled: FailedAttempt | None = None
    pods: tuple[Desired, ...] = ()

    @property
    def current(self) -> PinnedSource | None:
        return self.pinned if self.is_current else None

    @property
    def offers(self) -> list[Offer]:
        return [offer for offer in (self.supplied or {}).values() if offer]

    def download_of(self, parts: frozenset[SourcePart]) -> FetchTarget:
        return FetchTarget(parts, self.pins.model, self.pins.samples.digest if self.pins.samples else None)


def observe_source(snapshot: ModelSnapshot) -> SourceState:
    model = snapshot.model
    stored = with_origin(model.status.source, model) if model.status.source else None
    state = SourceState(stored, False, recall_pins(model), earlier_pins(model, stored))
    if model.spec.suspend:
        return replace(state, is_current=stored is not None and stored.request == model.source_request)

    name = source_pod_name(model)
    pod = next((p for p in snapshot.pods(Role.SOURCE) if p.name == name and not p.metadata.deletion_timestamp), None)
    fetched = _result(pod) if pod else None
    pins = state.pins.completed_by(fetched, model) if fetched else state.pins
    if problem := _refusal(model, pins.model):
        return replace(state, problem=problem)
    state = replace(state, pod=pod, supplied={} if fetched else None)
    if pins.missing(model):
        return state
    pinned = pins.for_status(model)
    return SourceState(
        pinned=pinned,
        is_current=True,
        pins=Pins(pinned, pinned.samples),
        earlier=earlier_pins(model, pinned),
        pod=pod,
        supplied=_supplied(snapshot.tokens.transfer, pod, fetched, pinned) if pod and fetched else None,
    )


def _result(pod: Pod) -> FetchResult | None:
    try:
        return FetchResult.model_validate_json(pod.init_result) if pod.init_result and pod.is_live else None
    except ValidationError:
        return None


def _refusal(model: InferenceModel, pinned: PinnedSource | None) -> FailureInfo | None:
    """Refuses a checksum that would not pin what its author means."""
    if has_stale_digest(model):
        stale = "the spec asks for other files, but still has the digest that `enginefleet rollback` set"
        return FailureInfo(**dict(Problem.of(Reason.STALE_DIGEST, stale, Stage.FETCH, Scope.MODEL)))
    # Files that are already pinned for a `sha256` that leaves some unpinned keep serving, with only a warning.
    if not pinned or (pinned.origin and pinned.origin.checksums == model_origin(model).checksums):
        return None
    message = FORMATS[model.spec.model_format.name].unpinned_files(model.spec, pinned.own_digest)
    return (
        FailureInfo(**dict(Problem.of(Reason.UNPINNED_FILES, message, Stage.FETCH, Scope.MODEL))) if message else None
    )


def _supplied(token: str, pod: Pod, fetched: FetchResult, pinned: PinnedSource) -> dict[SourcePart, Offer | None]:
    """Returns the parts that the pod has with their pinned digest.

    The pod that made the pin was given no digest to check, so it may have other bytes if its fetch ran again.
    """
    found = {
        SourcePart.MODEL: (MODEL_PATH, fetched.digest, pinned.digest),
        SourcePart.SAMPLES: (SAMPLES_PATH, fetched.samples.digest if fetched.samples else "", pinned.samples_digest),
    }

    def offer(path: str, digest: str) -> Offer | None:
        url = f"{base_url(pod.ip)}{path}" if pod.ip else None
        return Offer(url=url, certificate=fetched.certificate, token=token, digest=digest) if url else None

    return {part: offer(path, digest) for part, (path, digest, wanted) in found.items() if digest == wanted}
