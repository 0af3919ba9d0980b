"""The protocols that a model's clients may speak, and what each means for its pods and its routers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

ProtocolName = Literal["triton", "openai"]

HTTP_PORT = 8000
PORTS = {"http": HTTP_PORT, "grpc": 8001, "metrics": 8002}
"""The ports of a model's Service, by name."""


@dataclass(frozen=True, eq=False)
class ServingProtocol:
    """Describes a protocol and the server that speaks it. In a path, `{model}` stands for the model's name."""

    name: ProtocolName
    is_chat: bool
    """Whether clients send messages rather than tensors."""
    ports: Mapping[str, int]
    """The ports that a pod listens on, by name."""
    servers_metrics_port: int
    """Where the server itself has its metrics. If that is the client port, the launcher repeats them on `metrics`."""
    base_path: str
    """The path in `status.url`."""
    ready_path: str
    """The path that reports whether all of the server's models are ready."""
    model_ready_path: str
    live_path: str
    healthy_statuses: str
    """The answers at `ready_path` that pass the router's health check. While a rollout changes the protocol, pods of
    the other one still serve, and answer that they do not know the path."""
    longest_request_seconds: int
    """How long a stopping pod or router waits for its last request."""
    flags: tuple[str, ...]
    """The server's flags in a pod."""


_TRITON_EXIT_SECONDS = 30

TRITON = ServingProtocol(
    name="triton",
    is_chat=False,
    ports=PORTS,
    servers_metrics_port=PORTS["metrics"],
    base_path="/v2/models/{model}",
    ready_path="/v2/health/ready",
    model_ready_path="/v2/models/{model}/ready",
    live_path="/v2/health/live",
    healthy_statuses="200,404",
    longest_request_seconds=_TRITON_EXIT_SECONDS,
    flags=(f"--exit-timeout-secs={_TRITON_EXIT_SECONDS}",),
)
OPENAI = ServingProtocol(
    name="openai",
    is_chat=True,
    ports={"http": HTTP_PORT, "metrics": PORTS["metrics"]},
    servers_metrics_port=HTTP_PORT,
    base_path="/v1",
    ready_path="/health",
    model_ready_path="/health",
    live_path="/health",
    healthy_statuses="200,400,404",
    longest_request_seconds=600,
    flags=(f"--port={HTTP_PORT}",),
)


def protocol_named(name: str | None) -> ServingProtocol:
    """Returns the protocol of this name. Specs, interfaces and pod labels leave Triton's out, as the default."""
    return OPENAI if name == OPENAI.name else TRITON
