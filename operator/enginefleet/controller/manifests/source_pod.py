"""Builds the source pod, which fetches a model with its tenant's credentials and then serves it to the agents."""

from dataclasses import dataclass

from enginefleet.api.gpunode import PROTOCOL_VERSION
from enginefleet.api.model import InferenceModel
from enginefleet.api.names import GROUP, fingerprint
from enginefleet.api.schema import Json
from enginefleet.api.source.fetch import REQUEST_VARIABLE, FetchRequest, IntendedUse, PinnedSource, SourcePart
from enginefleet.api.source.registries import ACR
from enginefleet.api.spec.pod import Resources
from enginefleet.controller.manifests.common import (
    CONTAINER_SECURITY,
    Desired,
    OnDrift,
    literal,
    outside_mesh,
    owned_metadata,
    plain,
    pod_spec,
)
from enginefleet.controller.settings import Settings
from enginefleet.controller.views import Role
from enginefleet.formats import FORMATS
from enginefleet.kube.kinds import POD
from enginefleet.transfer.offer import ADDRESS_VARIABLE
from enginefleet.transfer.server import PORT

SETTINGS_ANNOTATION = f"{GROUP}/fetch-settings"
TOKEN_HASH_ANNOTATION = f"{GROUP}/token-hash"
# A mesh's classic sidecar starts after the init containers, whose traffic is already sent to it.
_NATIVE_SIDECAR = ("sidecar.istio.io/nativeSidecar", "config.alpha.linkerd.io/proxy-enable-native-sidecar")
# EKS and GKE go by the service account alone. Azure's webhook sees only pods with this label.
_AZURE_IDENTITY = {"azure.workload.identity/use": "true"}
_FILES, _IDENTITY = "/data/model", "/data/identity.pem"
# KServe keeps S3's endpoint in the Secret's annotations. The pod needs a token to read those, if the tenant allows it.
_TOKEN: Json = {
    "projected": {
        "sources": [
            {"serviceAccountToken": {"path": "token", "expirationSeconds": 600}},
            {"configMap": {"name": "kube-root-ca.crt", "items": [{"key": "ca.crt", "path": "ca.crt"}]}},
            {"downwardAPI": {"items": [{"path": "namespace", "fieldRef": {"fieldPath": "metadata.namespace"}}]}},
        ]
    }
}
# This is a file, since changing a variable would take a new pod, and so a new download.
_TOKEN_HASH: Json = {
    "downwardAPI": {
        "items": [{"path": "token-hash", "fieldRef": {"fieldPath": f"metadata.annotations['{TOKEN_HASH_ANNOTATION}']"}}]
    }
}


@dataclass(frozen=True)
class FetchTarget:
    """The parts that a source pod is to fetch, and the pins that their bytes must match."""

    parts: frozenset[SourcePart] = frozenset(SourcePart)
    model: PinnedSource | None = None
    samples_digest: str | None = None


def source_pod_name(model: InferenceModel) -> str:
    """Returns a name that changes with whatever should start a new download, since a pod cannot be edited."""
    spec = model.spec
    access = [spec.secret_name, spec.service_account_name, plain(spec.image_pull_secrets), plain(spec.tolerations)]
    # The protocol version is included, so that an upgrade replaces the pods that accept an earlier release's token.
    request = fingerprint([model.metadata.uid, model.source_request, model.retry_token, access, PROTOCOL_VERSION], 8)
    return f"{model.short_name}-source-{request}"


def settings_hash(model: InferenceModel, download: FetchTarget, settings: Settings) -> str:
    """Hashes the settings whose change restarts a failing download, but leaves a healthy one running."""
    spec = model.spec
    ours = [settings.image, settings.source.to_json(), settings.assigned_user_ids]
    wanted = [intent.to_json()] if (intent := _intended_use(model, settings)) else []
    pins = [sorted(download.parts), download.model and download.model.digest, download.samples_digest]
    return fingerprint([*ours, pins, plain(spec.source_resources), spec.pod_labels, spec.pod_annotations, *wanted])


def _intended_use(model: InferenceModel, settings: Settings) -> IntendedUse | None:
    spec = model.spec
    runtimes = [settings.runtimes[name] for name in spec.runtimes if name in settings.runtimes]
    return FORMATS[spec.model_format.name].intended_use(spec, runtimes)


def source_pod(
    model: InferenceModel, download: FetchTarget, resources: Resources, settings: Settings, token_hash: str = ""
) -> Desired:
    spec, pinned = model.spec, download.model
    # A part that is not fetched needs no PVC, which may be gone.
    uris = (
        spec.storage_uri if SourcePart.MODEL in download.parts else "",
        (spec.validation.samples_uri or "") if SourcePart.SAMPLES in download.parts else "",
    )
    private: dict[str, Json] = {}
    if spec.secret_name:
        private["secret"] = {"secret": {"secretName": spec.secret_name}}
    claim, samples_claim = map(_pvc_of, uris)
    for volume, name in {"claim": claim, "samples": samples_claim if samples_claim != claim else None}.items():
        if name:
            private[volume] = {"persistentVolumeClaim": {"claimName": name, "readOnly": True}}
    if spec.secret_name and any(uri.startswith("s3://") for uri in uris):
        private["token"] = _TOKEN
    logins = (spec.image_pull_secrets or []) if any(uri.startswith("oci://") for uri in uris) else []
    # Optional, as they are to the kubelet.
    pulls = {f"pull-{n}": {"secret": {"secretName": login.name, "optional": True}} for n, login in enumerate(logins)}
    private |= pulls
    request = FetchRequest(
        uri=spec.storage_uri,
        format=spec.model_format.name,
        sha256=spec.sha256,
        expected_digest=spec.digest if not pinned or (spec.digest or "").lower() == pinned.own_digest else None,
        intent=None
        if pinned
        else _intended_use(model, settings),  # what serves may need the files, whatever the spec says
        samples_uri=spec.validation.samples_uri,
        parts=sorted(download.parts),
        inputs=pinned.inputs if pinned and SourcePart.MODEL not in download.parts else None,
        samples_digest=download.samples_digest,
        digest=pinned.own_digest if pinned else None,
        version=pinned.version if pinned else None,
        directory=_FILES,
        identity=_IDENTITY,
        secret_directory="/secret" if "secret" in private else None,
        secret_name=spec.secret_name,
        token_directory="/token" if "token" in private else None,
        pull_secret_directories=[f"/{volume}" for volume in pulls],
        claim_directory="/claim" if "claim" in private else None,
        samples_claim_directory="/samples" if "samples" in private else "/claim" if samples_claim else None,
        ca_bundle=settings.source.ca_bundle or None,
        policy=settings.source.policy,
    )
    volumes: dict[str, Json] = {"data": {"emptyDir": {}}, "tmp": {"emptyDir": {}}} | private
    address = {"name": ADDRESS_VARIABLE, "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}
    fetch = _container("fetch", settings, ["enginefleet.source.fetch", "/dev/termination-log"], list(volumes))
    fetch["env"] = plain(
        [
            *settings.source.env,
            {"name": "HOME", "value": "/tmp"},
            address,
            {"name": REQUEST_VARIABLE, "value": literal(request.model_dump_json(by_alias=True))},
        ]
    )
    volumes["access"] = _TOKEN_HASH
    offering = ["enginefleet.transfer.offer", _FILES, _IDENTITY, "/access/token-hash"]
    offer = _container("offer", settings, offering, ["data", "access"])
    offer["ports"] = [{"name": "transfer", "containerPort": PORT}]
    offer["env"] = [address]
    fetch["resources"] = offer["resources"] = resources.to_json()
    identity = _AZURE_IDENTITY if spec.service_account_name and any(map(_is_at_acr, uris)) else {}
    labels = identity | (spec.pod_labels or {}) | (settings.source.pod_labels or {})
    metadata = owned_metadata(model, Role.SOURCE, source_pod_name(model), labels)
    body = pod_spec(
        spec,
        assigned_ids=settings.assigned_user_ids,
        restartPolicy="OnFailure",  # the kubelet's back-off is the retry
        terminationGracePeriodSeconds=1,
        initContainers=[fetch],
        containers=[offer],
        volumes=[{"name": name, **source} for name, source in volumes.items()],
    )
    metadata["annotations"] = _annotations(model, download, settings) | {TOKEN_HASH_ANNOTATION: token_hash}
    return Desired(POD, POD.manifest(metadata, spec=body), OnDrift.LEAVE)


def _annotations(model: InferenceModel, download: FetchTarget, settings: Settings) -> dict[str, str]:
    """Returns the pod's annotations. The chart's are for this pod alone, so they override the model's."""
    return (
        outside_mesh(model.spec.pod_annotations or {}, PORT)  # the offer has its own TLS and token
        | dict.fromkeys(_NATIVE_SIDECAR, "true")
        | (settings.source.pod_annotations or {})
        | {SETTINGS_ANNOTATION: settings_hash(model, download, settings)}
    )


def _pvc_of(uri: str) -> str | None:
    scheme, _, location = uri.partition("://")
    return location.partition("/")[0] if scheme == "pvc" else None


def _is_at_acr(uri: str) -> bool:
    scheme, _, location = uri.partition("://")
    return scheme == "oci" and bool(ACR.fullmatch(location.partition("/")[0].lower().removesuffix(":443")))


def _container(name: str, settings: Settings, module_and_arguments: list[str], volumes: list[str]) -> Json:
    return {
        "name": name,
        "image": settings.image,
        "command": ["python", "-m", *module_and_arguments],
        "securityContext": CONTAINER_SECURITY,
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [{"name": volume, "mountPath": f"/{volume}"} for volume in volumes],
    }
