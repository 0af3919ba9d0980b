"""One CDI file for each prepared claim, from which containerd gives a container the driver and its GPUs."""

import json
from collections.abc import Mapping
from pathlib import Path

from ..dra_devices import DRIVER
from ..gpus import CDI_DIRECTORY, DEVICE_NODES, LIBRARIES_VARIABLE, Gpu

_DIRECTORY = Path(CDI_DIRECTORY)
_KIND = f"k8s.{DRIVER}/claim"


def device_id(claim_uid: str, device: str) -> str:
    return f"{_KIND}={claim_uid}-{device}"


def write(claim_uid: str, gpus: Mapping[str, Gpu], mounts: Mapping[str, str], driver_version: str) -> None:
    devices = [
        {
            "name": f"{claim_uid}-{name}",
            "containerEdits": {"deviceNodes": [{"path": f"{DEVICE_NODES}/{gpu.uuid}", "hostPath": "/dev/null"}]},
        }
        for name, gpu in gpus.items()
    ]
    edits = {
        # As with the real driver, the variable does not say which GPU the container has.
        "env": ["NVIDIA_VISIBLE_DEVICES=void", f"{LIBRARIES_VARIABLE}={driver_version}"],
        "mounts": [
            {"containerPath": target, "hostPath": source, "options": ["rbind", "ro"]}
            for target, source in mounts.items()
        ],
    }
    draft = _path(claim_uid).with_suffix(".draft")
    draft.write_text(json.dumps({"cdiVersion": "0.5.0", "kind": _KIND, "devices": devices, "containerEdits": edits}))
    draft.replace(_path(claim_uid))


def remove(claim_uid: str) -> None:
    _path(claim_uid).unlink(missing_ok=True)


def is_held_by_another(claim_uid: str, gpu: Gpu) -> bool:
    others = (path for path in _DIRECTORY.glob(_path("*").name) if path != _path(claim_uid))
    return any(gpu.uuid in path.read_text() for path in others)


def _path(claim_uid: str) -> Path:
    return _DIRECTORY / f"{_KIND.replace('/', '-')}_{claim_uid}.json"
