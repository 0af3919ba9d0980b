"""The chosen pod fields that an InferenceModel exposes, named as core Kubernetes names them."""

from typing import Annotated, Literal

from pydantic import Field, WithJsonSchema

from enginefleet.api.schema import Json, Schema

Quantity = Annotated[int | str, WithJsonSchema({"x-kubernetes-int-or-string": True})]
CoreObject = Annotated[Json, WithJsonSchema({"type": "object", "x-kubernetes-preserve-unknown-fields": True})]


class Toleration(Schema):
    key: str | None = None
    """The taint's key. Left out, with the operator `Exists`, every key."""
    operator: Literal["Equal", "Exists"] | None = None
    """`Equal`, the default, compares `value`. `Exists` takes any value."""
    value: str | None = None
    """The taint's value."""
    effect: Literal["", "NoSchedule", "PreferNoSchedule", "NoExecute"] | None = None
    """The taint's effect. Left out, every effect."""
    toleration_seconds: int | None = None
    """With `NoExecute`, how long a pod stays after the taint appears. By default, for ever."""


class NodeSelectorRequirement(Schema):
    key: str
    """The name of the label or field."""
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt"]
    """How its value is compared with `values`."""
    values: list[str] | None = None
    """One or more for `In` and `NotIn`, one whole number for `Gt` and `Lt`, and otherwise none."""


class NodeSelectorTerm(Schema):
    match_expressions: list[NodeSelectorRequirement] | None = None
    """Requirements on the node's labels. All must hold."""
    match_fields: list[NodeSelectorRequirement] | None = None
    """Requirements on the node's `metadata.name`. All must hold."""


class NodeSelector(Schema):
    node_selector_terms: list[NodeSelectorTerm] = Field(min_length=1)
    """Alternatives: a node must match one of them."""


class PreferredSchedulingTerm(Schema):
    weight: int = Field(ge=1, le=100)
    """How much a match counts."""
    preference: NodeSelectorTerm
    """What a node should match."""


class NodeAffinity(Schema):
    required: NodeSelector | None = Field(None, alias="requiredDuringSchedulingIgnoredDuringExecution")
    """What a node must match, both to build and to serve."""
    preferred: list[PreferredSchedulingTerm] | None = Field(
        None, alias="preferredDuringSchedulingIgnoredDuringExecution"
    )
    """What the scheduler favours, beside `acceleratorSelector.preferredClasses`."""


class Affinity(Schema):
    node_affinity: NodeAffinity | None = None
    """As in a pod: the nodes to run on, by their labels."""
    pod_affinity: CoreObject | None = None
    """As in a pod: the pods to run near."""
    pod_anti_affinity: CoreObject | None = None
    """As in a pod: the pods to keep away from."""


class Resources(Schema):
    requests: dict[str, Quantity] | None = None
    """What the scheduler sets aside, by resource name, such as `cpu: 500m`."""
    limits: dict[str, Quantity] | None = None
    """The most that the container may use, by resource name, such as `memory: 4Gi`."""


class EnvVar(Schema):
    name: str
    """The variable's name."""
    value: str | None = None
    """Its value."""
    value_from: CoreObject | None = None
    """As in a pod: a Secret, a ConfigMap or a field of the pod to take the value from."""


class LocalReference(Schema):
    name: str
    """A Secret in the model's namespace."""


class PodSettings(Schema):
    node_selector: dict[str, str] | None = None
    """Labels that a node needs, both to build and to serve."""
    tolerations: list[Toleration] | None = None
    """As in a pod. The taint `nvidia.com/gpu` is always tolerated."""
    affinity: Affinity | None = None
    """As in a pod. Required node affinity also limits where engines are built."""
    resources: Resources | None = None
    """CPU and memory of the Triton container. Its GPUs are added for you. For either one that is not named here and
    has no default in the namespace, a request is derived from the model."""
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


class Platform(Schema):
    """What the chart says of the cluster, as far as it shapes a Triton pod."""

    assigned_user_ids: bool = False
    """Whether admission chooses the pod's user."""
    empty_dirs: bool = True
    """Whether `/tmp` and `/dev/shm` are volumes."""
    mps: bool = False
    """Whether the device plugin mounts `/dev/shm`."""
