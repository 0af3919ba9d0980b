"""Pin a model's source once, from what its source pod reports."""

from dataclasses import dataclass, field

from pydantic import ValidationError

from enginefleet.api.fetch import Fetched, FetchProgress, PinnedSource
from enginefleet.api.gpunode import Offer
from enginefleet.api.model import InferenceModel
from enginefleet.api.model_status import FailureInfo, Setback
from enginefleet.api.names import fingerprint
from enginefleet.api.problem import Stage
from enginefleet.controller.decide.agenda import Agenda
from enginefleet.controller.decide.pods import pod_problem
from enginefleet.controller.manifests.common import Desired
from enginefleet.controller.manifests.source_pod import SETTINGS_ANNOTATION, settings_hash, source_pod_name
from enginefleet.controller.questions import ProgressAt
from enginefleet.controller.snapshot import ModelSnapshot
from enginefleet.controller.views import Pod, Role
from enginefleet.transfer.server import base_url


@dataclass(frozen=True)
class SourceState:
    pinned: PinnedSource | None
    """Possibly of an earlier `storageUri`."""
    is_current: bool
    offer: Offer | None = None
    progress: FetchProgress | None = None
    problem: FailureInfo | None = None
    stalled: Setback | None = None
    pod_is_outdated: bool = False
    """Whether it fails with settings that have been changed since."""

    pods: tuple[Desired, ...] = ()
    earlier: dict[str, PinnedSource] = field(default_factory=dict)

    @property
    def offers(self) -> list[Offer]:
        return [self.offer] if self.offer else []

    @property
    def current(self) -> PinnedSource | None:
        return self.pinned if self.is_current else None


def observe_source(snapshot: ModelSnapshot, agenda: Agenda) -> SourceState:
    model, pinned = snapshot.model, snapshot.model.status.source
    is_current = pinned is not None and pinned.request == model.source_request
    if model.spec.suspend:
        return SourceState(pinned, is_current)
    name, settings = source_pod_name(model), settings_hash(model, snapshot.settings)
    # Scaling is no reason to download a broken file again.
    attempt = fingerprint([model.spec.replace(replicas=0).without_defaults(), name, settings])
    stalled = model.status.history.failed_fetch
    if stalled and stalled.attempt == attempt:
        return SourceState(pinned, is_current, problem=stalled.problem, stalled=stalled)

    pod = next((pod for pod in snapshot.pods(Role.SOURCE) if pod.name == name), None)
    if pod is None or pod.metadata.deletion_timestamp:
        return SourceState(pinned, is_current)
    if fetched := _result(pod):
        if not is_current:
            pinned = PinnedSource(request=model.source_request, **fetched.model_dump(exclude={"certificate"}))
        return SourceState(pinned, True, _offer(model, pod, fetched))
    progress = (agenda.ask(ProgressAt(pod.ip)) or model.status.fetch_progress) if pod.ip and pod.is_live else None
    if not (problem := pod_problem(pod, agenda, Stage.FETCH)):
        return SourceState(pinned, is_current, progress=progress)
    if pod.metadata.annotations.get(SETTINGS_ANNOTATION) != settings:
        return SourceState(pinned, is_current, pod_is_outdated=True)
    failure = FailureInfo(**dict(problem.replace(stage=Stage.FETCH)))
    stalled = None if failure.transient else Setback(attempt=attempt, problem=failure)
    return SourceState(pinned, is_current, progress=progress, problem=failure, stalled=stalled)


def _result(pod: Pod) -> Fetched | None:
    try:
        return Fetched.model_validate_json(pod.init_result) if pod.init_result and pod.is_live else None
    except ValidationError:
        return None


def _offer(model: InferenceModel, pod: Pod, fetched: Fetched) -> Offer | None:
    if not pod.ip:
        return None
    return Offer(
        url=f"{base_url(pod.ip)}/source",
        certificate=fetched.certificate,
        token=model.transfer_token,
        digest=fetched.digest,
    )
