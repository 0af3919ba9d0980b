"""Builds the objects that the operator would create for a model, with the operator's own builders."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from enginefleet.api.model import InferenceModel
from enginefleet.api.model_status import History
from enginefleet.api.schema import Json
from enginefleet.api.source.fetch import PinnedSource
from enginefleet.controller.decide.common.namespace_limits import fit_resources
from enginefleet.controller.decide.objects.resource_requests import requesting
from enginefleet.controller.decide.rollout.target import release_of
from enginefleet.controller.manifests import router, serving
from enginefleet.controller.manifests.routing import Routing
from enginefleet.controller.manifests.service import service
from enginefleet.controller.manifests.source_pod import FetchTarget, source_pod
from enginefleet.controller.settings import Settings
from enginefleet.controller.views.policy import Limit, Quota
from enginefleet.kube.kinds import DEPLOYMENT, POD, SERVICE, Kind

# Only names and labels depend on the model's files, which a dry run does not fetch.
_UNFETCHED = PinnedSource(request="", digest="0" * 64)
# The operator derives a Triton pod's requests from those files, and lowers them to fit a quota, as far as its minimum.
_SMALLEST_REQUESTS = {"cpu": 0, "memory": 0}
_SUFFIX = "dry-run"


@dataclass(frozen=True)
class DryRunObject:
    title: str
    """What messages call it."""
    kind: Kind
    body: Json
    resources_field: str = "resources"
    """The field of the model's spec that sets its containers' resources."""
    is_needed: bool = True
    """Whether the model cannot do what its spec asks without this object."""


@dataclass(frozen=True)
class ObjectBuilder:
    settings: Settings
    limits: Sequence[Limit]
    quotas: Sequence[Quota]

    def objects(self, model: InferenceModel) -> Iterator[DryRunObject]:
        spec, settings = model.spec, self.settings
        release = release_of(model, History(), _UNFETCHED, settings)
        release = requesting(release, _SMALLEST_REQUESTS, self.limits, self.quotas).parts[0]
        triton = serving.deployment(model, release, spec.least_replicas, None).body
        yield DryRunObject("the Triton pod", POD, _pod_of(triton), is_needed=spec.replicas > 0)
        yield DryRunObject("the Triton Deployment", DEPLOYMENT, triton)

        resources = spec.source_resources or fit_resources(settings.source.resources, self.limits, self.quotas)
        source = source_pod(model, FetchTarget(), resources, settings).body
        source["metadata"]["name"] += f"-{_SUFFIX}"  # the real one may exist, and a pod cannot be edited
        yield DryRunObject("the source pod", POD, source, "sourceResources")

        yield DryRunObject("the Service", SERVICE, service(model, spec.pod_labels or {}).body)

        if (asked := spec.router_settings).enabled:
            resources = asked.resources or fit_resources(router.DEFAULT_RESOURCES, self.limits, self.quotas)
            made = router.objects(model, router.RouterSize(asked.replicas, resources), Routing(), release.pod, settings)
            pod = next(_pod_of(desired.body) for desired in made if desired.kind == DEPLOYMENT)
            is_needed = bool(spec.autoscaling) or spec.access.is_guarded
            yield DryRunObject("the router pod", POD, pod, "router.resources", is_needed=is_needed)


def _pod_of(deployment: Json) -> Json:
    """Builds the pod that the Deployment's ReplicaSet would create. Admission checks pods, and not their templates."""
    metadata, template = deployment["metadata"], deployment["spec"]["template"]
    name = f"{metadata['name']}-{_SUFFIX}"
    (model,) = metadata["ownerReferences"]
    identity = {
        "name": name,
        "namespace": metadata["namespace"],
        "ownerReferences": [model | {"apiVersion": DEPLOYMENT.api_version, "kind": "ReplicaSet", "name": name}],
    }
    return POD.manifest(template["metadata"] | identity, spec=template["spec"])
