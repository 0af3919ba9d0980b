"""Reach the engine store through a child process, which keeps boto3 out of the agent's memory."""

import logging
import shutil
import subprocess
import sys
from pathlib import Path

logger = logging.getLogger(__name__)

_NOT_IN_STORE = 3


def use_store(verb: str, uri: str, files: Path, timeout_seconds: int) -> bool:
    """The store only saves time, so its failure is never the job's."""
    command = [sys.executable, "-m", "enginefleet.transfer.store", verb, uri, str(files)]
    try:
        result = subprocess.run(command, capture_output=True, errors="replace", timeout=timeout_seconds)
        if result.returncode in (0, _NOT_IN_STORE):
            return result.returncode == 0
        logger.warning("the engine store failed: %s", result.stderr.strip())
    except subprocess.TimeoutExpired:
        logger.warning("the engine store took over %d seconds for %s", timeout_seconds, uri)
    if verb == "get":
        shutil.rmtree(files)
        files.mkdir()
    return False
