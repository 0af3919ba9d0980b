"""Holds a pod on a time-sliced GPU back until the operator has set memory aside for it.

On such a node, the agent keeps `{"format": 1, "pods": {<pod name>: [<GPU UUID>, ...]}}` in the revision's directory.
"""

import json
import os
import signal
import sys
import time
from collections.abc import Collection
from pathlib import Path

from enginefleet.serving.drain import DRAIN_SIGNAL

ADMISSION_FILE = "admitted.json"
_POLL_SECONDS = 0.05


def wait_for_admission(revision: Path, gpu_uuids: Collection[str]) -> None:
    """Returns once this pod may use these GPUs. Their UUIDs are CUDA's, without `GPU-` or `MIG-`."""
    # The API server keeps a generated name within the 63 characters at which the kubelet cuts a hostname.
    path, pod = revision / ADMISSION_FILE, os.uname().nodename
    if _may_start(path, pod, gpu_uuids):
        return
    # PID 1 ignores a signal that it has no handler for. A pod that has not started has nothing to drain.
    for stop in (signal.SIGTERM, signal.SIGINT, DRAIN_SIGNAL):
        signal.signal(stop, lambda *_: sys.exit())
    print(f"Waiting until the operator sets memory aside for pod {pod} on its time-sliced GPU", flush=True)
    while not _may_start(path, pod, gpu_uuids):
        time.sleep(_POLL_SECONDS)


def _may_start(path: Path, pod: str, gpu_uuids: Collection[str]) -> bool:
    try:
        admitted = {uuid.partition("-")[2] for uuid in json.loads(path.read_bytes())["pods"][pod]}
    except FileNotFoundError:
        return True
    except (OSError, ValueError, KeyError, TypeError):  # a damaged file admits nobody until the agent repairs it
        return False
    return admitted.issuperset(gpu_uuids)
