"""Locates and runs the tools in NVIDIA's `-trtllm-python-py3` image.

They are installed in the image's own Python and not in this package's environment, so each runs as a subprocess.
"""

import os
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path

from enginefleet.diagnosis import Failure, Reason

PYTHON = "python3"
BUILD_TOOL = "trtllm-build"
EXAMPLES = Path("/app/examples/models/core")
TRITON_MODELS = Path("/app/all_models")
VILA_SOURCE = Path("/opt/VILA")  # not in NVIDIA's image: the administrator adds it to the builder image

ENVIRONMENT = {
    # Upstream loads tokenizers with trust_remote_code, which must find nothing to download.
    "HF_HUB_OFFLINE": "1",
    # PyTorch names its cache directories after the user, and the unprivileged user ID is not in /etc/passwd.
    "USER": "enginefleet",
}

_VERSION = """
import sys
from importlib import metadata
try:
    print(metadata.version(sys.argv[1]))
except metadata.PackageNotFoundError:
    pass
"""


class ToolError(Exception):
    """One of the image's tools failed. The cause is in its log."""


def installed(distribution: str) -> str | None:
    """Returns the version of a package in the image's Python, without importing it, which could need a GPU."""
    command = [PYTHON, "-c", _VERSION, distribution]
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True, env=os.environ | ENVIRONMENT
    )
    if done.returncode:
        raise ToolError(f"the image's {PYTHON} exited with status {done.returncode}")
    return done.stdout.strip() or None


def require(path: Path, purpose: str) -> Path:
    """Returns the path, or reports a broken runtime if the image lacks it."""
    if not path.exists():
        raise Failure(Reason.RUNTIME_BROKEN, f"the builder image has no {path}, which {purpose} needs")
    return path


def model_code(template: str, name: str) -> dict[str, str]:
    """Returns the Python files of one of the image's Triton models, by their paths under the model name `name`."""
    entry = require(TRITON_MODELS / template / "1/model.py", "the Triton repository")
    return {f"{name}/1/{path.name}": path.read_text(encoding="utf-8") for path in sorted(entry.parent.glob("*.py"))}


def run(command: Sequence[str], directory: Path) -> None:
    print(f"Running {shlex.join(command)}", flush=True)
    try:
        status = subprocess.run(command, cwd=directory, env=os.environ | ENVIRONMENT).returncode
    except FileNotFoundError as error:
        raise Failure(Reason.RUNTIME_BROKEN, f"the builder image has no {command[0]} on its PATH") from error
    tool = Path(command[1]).name if command[0] == PYTHON else command[0]
    if status == -9:  # the OOM killer, since the agent would have killed this process too
        raise Failure(Reason.HOST_OUT_OF_MEMORY, f"{tool} was ended by SIGKILL")
    if status:
        raise ToolError(f"{tool} exited with status {status}")
