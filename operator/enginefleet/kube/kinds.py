"""The kinds that enginefleet reads or writes, and where the API serves them."""

from dataclasses import dataclass
from urllib.parse import quote

from enginefleet.api.names import API_VERSION
from enginefleet.api.schema import Json


@dataclass(frozen=True)
class Kind:
    api_version: str
    name: str
    plural: str

    def path(self, namespace: str = "", name: str = "") -> str:
        root = "/api" if self.api_version == "v1" else "/apis"
        scope = f"/namespaces/{quote(namespace, safe='')}" if namespace else ""
        return f"{root}/{self.api_version}{scope}/{self.plural}/{quote(name, safe=':')}".rstrip("/")

    def manifest(self, metadata: Json, **body: object) -> Json:
        return {"apiVersion": self.api_version, "kind": self.name, "metadata": metadata, **body}


INFERENCE_MODEL = Kind(API_VERSION, "InferenceModel", "inferencemodels")
GPU_NODE = Kind(API_VERSION, "GpuNode", "gpunodes")
NODE = Kind("v1", "Node", "nodes")
POD = Kind("v1", "Pod", "pods")
EVENT = Kind("v1", "Event", "events")
QUOTA = Kind("v1", "ResourceQuota", "resourcequotas")
LIMIT_RANGE = Kind("v1", "LimitRange", "limitranges")
SERVICE = Kind("v1", "Service", "services")
VOLUME = Kind("v1", "PersistentVolume", "persistentvolumes")
CLAIM = Kind("v1", "PersistentVolumeClaim", "persistentvolumeclaims")
DEPLOYMENT = Kind("apps/v1", "Deployment", "deployments")
HPA = Kind("autoscaling/v2", "HorizontalPodAutoscaler", "horizontalpodautoscalers")
DISRUPTION_BUDGET = Kind("policy/v1", "PodDisruptionBudget", "poddisruptionbudgets")
NETWORK_POLICY = Kind("networking.k8s.io/v1", "NetworkPolicy", "networkpolicies")
CLAIM_TEMPLATE = Kind("resource.k8s.io/v1", "ResourceClaimTemplate", "resourceclaimtemplates")
DEFINITION = Kind("apiextensions.k8s.io/v1", "CustomResourceDefinition", "customresourcedefinitions")
LEASE = Kind("coordination.k8s.io/v1", "Lease", "leases")
LOCAL_QUEUE = Kind("kueue.x-k8s.io/v1beta2", "LocalQueue", "localqueues")
CLUSTER_QUEUE = Kind("kueue.x-k8s.io/v1beta2", "ClusterQueue", "clusterqueues")
