"""What the CRD lets into a spec, and the API server then refuses in the pods that are made from it."""

import re

from enginefleet.api.model import ModelSpec
from enginefleet.api.names import DEFAULT_GPU_RESOURCE
from enginefleet.api.spec.pod import Resources, Toleration
from enginefleet.cli.affinity_check import affinity_faults
from enginefleet.cli.container_check import resource_faults, resource_name_faults, variable_faults
from enginefleet.cli.validation.metadata import (
    Faults,
    annotation_faults,
    key_faults,
    label_faults,
    name_faults,
    value_faults,
)

# The annotations that Kubernetes itself reads from a pod: the values that it takes in ours, and what to say.
_KUBERNETES_ANNOTATIONS = {
    r"controller\.kubernetes\.io/pod-deletion-cost": (r"0|-?[1-9][0-9]{0,9}", "must be a whole number of 32 bits"),
    r"kubernetes\.io/config\.mirror": ("(?!)", "is only for a kubelet's own pods"),
    r"container\.apparmor\.security\.beta\.kubernetes\.io/.*": (
        "(?!)",
        "names a container that not all of the model's pods have",
    ),
    r"(container\.)?seccomp\.security\.alpha\.kubernetes\.io/.*": (
        "(runtime|docker)/default",
        "must be runtime/default, the profile that the pods have",
    ),
}


def pod_faults(spec: ModelSpec) -> Faults:
    yield from label_faults("spec.podLabels", spec.pod_labels or {})
    yield from _pod_annotation_faults("spec.podAnnotations", spec.pod_annotations or {})
    yield from label_faults("spec.nodeSelector", spec.node_selector or {})
    for index, toleration in enumerate(spec.tolerations or []):
        yield from _toleration_faults(f"spec.tolerations[{index}]", toleration)
    if spec.affinity:
        yield from affinity_faults("spec.affinity", spec.affinity)
    for index, variable in enumerate(spec.env or []):
        yield from variable_faults(f"spec.env[{index}]", variable)
    gpu = spec.accelerator_selector.resource_name or DEFAULT_GPU_RESOURCE
    yield from resource_name_faults("spec.acceleratorSelector.resourceName", gpu)
    yield from resource_faults("spec.resources", spec.resources or Resources(), ignored=gpu)
    yield from resource_faults("spec.sourceResources", spec.source_resources or Resources())
    yield from resource_faults("spec.router.resources", spec.router_settings.resources or Resources())
    yield from _reference_faults(spec)


def _pod_annotation_faults(field: str, annotations: dict[str, str]) -> Faults:
    yield from annotation_faults(field, annotations)
    for key, value in annotations.items():
        for keys, (values, message) in _KUBERNETES_ANNOTATIONS.items():
            if re.fullmatch(keys, key) and not (re.fullmatch(values, value) and _fits_32_bits(value)):
                yield f"{field}.{key}", message


def _fits_32_bits(text: str) -> bool:
    return not text[-1].isdigit() or -(2**31) <= int(text) < 2**31


def _toleration_faults(field: str, toleration: Toleration) -> Faults:
    if toleration.key:
        yield from key_faults(f"{field}.key", toleration.key)
    elif toleration.operator != "Exists":
        yield f"{field}.key", "is required, unless the operator is Exists"
    if toleration.operator != "Exists":
        yield from value_faults(f"{field}.value", toleration.value or "")
    elif toleration.value:
        yield f"{field}.value", "must be left out with the operator Exists"
    if toleration.toleration_seconds is not None and toleration.effect != "NoExecute":
        yield f"{field}.tolerationSeconds", "needs the effect NoExecute"


def _reference_faults(spec: ModelSpec) -> Faults:
    names = {
        "runtimeClassName": spec.runtime_class_name,
        "priorityClassName": spec.priority_class_name,
        "serviceAccountName": spec.service_account_name,
    }
    for field, name in names.items():
        if name:
            yield from name_faults(f"spec.{field}", name)
    secrets = [secret.name for secret in spec.image_pull_secrets or []]
    for index, secret in enumerate(secrets):
        if secret in secrets[:index]:
            yield f"spec.imagePullSecrets[{index}].name", "is given twice"
