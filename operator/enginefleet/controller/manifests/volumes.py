"""A revision's directory as a volume and a claim, since `restricted` pods may not mount a host path."""

from enginefleet.api.model import InferenceModel
from enginefleet.api.names import REVISION_LABEL
from enginefleet.api.revision import Revision
from enginefleet.controller.manifests.common import Desired, OnDrift, owned_metadata
from enginefleet.controller.settings import Settings
from enginefleet.controller.snapshot import Role
from enginefleet.kube.kinds import CLAIM, VOLUME

_SIZE = {"storage": "1Mi"}  # only for binding; a host path has no size


def volume(model: InferenceModel, revision: Revision, settings: Settings) -> Desired:
    # Cluster-scoped, so the model cannot own it: the operator removes it once no model asks for it.
    labels = owned_metadata(model, Role.SERVER, revision.name, {REVISION_LABEL: revision.name})["labels"]
    spec = {
        "accessModes": ["ReadOnlyMany"],
        "capacity": _SIZE,
        "claimRef": {"namespace": model.namespace, "name": revision.name},
        "hostPath": {
            "path": f"{settings.cache_path}/{revision.runtime_name}/revisions/{revision.name}",
            "type": "Directory",
        },
        "persistentVolumeReclaimPolicy": "Retain",
        "storageClassName": "",
    }
    return Desired(
        VOLUME, VOLUME.manifest({"name": _volume_name(revision), "labels": labels}, spec=spec), OnDrift.LEAVE
    )


def claim(model: InferenceModel, revision: Revision) -> Desired:
    spec = {
        "accessModes": ["ReadOnlyMany"],
        "resources": {"requests": _SIZE},
        "storageClassName": "",
        "volumeName": _volume_name(revision),
    }
    metadata = owned_metadata(model, Role.SERVER, revision.name, {REVISION_LABEL: revision.name})
    return Desired(CLAIM, CLAIM.manifest(metadata, spec=spec), OnDrift.LEAVE)


def _volume_name(revision: Revision) -> str:
    return f"enginefleet-{revision.name}"
