"""Builds the PersistentVolume and PVC for a revision's directory, since `restricted` pods may not mount a host path."""

from enginefleet.api.model import InferenceModel
from enginefleet.api.model_status import Release
from enginefleet.api.names import REVISION_LABEL
from enginefleet.api.revision import Revision
from enginefleet.controller.manifests.common import Desired, OnDrift, owned_metadata, revision_metadata
from enginefleet.controller.settings import Settings
from enginefleet.controller.views import Role
from enginefleet.kube.kinds import CLAIM, VOLUME


def volume(
    model: InferenceModel, revision: Revision, size: str, settings: Settings, *, may_be_replaced: bool
) -> Desired:
    # Cluster-scoped, so the model cannot own it: the operator removes it once no model asks for it.
    labels = owned_metadata(model, Role.SERVER, revision.name, {REVISION_LABEL: revision.name})["labels"]
    spec = {
        "accessModes": ["ReadOnlyMany"],
        "capacity": {"storage": size},
        "claimRef": {"namespace": model.namespace, "name": revision.name},
        "hostPath": {
            "path": f"{settings.cache_path}/{revision.runtime_name}/revisions/{revision.name}",
            "type": "Directory",
        },
        "persistentVolumeReclaimPolicy": "Retain",
        "storageClassName": "",
    }
    return Desired(
        VOLUME,
        VOLUME.manifest({"name": volume_name(revision), "labels": labels}, spec=spec),
        OnDrift.REPLACE if may_be_replaced else OnDrift.LEAVE,
    )


def claim(model: InferenceModel, release: Release, size: str) -> Desired:
    spec = {
        "accessModes": ["ReadOnlyMany"],
        "resources": {"requests": {"storage": size}},
        "storageClassName": "",
        "volumeName": volume_name(release.revision),
    }
    return Desired(CLAIM, CLAIM.manifest(revision_metadata(model, release), spec=spec), OnDrift.LEAVE)


def volume_name(revision: Revision) -> str:
    return f"enginefleet-{revision.name}"
