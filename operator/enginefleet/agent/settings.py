"""The agent's settings, which the chart passes as flags."""

from dataclasses import dataclass
from pathlib import Path

from enginefleet.api.runtime import Runtime


@dataclass(frozen=True)
class AgentSettings:
    node: str
    runtime_name: str
    runtime: Runtime
    cache: Path
    cache_quota_bytes: int
    address: str
    port: int
    pod_resources_socket: Path | None
    engine_store: str | None
    memory_limit_bytes: int | None
    probe_seconds: float
    build_memory_base_bytes: int
    dra: bool = False
