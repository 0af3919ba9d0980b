"""Runs a source pod while something is not pinned, or while a node lacks files that no other node can give it."""

from collections.abc import Sequence
from dataclasses import replace

from enginefleet.api.model_status import FailedAttempt, FailureInfo
from enginefleet.api.names import fingerprint
from enginefleet.api.problem import Stage
from enginefleet.api.source.fetch import PinnedSource, SourcePart
from enginefleet.api.tokens import token_hash
from enginefleet.controller.decide.common.namespace_limits import fit_resources
from enginefleet.controller.decide.common.pod_problems import pod_problem
from enginefleet.controller.decide.context import PlanContext
from enginefleet.controller.decide.placement.assignments import lacks_source
from enginefleet.controller.decide.placement.state import Placement
from enginefleet.controller.decide.rollout.target import Target
from enginefleet.controller.decide.source.state import SourceState
from enginefleet.controller.lookups import LimitsOf, ProgressAt, QuotasOf
from enginefleet.controller.manifests.common import Desired
from enginefleet.controller.manifests.source_pod import (
    SETTINGS_ANNOTATION,
    FetchTarget,
    settings_hash,
    source_pod,
    source_pod_name,
)
from enginefleet.controller.snapshot import ModelSnapshot
from enginefleet.kube.kinds import POD


def plan_fetch(
    source: SourceState, target: Target, placements: Sequence[Placement], snapshot: ModelSnapshot, context: PlanContext
) -> SourceState:
    """Adds the source pod to the state, if one is needed.

    A pod that is left out of `pods` is deleted, and the next plan creates another if one is still needed.
    """
    model, pod = snapshot.model, source.pod
    if model.spec.suspend:
        return source
    parts = _lacking(source, source.current, placements, snapshot) if source.current else source.pins.missing(model)
    download = source.download_of(parts)
    settings = settings_hash(model, download, snapshot.settings)
    # Scaling is no reason to download a broken file again.
    attempt = fingerprint([model.spec.replace(replicas=0).without_defaults(), source_pod_name(model), settings])
    if source.problem:
        return replace(source, stalled=FailedAttempt(attempt=attempt, problem=source.problem))
    if (stalled := model.status.history.failed_fetch) and stalled.attempt == attempt:
        return replace(source, problem=stalled.problem, stalled=stalled)
    if target.problem or not parts or (source.supplied is not None and not parts <= source.supplied.keys()):
        return source

    if pod and source.supplied is None:
        if pod.ip and pod.is_live:
            source = replace(source, progress=context.look_up(ProgressAt(pod.ip)) or model.status.fetch_progress)
        if problem := pod_problem(pod, context, Stage.FETCH):
            if pod.metadata.annotations.get(SETTINGS_ANNOTATION) != settings:
                return replace(source, progress=None)
            failure = FailureInfo(**dict(problem.replace(stage=Stage.FETCH)))
            source = replace(source, problem=failure)
            if not failure.transient:
                return replace(source, stalled=FailedAttempt(attempt=attempt, problem=failure))
    wanted = build_source_pod(download, snapshot, context)
    return replace(source, pods=(wanted,) if wanted else ())


def _lacking(
    source: SourceState, pinned: PinnedSource, placements: Sequence[Placement], snapshot: ModelSnapshot
) -> frozenset[SourcePart]:
    """Returns the pinned parts that some node needs from the source pod."""
    model, parts = snapshot.model, set()
    for placement in placements:
        revision = placement.release.revision
        keys = {
            SourcePart.MODEL: revision.source_digest == pinned.digest and revision.source_key(model.namespace),
            SourcePart.SAMPLES: revision.samples_digest == pinned.samples_digest
            and revision.samples_key(model.namespace),
        }
        for part, key in keys.items():
            is_offered = bool(source.supplied and source.supplied.get(part))
            if key and lacks_source(model, key, placement, placements, is_offered=is_offered):
                parts.add(part)
    if SourcePart.MODEL in parts and pinned.includes_samples and pinned.samples and not pinned.samples.digest:
        parts.add(SourcePart.SAMPLES)  # they were pinned among the model's files, but are now fetched separately
    return frozenset(parts)


def build_source_pod(download: FetchTarget, snapshot: ModelSnapshot, context: PlanContext) -> Desired | None:
    """Builds the source pod, or returns None until the namespace's limits and quotas are known."""
    model = snapshot.model
    resources = model.spec.source_resources or snapshot.settings.source.resources
    if not (model.spec.source_resources or (POD, model.namespace, source_pod_name(model)) in snapshot.objects):
        limits, quotas = context.look_up(LimitsOf(model.namespace)), context.look_up(QuotasOf(model.namespace))
        if limits is None or quotas is None:
            return None
        resources = fit_resources(resources, limits, quotas)
    return source_pod(model, download, resources, snapshot.settings, token_hash(snapshot.tokens.transfer))
