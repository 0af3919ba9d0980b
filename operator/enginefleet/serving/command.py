"""Builds the server's command, which is the same for verification and for pods. It runs in the repository's parent."""

import os
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

REPOSITORY_DIRECTORY = "repository"
WORKER_FLAG = "--model-control-mode=explicit"
OPENAI_TRACES_FLAG = "--otlp_traces_endpoint"
# All of Triton's categories but health, metadata, model-config, inference and statistics.
_CLOSED_APIS = "logging,trace,shared-memory,model-repository"
_INPUT_SIZE_FLAG = "--http-max-input-size"
_DEFAULT_INPUT_BYTES, _MOST_INPUT_BYTES = 64 << 20, 2**31 - 1  # the second is gRPC's limit too
NO_USAGE_REPORTS = {"TRTLLM_NO_USAGE_STATS": "1"}
"""Stops TensorRT-LLM 1.3 and later from sending NVIDIA the model's architecture, its settings and the GPUs."""


def server_program(launch: Mapping[str, Any]) -> str:
    return "trtllm-serve" if launch.get("protocol") == "openai" else "tritonserver"


def triton_command(launch: Mapping[str, Any], plugins: Sequence[str], endpoints: Sequence[str]) -> list[str]:
    """Builds Triton's command, under mpirun for several ranks. `endpoints` are the flags of the rank that listens."""
    command = ["tritonserver", f"--model-repository={REPOSITORY_DIRECTORY}"]
    # Our configurations are complete, and auto-completion would discard TensorRT's explanation of a bad plan.
    command += [] if launch.get("tenantModels") else ["--disable-auto-complete-config"]
    command += [f"--backend-config=tensorrt,plugins={';'.join(plugins)}"] if plugins else []
    command += _restriction_flags() + _input_size_flags(launch.get("largestRequestBytes", 0))
    leader = [*command, *endpoints, *launch["arguments"]]  # Triton takes the last value of a flag
    if launch["ranks"] == 1:
        return leader
    # The other ranks stay inside the model's initialisation, and so never open these ports.
    worker = [*command, WORKER_FLAG, f"--load-model={launch['shardedModel']}", *endpoints]
    # Open MPI would count the node's cores as slots, and pin the ranks of every pod to the same first ones.
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", "1", *leader]
    return [*mpirun, ":", "-n", str(launch["ranks"] - 1), *worker]


def _input_size_flags(request_bytes: int) -> list[str]:
    """Raises Triton's limit on HTTP requests if needed. Before 25.06, it has none, and would refuse the flag."""
    if request_bytes > _DEFAULT_INPUT_BYTES:
        with suppress(OSError):  # the caller reports a server that cannot start
            usage = subprocess.run(["tritonserver", "--help"], stdout=subprocess.PIPE, stderr=subprocess.STDOUT).stdout
            if _INPUT_SIZE_FLAG.encode() in usage:
                return [f"{_INPUT_SIZE_FLAG}={min(request_bytes, _MOST_INPUT_BYTES)}"]
    return []


def _restriction_flags() -> list[str]:
    """Closes Triton's control APIs. It can only put them behind a header, so that gets a random, unshared value."""
    restriction = f"{_CLOSED_APIS}:closed-by-enginefleet={os.urandom(32).hex()}"
    return [f"--http-restricted-api={restriction}", f"--grpc-restricted-protocol={restriction}"]


def openai_command(launch: Mapping[str, Any], host: str, flags: Sequence[str]) -> list[str]:
    """Builds the command for trtllm-serve inside our wrappers. It starts its own workers, so it needs no mpirun."""
    from importlib import resources  # slow to import, and Triton's pods do not need it

    parts = (resources.files("enginefleet.serving") / name for name in ("openai_faults.py", "openai_routes.py"))
    wrapper = "\n".join(part.read_text(encoding="utf-8") for part in parts)
    return ["python3", "-c", wrapper, server_program(launch), *launch["arguments"], f"--host={host}", *flags]


def lacks_trace_exporter(flags: Sequence[str], environment: Mapping[str, str]) -> bool:
    """Whether trtllm-serve is asked for traces that it cannot send. It would log that once, and serve without them."""
    if not any(flag.startswith(OPENAI_TRACES_FLAG) for flag in flags):
        return False
    imports = "import opentelemetry.sdk.trace, opentelemetry.exporter.otlp.proto.http.trace_exporter"
    return subprocess.run(["python3", "-c", imports], env=environment).returncode != 0


def listen_flags(pod_ip: str) -> list[str]:
    """Makes Triton listen on IPv6 if the pod's first address, which probes use, is IPv6.

    Its HTTP servers listen on only one address family, by default IPv4.
    """
    if ":" not in pod_ip:
        return []
    return ["--http-address=ipv6:[::]", "--metrics-address=ipv6:[::]", "--grpc-address=[::]"]
