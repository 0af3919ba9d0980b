"""The command that starts the server, the same for verification and for pods. It runs in the repository's parent."""

from collections.abc import Mapping, Sequence
from typing import Any

REPOSITORY_DIRECTORY = "repository"
WORKER_FLAG = "--model-control-mode=explicit"


def triton_command(launch: Mapping[str, Any], plugins: Sequence[str], endpoints: Sequence[str]) -> list[str]:
    """`endpoints` are the flags of the process that answers clients."""
    command = ["tritonserver", f"--model-repository={REPOSITORY_DIRECTORY}"]
    # Our configurations are complete, and auto-completion would discard TensorRT's explanation of a bad plan.
    command += [] if launch.get("tenantModels") else ["--disable-auto-complete-config"]
    command += [f"--backend-config=tensorrt,plugins={';'.join(plugins)}"] if plugins else []
    leader = [*command, *endpoints, *launch["arguments"]]  # Triton takes the last value of a flag
    if launch["ranks"] == 1:
        return leader
    # The other ranks stay inside the model's initialisation, and so never open these ports.
    worker = [*command, WORKER_FLAG, f"--load-model={launch['shardedModel']}", *endpoints]
    # Open MPI would count the node's cores as slots, and pin the ranks of every pod to the same first ones.
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", "1", *leader]
    return [*mpirun, ":", "-n", str(launch["ranks"] - 1), *worker]


def openai_command(launch: Mapping[str, Any], host: str, flags: Sequence[str]) -> list[str]:
    """One process, whatever the parallelism: it starts its own workers."""
    return ["trtllm-serve", *launch["arguments"], f"--host={host}", *flags]


def listen_flags(pod_ip: str) -> list[str]:
    """Triton's HTTP servers listen on one address family, by default IPv4. Probes come to the pod's first address."""
    if ":" not in pod_ip:
        return []
    return ["--http-address=ipv6:[::]", "--metrics-address=ipv6:[::]", "--grpc-address=[::]"]
