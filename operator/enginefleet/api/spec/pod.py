"""The pod fields that an InferenceModel exposes, under their names in core Kubernetes."""

from typing import Annotated, Literal

from pydantic import Field, WithJsonSchema

from enginefleet.api.schema import Json, Schema

Quantity = Annotated[int | str, WithJsonSchema({"x-kubernetes-int-or-string": True})]
CoreObject = Annotated[Json, WithJsonSchema({"type": "object", "x-kubernetes-preserve-unknown-fields": True})]


class Toleration(Schema):
    key: str | None = None
    """The taint's key. If it is left out and the operator is `Exists`, every key matches."""
    operator: Literal["Equal", "Exists"] | None = None
    """`Equal`, the default, compares `value`. `Exists` matches any value."""
    value: str | None = None
    """The taint's value."""
    effect: Literal["", "NoSchedule", "PreferNoSchedule", "NoExecute"] | None = None
    """The taint's effect. If it is left out, every effect matches."""
    toleration_seconds: int | None = None
    """With `NoExecute`, how long a pod stays after the taint appears. By default, for ever."""


class NodeSelectorRequirement(Schema):
    key: str
    """The name of the label or field."""
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt"]
    """How its value is compared with `values`."""
    values: list[str] | None = None
    """The values to compare with. `In` and `NotIn` need at least one, `Gt` and `Lt` need one integer, and the other
    operators take none."""


class NodeSelectorTerm(Schema):
    match_expressions: list[NodeSelectorRequirement] | None = None
    """Requirements on the node's labels. All must hold."""
    match_fields: list[NodeSelectorRequirement] | None = None
    """Requirements on the node's `metadata.name`. All must hold."""


class NodeSelector(Schema):
    node_selector_terms: list[NodeSelectorTerm] = Field(min_length=1)
    """The terms, of which a node must match at least one."""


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
    """What the scheduler prefers, in addition to `acceleratorSelector.preferredClasses`."""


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
    """The variable's value."""
    value_from: CoreObject | None = None
    """As in a pod: a Secret, a ConfigMap or a field of the pod to take the value from."""


class LocalReference(Schema):
    name: str
    """The name of a Secret in the model's namespace."""


class PodSettings(Schema):
    node_selector: dict[str, str] | None = None
    """The labels that a node needs, both to build and to serve the model."""
    tolerations: list[Toleration] | None = None
    """The pods' tolerations. The taint `nvidia.com/gpu` is always tolerated."""
    affinity: Affinity | None = None
    """The Triton pods' affinity. Required node affinity also limits where engines are built."""
    resources: Resources | None = None
    """The CPU and memory of the Triton container. Its GPUs are added automatically. Where neither this field nor the
    namespace gives CPU or memory, a request is estimated from the model."""
    env: list[EnvVar] | None = None
    """The environment variables of the Triton container."""
    runtime_class_name: str | None = None
    """The Triton pods' RuntimeClass. The default is the chart's `serving.runtimeClassName`."""
    priority_class_name: str | None = None
    """The priority class of the Triton pods and the router pods."""
    service_account_name: str | None = None
    """The service account of the Triton pods, the router pods and the pod that fetches the model."""
    image_pull_secrets: list[LocalReference] | None = None
    """The pull Secrets for the images of the model's pods: Triton's, the router's, and the operator's, which fetches
    the model. They also log in to the registry of an `oci://` URI."""
    pod_labels: dict[str, str] | None = None
    """Extra labels on the model's pods."""
    pod_annotations: dict[str, str] | None = None
    """Extra annotations on the model's pods."""


class Platform(Schema):
    """The chart's facts about the cluster that shape a Triton pod."""

    assigned_user_ids: bool = False
    """Whether admission assigns the pod's user ID."""
    empty_dirs: bool = True
    """Whether `/tmp` and `/dev/shm` are emptyDir volumes."""
    mps: bool = False
    """Whether GPUs are shared through MPS, for which the device plugin mounts `/dev/shm`."""
