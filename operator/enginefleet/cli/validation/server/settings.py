"""The chart's settings, which shape the pods: read from the operator, or assumed where the user may not read them."""

from collections.abc import Iterable, Sequence
from http import HTTPStatus

from enginefleet.api.model import InferenceModel
from enginefleet.api.model_status import Release
from enginefleet.api.runtime import Runtime
from enginefleet.api.spec.pod import Resources
from enginefleet.cli.installed_operator import OPERATOR, operator_namespace, operator_settings
from enginefleet.controller.settings import ServingSettings, Settings, SharingSettings
from enginefleet.kube.client import ApiError, Kube
from enginefleet.kube.kinds import DEPLOYMENT, INFERENCE_MODEL

DEFAULT_TRITON_IMAGE = "nvcr.io/nvidia/tritonserver:26.05-py3"
DEFAULT_SOURCE_RESOURCES = Resources(requests={"cpu": "100m", "memory": "256Mi"})


def installed_settings(kube: Kube) -> Settings | None:
    """Returns the operator's settings, or None if it is not installed or the user may not read them."""
    try:
        namespace = operator_namespace(kube)
        operator = kube.get(DEPLOYMENT, namespace, OPERATOR) if namespace else None
    except ApiError as error:
        if error.status != HTTPStatus.FORBIDDEN:
            raise
        return None
    return operator_settings(operator) if operator else None


def assumed_settings(kube: Kube, model: InferenceModel) -> Settings:
    """Returns the chart's defaults, corrected by what the status of the namespace's models shows.

    No status names the operator's or the router's image. All pods get the Triton image, so that a policy on registries
    does not refuse a made-up one.
    """
    models = [model, *map(InferenceModel.model_validate, kube.list(INFERENCE_MODEL, model.namespace))]
    release = _most_similar_release(model, models)
    image = release.revision.runtime.triton_image if release else DEFAULT_TRITON_IMAGE
    is_openshift = any(group["name"] == "security.openshift.io" for group in kube.document("/apis")["groups"])
    return Settings.model_validate(
        {
            "namespace": "enginefleet",
            "image": image,
            "runtimes": dict.fromkeys(model.spec.runtimes, Runtime(triton_image=image)),
            "assignedUserIds": release.platform.assigned_user_ids if release else is_openshift,
            "source": {"resources": DEFAULT_SOURCE_RESOURCES},
            "serving": assumed_serving(model, models),
            "router": {"image": image},
        }
    )


def assumed_serving(model: InferenceModel, models: Sequence[InferenceModel]) -> ServingSettings:
    """Returns the `serving` values that these models' releases show. Sharing is assumed to be set up."""
    release = _most_similar_release(model, models)
    sharing = SharingSettings(mechanism="dra" if release and release.dra else "time-slicing")
    on_default = (other for other in models if not other.spec.accelerator_selector.resource_name)
    shared = (found for other in on_default for found in other.status.history.releases if found.sharing)
    if sliced := next((found for found in shared if not found.dra), None):
        sharing = sharing.replace(gpu_resource=sliced.gpu_resource)
    shown = {"dra": {"enabled": release.dra}, "emptyDirs": release.platform.empty_dirs} if release else {}
    return ServingSettings.model_validate({**shown, "sharing": sharing})


def _most_similar_release(model: InferenceModel, models: Iterable[InferenceModel]) -> Release | None:
    releases = [release for other in models for release in other.status.history.releases]
    return max(releases, key=lambda release: release.revision.runtime_name == model.spec.runtime, default=None)
