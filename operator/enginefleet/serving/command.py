"""The command that starts Triton, the same for verification and for pods. It runs in the repository's parent."""

from collections.abc import Mapping, Sequence
from typing import Any

REPOSITORY_DIRECTORY = "repository"


def triton_command(launch: Mapping[str, Any], plugins: Sequence[str], endpoints: Sequence[str]) -> list[str]:
    """`endpoints` are the flags of the process that answers clients."""
    # The configuration is complete, and auto-completion would discard TensorRT's explanation of a bad plan.
    command = ["tritonserver", f"--model-repository={REPOSITORY_DIRECTORY}", "--disable-auto-complete-config"]
    command += [f"--backend-config=tensorrt,plugins={';'.join(plugins)}"] if plugins else []
    return [*command, *launch["arguments"], *endpoints]
