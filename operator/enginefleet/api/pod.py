"""The chosen pod fields that an InferenceModel exposes, named as core Kubernetes names them."""

from typing import Annotated, Literal

from pydantic import Field, WithJsonSchema

from enginefleet.api.schema import Json, Schema

Quantity = Annotated[int | str, WithJsonSchema({"x-kubernetes-int-or-string": True})]
CoreObject = Annotated[Json, WithJsonSchema({"type": "object", "x-kubernetes-preserve-unknown-fields": True})]


class Toleration(Schema):
    key: str | None = None
    operator: Literal["Equal", "Exists"] | None = None
    value: str | None = None
    effect: Literal["", "NoSchedule", "PreferNoSchedule", "NoExecute"] | None = None
    toleration_seconds: int | None = None


class Requirement(Schema):
    key: str
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt"]
    values: list[str] | None = None


class NodeTerm(Schema):
    match_expressions: list[Requirement] | None = None
    match_fields: list[Requirement] | None = None


class NodeTerms(Schema):
    node_selector_terms: list[NodeTerm] = Field(min_length=1)


class PreferredTerm(Schema):
    weight: int = Field(ge=1, le=100)
    preference: NodeTerm


class NodeAffinity(Schema):
    required: NodeTerms | None = Field(None, alias="requiredDuringSchedulingIgnoredDuringExecution")
    preferred: list[PreferredTerm] | None = Field(None, alias="preferredDuringSchedulingIgnoredDuringExecution")


class Affinity(Schema):
    node_affinity: NodeAffinity | None = None
    pod_affinity: CoreObject | None = None
    pod_anti_affinity: CoreObject | None = None


class Resources(Schema):
    requests: dict[str, Quantity] | None = None
    limits: dict[str, Quantity] | None = None


class EnvVar(Schema):
    name: str
    value: str | None = None
    value_from: CoreObject | None = None


class LocalReference(Schema):
    name: str


class PodSettings(Schema):
    node_selector: dict[str, str] | None = None
    """Labels that a node needs, both to build and to serve."""
    tolerations: list[Toleration] | None = None
    """As in a pod. The taint `nvidia.com/gpu` is always tolerated."""
    affinity: Affinity | None = None
    """As in a pod. Required node affinity also limits where engines are built."""
    resources: Resources | None = None
    """CPU and memory of the Triton container. Its one GPU is added for you."""
    env: list[EnvVar] | None = None
    """Environment of the Triton container."""
    runtime_class_name: str | None = None
    """As in a pod. By default, the chart's `serving.runtimeClassName`."""
    priority_class_name: str | None = None
    """As in a pod."""
    service_account_name: str | None = None
    """The service account of the Triton pods and of the pod that fetches the model."""
    image_pull_secrets: list[LocalReference] | None = None
    """As in a pod, for the Triton image and for the operator's image, which fetches the model."""
    pod_labels: dict[str, str] | None = None
    """Extra labels on the model's pods."""
    pod_annotations: dict[str, str] | None = None
    """Extra annotations on the model's pods."""
