"""Reach the engine store through a child process, which keeps boto3 out of the agent's memory."""

import logging
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from enginefleet.diagnosis import Failure, Reason
from enginefleet.transfer.cancellation import CancelCheck
from enginefleet.transfer.store_exits import EXIT_ABSENT, EXIT_DISK_FULL

logger = logging.getLogger(__name__)


def use_store(verb: str, uri: str, files: Path, check: CancelCheck) -> bool:
    """The store only saves time, so its failure is never the job's. A full disk is."""
    try:
        status, complaint = _run([sys.executable, "-m", "enginefleet.transfer.store", verb, uri, str(files)], check)
    except Failure as too_slow:
        status, complaint = 1, too_slow.message
    if status == EXIT_DISK_FULL:
        raise Failure(Reason.DISK_FULL, complaint)
    if status not in (0, EXIT_ABSENT):
        logger.warning("the engine store failed: %s", complaint)
        if verb == "get":
            shutil.rmtree(files)
            files.mkdir()
    return status == 0


def _run(command: list[str], check: CancelCheck) -> tuple[int, str]:
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, errors="replace") as child:
        try:
            while True:
                check()
                with suppress(subprocess.TimeoutExpired):
                    complaint = child.communicate(timeout=0.1)[1]
                    return child.returncode, complaint.strip()
        finally:
            child.kill()
