"""`enginefleet logs`: the full log of a build, from the node that ran it."""

from http import HTTPStatus

import click

from enginefleet.api.names import ROLE_LABEL
from enginefleet.cli.cluster import read_gpu_nodes, read_model, with_cluster
from enginefleet.controller.views import Role
from enginefleet.kube.client import ApiError, Kube
from enginefleet.kube.kinds import POD
from enginefleet.transfer.server import PORT, TOKEN_HEADER, base_url


@click.command()
@click.argument("name", metavar="MODEL")
@click.option("--node", help="By default, a node where it failed, or else one that compiled it.")
@click.option("--gpu-class", help="As `enginefleet status` names it.")
@with_cluster
def logs(kube: Kube, namespace: str, name: str, node: str | None, gpu_class: str | None) -> None:
    """Print the full log of a model's latest build and verification."""
    model = read_model(kube, namespace, name)
    revision = model.status.target_revision or model.status.serving_revision
    found = [
        (gpu_node.name, agent.url, engine)
        for gpu_node in read_gpu_nodes(kube)
        for agent in gpu_node.status.runtimes.values()
        for engine in agent.engines
        if engine.revision == revision and node in (None, gpu_node.name) and gpu_class in (None, engine.gpu_class)
    ]
    if not found:
        raise click.ClickException(f"no such build of {name} is known. Try `enginefleet explain {name}`")
    node, url, engine = min(found, key=lambda entry: (not entry[2].problem, entry[2].origin != "Compiled"))
    labelled = kube.list(POD, label_selector=f"{ROLE_LABEL}={Role.AGENT}", field_selector=f"spec.nodeName={node}")
    # Any tenant can put that label on a pod, and would be sent the model's token.
    agents = (pod for pod in labelled if base_url(pod["status"].get("podIP", "")) == url)
    if not (agent := next(agents, None)):
        raise click.ClickException(f"no agent runs on {node}")
    pod = POD.path(agent["metadata"]["namespace"], f"https:{agent['metadata']['name']}:{PORT}")
    try:
        log = kube.read(f"{pod}/proxy/logs/{revision}/{engine.gpu_class}", {TOKEN_HEADER: model.transfer_token})
    except ApiError as error:
        if error.status != HTTPStatus.NOT_FOUND:
            raise
        raise click.ClickException(f"{node} has not started on {engine.gpu_class} yet") from error
    click.echo(f"Revision {revision} on {node}, {engine.gpu_class}:", err=True)
    click.echo(log, nl=False)
