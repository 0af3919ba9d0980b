"""`enginefleet operator` and `enginefleet agent`, which the chart runs."""

import logging
from pathlib import Path
from typing import TypeVar

import click
from pydantic import ValidationError

from enginefleet.api.runtime import Runtime
from enginefleet.api.schema import Schema
from enginefleet.cli.cluster import api_errors
from enginefleet.controller.settings import Settings

_Parsed = TypeVar("_Parsed", bound=Schema)
_AGENT_OWN_BYTES = 200 << 20

_address = click.option(
    "--address",
    envvar="POD_IP",
    default="127.0.0.1",
    show_default=True,
    show_envvar=True,
    help="The IP address to listen on.",
)


@click.command()
@click.option(
    "--settings",
    envvar="ENGINEFLEET_SETTINGS",
    required=True,
    show_envvar=True,
    help="The operator's settings, as the JSON that the chart renders.",
)
@_address
@click.option("--metrics-port", default=8080, show_default=True, help="The port for Prometheus metrics.")
@click.option("--health-port", default=8081, show_default=True, help="The port for health probes.")
@click.option("--logs-port", default=0, help="The port that relays build logs to tenants. By default there is none.")
def operator(settings: str, address: str, metrics_port: int, health_port: int, logs_port: int) -> None:
    """Run the operator. The chart does this."""
    from enginefleet.controller.main import run_operator

    _start_logging()
    with api_errors():
        run_operator(_parse_json(Settings, settings, "--settings"), address, metrics_port, health_port, logs_port)


@click.command()
@click.option("--node", envvar="NODE_NAME", required=True, show_envvar=True, help="This node's name.")
@click.option("--runtime-name", default="default", show_default=True, help="The runtime's name in the chart.")
@click.option(
    "--runtime",
    envvar="ENGINEFLEET_RUNTIME",
    required=True,
    show_envvar=True,
    help="The runtime's definition, as the JSON that the chart renders.",
)
@click.option(
    "--cache",
    type=click.Path(path_type=Path, resolve_path=True),
    default="/var/lib/enginefleet",
    show_default=True,
    help="The directory for models and engines.",
)
@click.option(
    "--cache-quota-mib", type=click.IntRange(1), default=102400, show_default=True, help="The cache's size limit."
)
@_address
@click.option("--port", default=8443, show_default=True, help="The port from which other agents download.")
@click.option(
    "--pod-resources-socket",
    type=click.Path(path_type=Path),
    help="The kubelet's pod-resources socket. Without it, no GPU is reserved, and no pod's GPU is known.",
)
@click.option("--dra", is_flag=True, help="Pods get GPUs through DRA, so no holder pod can reserve one.")
@click.option(
    "--engine-store", metavar="s3://BUCKET/PREFIX", help="An object store through which agents share engines."
)
@click.option(
    "--memory-limit-bytes",
    envvar="MEMORY_LIMIT_BYTES",
    type=int,
    show_envvar=True,
    help="The container's memory limit, which the agent and its builds share.",
)
@click.option(
    "--build-memory-base-mib",
    type=click.IntRange(1),
    default=8192,
    show_default=True,
    help="The fixed part of a build's memory limit. The rest grows with the model's size.",
)
@click.option(
    "--check-interval", type=click.FloatRange(1), default=30, show_default=True, help="Seconds between GPU checks."
)
def agent(
    node: str,
    runtime_name: str,
    runtime: str,
    cache: Path,
    cache_quota_mib: int,
    address: str,
    port: int,
    pod_resources_socket: Path | None,
    dra: bool,
    engine_store: str | None,
    memory_limit_bytes: int | None,
    build_memory_base_mib: int,
    check_interval: float,
) -> None:
    """Run the agent of one GPU node. The chart does this."""
    from enginefleet.agent.main import run_agent
    from enginefleet.agent.settings import AgentSettings

    _start_logging()
    settings = AgentSettings(
        node=node,
        runtime_name=runtime_name,
        runtime=_parse_json(Runtime, runtime, "--runtime"),
        cache=cache,
        cache_quota_bytes=cache_quota_mib << 20,
        address=address,
        port=port,
        pod_resources_socket=pod_resources_socket,
        engine_store=engine_store,
        memory_limit_bytes=max(memory_limit_bytes - _AGENT_OWN_BYTES, 1) if memory_limit_bytes else None,
        probe_seconds=check_interval,
        build_memory_base_bytes=build_memory_base_mib << 20,
        dra=dra,
    )
    with api_errors():
        run_agent(settings)


def _parse_json(kind: type[_Parsed], text: str, option: str) -> _Parsed:
    try:
        return kind.model_validate_json(text)
    except ValidationError as error:
        faults = (f"{'.'.join(map(str, fault['loc']))} {fault['msg']}".strip() for fault in error.errors())
        raise click.BadParameter("; ".join(faults), param_hint=option) from error


def _start_logging() -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("urllib3").setLevel(logging.ERROR)  # it warns of each retry that then succeeds
