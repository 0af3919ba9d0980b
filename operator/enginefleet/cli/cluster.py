"""Connects subcommands to a cluster with kubectl's flags, and reports API errors as one line."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import click

from enginefleet.api.gpunode import GpuNode
from enginefleet.api.model import InferenceModel
from enginefleet.kube.client import ApiError, Kube
from enginefleet.kube.kinds import GPU_NODE, INFERENCE_MODEL

_HINTS: dict[int | None, str] = {
    401: " (the cluster does not accept your credentials: sign in again)",
    404: " (is enginefleet installed in this cluster?)",
}


@contextmanager
def api_errors() -> Iterator[None]:
    """Turns an API error into a one-line message and exit status 1."""
    try:
        yield
    except ApiError as error:
        hint = _HINTS.get(error.status, "")
        raise click.ClickException(f"{str(error).strip()}{hint}") from error


def kubeconfig_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds --context and --kubeconfig to a command."""
    context = click.option("--context", help="The kubeconfig context to use.")
    file = click.option(
        "--kubeconfig", type=click.Path(exists=True, dir_okay=False), help="The kubeconfig file to use."
    )
    return context(file(command))


def cluster_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds --context and --kubeconfig to a command, and passes it a client as `kube`."""

    @kubeconfig_options
    @wraps(command)
    def connected(context: str | None, kubeconfig: str | None, **options: Any) -> None:
        with api_errors():
            command(kube=Kube(context, kubeconfig), **options)

    return connected


def with_cluster(command: Callable[..., None]) -> Callable[..., None]:
    """Does what `cluster_options` does, and also adds --namespace, which it passes as `namespace`."""

    @click.option("--namespace", "-n", help="The namespace to use. By default, the context's.")
    @cluster_options
    @wraps(command)
    def in_namespace(kube: Kube, namespace: str | None, **options: Any) -> None:
        command(kube=kube, namespace=namespace or kube.default_namespace, **options)

    return in_namespace


def read_model(kube: Kube, namespace: str, name: str) -> InferenceModel:
    if raw := kube.get(INFERENCE_MODEL, namespace, name):
        return InferenceModel.model_validate(raw)
    others = ", ".join(model["metadata"]["name"] for model in kube.list(INFERENCE_MODEL, namespace))
    raise click.ClickException(f"namespace {namespace} has no model {name!r}" + (f", only: {others}" if others else ""))


def read_gpu_nodes(kube: Kube) -> list[GpuNode]:
    return [GpuNode.model_validate(raw) for raw in kube.list(GPU_NODE)]
