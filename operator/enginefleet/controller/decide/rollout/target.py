"""Builds the target: the release that a model's spec asks for."""

from dataclasses import dataclass

from enginefleet.api.model import InferenceModel, ModelSpec
from enginefleet.api.model_status import History, NamedRuntime, Release
from enginefleet.api.names import fingerprint
from enginefleet.api.problem import Problem, Scope
from enginefleet.api.revision import CONVERTER_VERSION, Revision
from enginefleet.api.source.fetch import ModelDescription, PinnedSource
from enginefleet.api.spec.pod import Platform
from enginefleet.controller.decide.rollout.tuned_settings import with_tuned_settings
from enginefleet.controller.manifests.serving import TEMPLATE_VERSION
from enginefleet.controller.settings import Settings
from enginefleet.diagnosis import Failure, Reason
from enginefleet.formats import FORMATS


@dataclass(frozen=True)
class Target:
    """The release that the spec asks for, or why there is none."""

    release: Release | None = None
    """The release, which is None until the source is pinned and if the spec does not fit it."""
    problem: Problem | None = None
    weights_digest: str | None = None
    """The digest of the weights that the spec names, once they are pinned, even if the rest of the spec is refused."""
    lacks_requests: bool = False
    """Whether the release's CPU and memory requests could not be derived. It is then built, but not deployed."""


def choose_target(model: InferenceModel, history: History, source: PinnedSource | None, settings: Settings) -> Target:
    """Returns the target. That of a suspended model is the release that is already deployed."""
    if model.spec.suspend:
        return Target(
            history.deployed, weights_digest=history.deployed.revision.weights_digest if history.deployed else None
        )
    weights = (source.model_digest or source.digest) if source else None
    try:
        _check(model.spec, source, settings)
    except Failure as failure:
        return Target(problem=Problem.from_failure(failure, scope=Scope.MODEL), weights_digest=weights)
    release = release_of(model, history, source, settings) if source else None
    return Target(release, weights_digest=weights)


def attempt_id(model: InferenceModel, release: Release) -> str:
    """Identifies an attempt to roll out a release. A failed rollout is not tried again while this stays the same."""
    return fingerprint([release.id, model.retry_token])


def _check(spec: ModelSpec, source: PinnedSource | None, settings: Settings) -> None:
    """Raises `Failure` if the spec does not fit its runtimes or its source, before a download or a GPU is spent."""
    spec.check_size()
    if spec.shares_gpus and settings.serving.sharing.mechanism == "none":
        raise Failure(Reason.SHARING_NOT_SET_UP, "sharing is enabled, and the chart names no mechanism for it")
    model_format = FORMATS[spec.model_format.name]
    for name in spec.runtimes:
        if name not in settings.runtimes:
            known = ", ".join(sorted(settings.runtimes))
            raise Failure(Reason.RUNTIME_NOT_FOUND, f"there is no runtime {name!r}, only: {known}")
        if why := model_format.why_not_runtime(settings.runtimes[name], spec, source or ModelDescription()):
            message = f"the runtime {name!r} cannot serve this {spec.model_format.name} model: {why}"
            raise Failure(Reason.RUNTIME_NOT_FOUND, message)
    if source:
        model_format.check_spec(spec, source)


def _revision(model: InferenceModel, history: History, source: PinnedSource, settings: Settings) -> Revision:
    spec = model.spec
    # Removing the rebuild annotation must not cause another rebuild.
    rebuild = model.rebuild_token or next((release.revision.rebuild for release in history.releases), "")
    return Revision(
        conversion=CONVERTER_VERSION,
        rebuild=rebuild,
        runtime_name=spec.runtime,
        runtime=settings.runtimes[spec.runtime],
        source_digest=source.digest,
        model_digest=source.model_digest,
        samples_digest=source.samples_digest,
        format=spec.model_format.name,
        protocol=spec.protocol or "triton",
        checkpoint=source.checkpoint,
        members=source.members,
        models=spec.models or None,
        engine=spec.build.engine_options(),
        triton=spec.triton,
        validation=spec.validation,
        overrides=spec.class_overrides,
        gpus=spec.accelerator_selector.gpu_filter(settings.serving.gpu_resource_for(shares_gpus=spec.shares_gpus)),
    ).named_for(model.metadata)


def release_of(model: InferenceModel, history: History, source: PinnedSource, settings: Settings) -> Release:
    """Builds the release for the model's spec and this source, without checking that they fit each other."""
    spec = model.spec
    runtime_class = spec.runtime_class_name or settings.serving.runtime_class_name or None
    ordinary = Release(
        template=TEMPLATE_VERSION,
        revision=_revision(model, history, source, settings),
        pod=spec.pod_settings().replace(runtime_class_name=runtime_class),
        preferred_classes=spec.accelerator_selector.preferred_classes,
        drain_seconds=spec.rollout.drain_seconds,
        dra=settings.serving.dra.enabled,
        sharing=spec.sharing if spec.shares_gpus else None,
        tracing=spec.tracing,
        platform=Platform(
            assigned_user_ids=settings.assigned_user_ids,
            empty_dirs=settings.serving.empty_dirs or FORMATS[spec.model_format.name].needs_empty_dirs,
            mps=settings.mps,
        ),
        restarted_at=history.restarted_at,
        fallback_runtimes=[NamedRuntime(name=name, runtime=settings.runtimes[name]) for name in spec.runtimes[1:]],
    )
    return with_tuned_settings(ordinary, model)
