"""The release that a model's spec asks for."""

from enginefleet.api.model import InferenceModel
from enginefleet.api.model_status import PinnedSource, Release
from enginefleet.api.revision import Revision
from enginefleet.controller.settings import Settings
from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.profiles import check_samples, resolve_profiles


def check_runtime(model: InferenceModel, settings: Settings) -> None:
    if model.spec.runtime not in settings.runtimes:
        known = ", ".join(sorted(settings.runtimes))
        raise Failure(Reason.RUNTIME_NOT_FOUND, f"there is no runtime {model.spec.runtime!r}, only: {known}")


def target_release(model: InferenceModel, source: PinnedSource, settings: Settings) -> Release:
    """Raises where the spec does not fit the model, so that no GPU is spent on finding that out."""
    spec = model.spec
    if source.inputs is not None:
        resolve_profiles(source.inputs, spec.build)
        check_samples(source.inputs, spec.validation)
    revision = Revision(
        runtime_name=spec.runtime,
        runtime=settings.runtimes[spec.runtime],
        source_digest=source.digest,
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
