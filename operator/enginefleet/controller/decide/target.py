"""The release that a model's spec asks for."""

from enginefleet.api.fetch import Description
from enginefleet.api.model import InferenceModel, ModelSpec
from enginefleet.api.model_status import PinnedSource, Release
from enginefleet.api.revision import Revision
from enginefleet.controller.settings import Settings
from enginefleet.diagnosis import Failure, Reason
from enginefleet.formats import FORMATS


def check_before_fetching(model: InferenceModel, settings: Settings) -> None:
    model.spec.check_size()
    if model.spec.runtime not in settings.runtimes:
        known = ", ".join(sorted(settings.runtimes))
        raise Failure(Reason.RUNTIME_NOT_FOUND, f"there is no runtime {model.spec.runtime!r}, only: {known}")
    _check_runtime_serves(model.spec, settings, Description())


def _check_runtime_serves(spec: ModelSpec, settings: Settings, description: Description) -> None:
    if why := FORMATS[spec.model_format.name].why_not_runtime(settings.runtimes[spec.runtime], description):
        message = f"the runtime {spec.runtime!r} cannot serve this {spec.model_format.name} model: {why}"
        raise Failure(Reason.RUNTIME_NOT_FOUND, message)


def target_release(model: InferenceModel, source: PinnedSource, settings: Settings) -> Release:
    """Raises where the spec does not fit the model, so that no GPU is spent on finding that out."""
    spec = model.spec
    _check_runtime_serves(spec, settings, source)
    FORMATS[spec.model_format.name].check_spec(spec, source)
    revision = Revision(
        runtime_name=spec.runtime,
        runtime=settings.runtimes[spec.runtime],
        source_digest=source.digest,
        format=spec.model_format.name,
        checkpoint=source.checkpoint,
        engine=spec.build.engine_options(),
        triton=spec.triton,
        validation=spec.validation,
        gpus=spec.accelerator_selector.gpu_filter(settings.serving.gpu_resource),
    )
    runtime_class = spec.runtime_class_name or settings.serving.runtime_class_name or None
    return Release(
        revision=revision.named_for(model.metadata),
        pod=spec.pod_settings().replace(runtime_class_name=runtime_class),
        preferred_classes=spec.accelerator_selector.preferred_classes,
        drain_seconds=spec.rollout.drain_seconds,
        dra=settings.serving.dra.enabled,
    )
