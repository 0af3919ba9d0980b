"""The operator's settings, which the Helm chart renders from its values."""

from typing import Literal

from pydantic import Field

from enginefleet.api.names import DEFAULT_GPU_RESOURCE
from enginefleet.api.runtime import Runtime
from enginefleet.api.schema import Schema
from enginefleet.api.source.fetch import SourcePolicy
from enginefleet.api.spec.access import Peer, in_namespaces
from enginefleet.api.spec.pod import EnvVar, LocalReference, Resources

# Where metrics scrapers are usually installed. Taking one of these names needs the right to create namespaces.
MONITORING_NAMESPACES = (
    *("monitoring", "observability", "prometheus", "kube-prometheus-stack", "kube-system"),
    *("cattle-monitoring-system", "gmp-system", "openshift-monitoring", "openshift-user-workload-monitoring"),
)


class SourceSettings(Schema):
    env: list[EnvVar] = []
    ca_bundle: str = ""
    policy: SourcePolicy = SourcePolicy()
    resources: Resources = Resources()
    pod_labels: dict[str, str] | None = None
    pod_annotations: dict[str, str] | None = None


class DraSettings(Schema):
    enabled: bool = False
    device_class: str = "gpu.nvidia.com"


class SharingSettings(Schema):
    mechanism: Literal["none", "time-slicing", "dra"] = "none"
    gpu_resource: str = f"{DEFAULT_GPU_RESOURCE}.shared"
    """With `time-slicing`, the resource that stands for one slice."""


class ServingSettings(Schema):
    gpu_resource: str = DEFAULT_GPU_RESOURCE
    runtime_class_name: str = ""
    dra: DraSettings = DraSettings()
    sharing: SharingSettings = SharingSettings()
    empty_dirs: bool = True

    def gpu_resource_for(self, *, shares_gpus: bool) -> str:
        """Returns the resource that a model's pods ask for, unless its spec names one."""
        is_sliced = shares_gpus and self.sharing.mechanism == "time-slicing"
        return self.sharing.gpu_resource if is_sliced else self.gpu_resource


class RouterSettings(Schema):
    image: str = "haproxy:3.2.21"
    cluster_domain: str = "cluster.local"


class AccessSettings(Schema):
    network_policies: bool = True
    from_: list[Peer] = Field([], alias="from")


class MonitoringSettings(Schema):
    from_: list[Peer] = Field([], alias="from")

    def peers(self, operator_namespace: str) -> list[Peer]:
        return self.from_ or [in_namespaces(operator_namespace, *MONITORING_NAMESPACES)]


class Settings(Schema):
    namespace: str
    image: str
    """The operator's own image, which also runs source, holder and placeholder pods."""
    image_pull_secrets: list[LocalReference] = []
    cache_path: str = "/var/lib/enginefleet"
    runtimes: dict[str, Runtime]
    placeholder_priority_class: str = ""
    """The PriorityClass of placeholder pods. An empty name turns them off."""
    assigned_user_ids: bool = False
    mps: bool = False
    gpu_prices: dict[str, float] = {}
    """The price of one GPU for an hour, by GPU class."""
    source: SourceSettings = SourceSettings()
    serving: ServingSettings = ServingSettings()
    router: RouterSettings = RouterSettings()
    access: AccessSettings = AccessSettings()
    monitoring: MonitoringSettings = MonitoringSettings()

    @property
    def prometheus_peers(self) -> list[Peer]:
        return self.monitoring.peers(self.namespace)
