"""Pin a model's source once, from what its source pod reports."""

from dataclasses import dataclass

from pydantic import ValidationError

from enginefleet.api.fetch import Fetched
from enginefleet.api.gpunode import Offer
from enginefleet.api.model import InferenceModel
from enginefleet.api.model_status import FailureInfo, PinnedSource, Setback
from enginefleet.api.names import fingerprint
from enginefleet.api.problem import Stage
from enginefleet.controller.decide.workload import pod_problem
from enginefleet.controller.manifests.source_pod import source_pod_name
from enginefleet.controller.snapshot import Role, Snapshot
from enginefleet.controller.views import Pod
from enginefleet.transfer.server import base_url


@dataclass(frozen=True)
class SourceState:
    pinned: PinnedSource | None
    """Possibly of an earlier `storageUri`."""
    is_current: bool
    offer: Offer | None = None
    problem: FailureInfo | None = None
    stalled: Setback | None = None


def observe_source(model: InferenceModel, snapshot: Snapshot) -> SourceState:
    pinned = model.status.source
    is_current = pinned is not None and pinned.request == model.source_request
    # Scaling is no reason to download a broken file again.
    attempt = fingerprint([model.spec.replace(replicas=0).without_defaults(), source_pod_name(model)])
    stalled = model.status.history.failed_fetch
    if stalled and stalled.attempt == attempt:
        return SourceState(pinned, is_current, problem=stalled.problem, stalled=stalled)

    name = source_pod_name(model)
    pod = next((pod for pod in snapshot.pods_of(model, Role.SOURCE) if pod.metadata.name == name), None)
    if pod is None or pod.metadata.deletion_timestamp:
        return SourceState(pinned, is_current)
    if fetched := _result(pod):
        if not is_current:
            pinned = PinnedSource(request=model.source_request, **fetched.model_dump(exclude={"certificate"}))
        return SourceState(pinned, True, _offer(model, pod, fetched))
    if problem := pod_problem(pod, snapshot, Stage.FETCH):
        failure = FailureInfo(**dict(problem.replace(stage=Stage.FETCH)))
        stalled = None if failure.transient else Setback(attempt=attempt, problem=failure)
        return SourceState(pinned, is_current, problem=failure, stalled=stalled)
    return SourceState(pinned, is_current)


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
