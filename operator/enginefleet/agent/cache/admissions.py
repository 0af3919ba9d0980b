"""Writes the file from which a revision's launchers learn whether they may use a time-sliced GPU."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from enginefleet.agent.cache.disk import FULL_DISK_ERRNOS, Scratch
from enginefleet.agent.cache.untrusted import TamperedError, read_file
from enginefleet.api.gpunode import AdmittedPod
from enginefleet.serving.admission import ADMISSION_FILE


def write_admissions(volume: Path, admitted: Sequence[AdmittedPod], scratch: Scratch) -> None:
    """Lists the admitted pods of this revision alone, since its tenant can read the file."""
    pods = {pod.name: sorted(pod.gpus) for pod in admitted if pod.revision == volume.name}
    path, content = volume / ADMISSION_FILE, json.dumps({"format": 1, "pods": pods}, sort_keys=True).encode()
    with suppress(TamperedError):
        if read_file(volume, ADMISSION_FILE, len(content)) == content:
            return
    if path.is_dir():  # a rename replaces anything else, and leaves no moment without the file
        scratch.remove(path)
    try:
        scratch.write(path, content)
    except OSError as error:
        if error.errno not in FULL_DISK_ERRNOS:
            raise
        # The reconcile must go on to make room. An empty file needs no block, and admits nobody meanwhile.
        with suppress(OSError):
            os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o644))
