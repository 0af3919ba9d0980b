"""The pod that fetches a model as its tenant, and then offers it to the agents."""

from enginefleet.api.fetch import REQUEST_VARIABLE, FetchRequest
from enginefleet.api.model import InferenceModel
from enginefleet.api.model_status import PinnedSource
from enginefleet.api.names import fingerprint
from enginefleet.api.schema import Json
from enginefleet.controller.manifests.common import (
    CONTAINER_SECURITY,
    Desired,
    OnDrift,
    literal,
    owned_metadata,
    plain,
    pod_spec,
)
from enginefleet.controller.settings import Settings
from enginefleet.controller.snapshot import Role
from enginefleet.kube.kinds import POD
from enginefleet.transfer.offer import ADDRESS_VARIABLE, TOKEN_VARIABLE
from enginefleet.transfer.server import PORT

_FILES, _IDENTITY = "/data/model", "/data/identity.pem"


def source_pod_name(model: InferenceModel) -> str:
    """A pod cannot be edited, so whatever should start a new download gives a new name."""
    spec = model.spec
    access = [
        spec.secret_name,
        spec.service_account_name,
        plain(spec.image_pull_secrets),
        plain(spec.tolerations),
    ]
    request = fingerprint([model.metadata.uid, model.source_request, model.retry_token, access], 8)
    return f"{model.short_name}-source-{request}"


def source_pod(model: InferenceModel, pinned: PinnedSource | None, settings: Settings) -> Desired:
    spec = model.spec
    scheme, _, location = spec.storage_uri.partition("://")
    private: dict[str, Json] = {}
    if spec.secret_name:
        private["secret"] = {"secret": {"secretName": spec.secret_name}}
    if scheme == "pvc":
        private["claim"] = {"persistentVolumeClaim": {"claimName": location.partition("/")[0], "readOnly": True}}
    request = FetchRequest(
        uri=spec.storage_uri,
        format=spec.model_format.name,
        sha256=spec.sha256,
        digest=pinned.digest if pinned else None,
        version=pinned.version if pinned else None,
        directory=_FILES,
        identity=_IDENTITY,
        secret_directory="/secret" if "secret" in private else None,
        claim_directory="/claim" if "claim" in private else None,
        ca_bundle=settings.source.ca_bundle or None,
        policy=settings.source.policy,
    )
    volumes: dict[str, Json] = {"data": {"emptyDir": {}}, "tmp": {"emptyDir": {}}} | private
    fetch = _container("fetch", settings, ["enginefleet.source.fetch", "/dev/termination-log"], list(volumes))
    fetch["env"] = plain(
        [
            *settings.source.env,
            {"name": "HOME", "value": "/tmp"},
            {"name": REQUEST_VARIABLE, "value": literal(request.model_dump_json(by_alias=True))},
        ]
    )
    offer = _container("offer", settings, ["enginefleet.transfer.offer", _FILES, _IDENTITY], ["data"])
    offer["ports"] = [{"name": "transfer", "containerPort": PORT}]
    offer["env"] = [
        {"name": TOKEN_VARIABLE, "value": model.transfer_token},
        {"name": ADDRESS_VARIABLE, "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
    ]
    metadata = owned_metadata(model, Role.SOURCE, source_pod_name(model), spec.pod_labels or {})
    body = pod_spec(
        spec,
        restartPolicy="OnFailure",  # the kubelet's back-off is the retry
        terminationGracePeriodSeconds=1,
        initContainers=[fetch],
        containers=[offer],
        volumes=[{"name": name, **source} for name, source in volumes.items()],
    )
    annotations = {"annotations": spec.pod_annotations or {}}
    return Desired(POD, POD.manifest(metadata | annotations, spec=body), OnDrift.LEAVE)


def _container(name: str, settings: Settings, module_and_arguments: list[str], volumes: list[str]) -> Json:
    return {
        "name": name,
        "image": settings.image,
        "command": ["python", "-m", *module_and_arguments],
        "resources": settings.source.resources.to_json(),
        "securityContext": CONTAINER_SECURITY,
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [{"name": volume, "mountPath": f"/{volume}"} for volume in volumes],
    }
