"""`enginefleet explain`: why a node is not serving a model, and what to do."""

import textwrap
from collections import defaultdict
from http import HTTPStatus

import click

from enginefleet.api.model import InferenceModel
from enginefleet.api.names import MODEL_LABEL, REBUILD_ANNOTATION, ROLE_LABEL
from enginefleet.api.problem import Problem
from enginefleet.cli.cluster import read_model, with_cluster
from enginefleet.cli.explanation import Explanation, explain_node, release_in_question
from enginefleet.controller.views import GpuNodeView, Node, Pod, Role
from enginefleet.formats import FORMATS
from enginefleet.kube.client import ApiError, Kube
from enginefleet.kube.kinds import GPU_NODE, NODE, POD

_NAMES_SHOWN = 5


@click.command()
@click.argument("name", metavar="MODEL")
@click.option("--node", "only_node", help="Explain only this node.")
@with_cluster
def explain(kube: Kube, namespace: str, name: str, only_node: str | None) -> None:
    """Say why a node is not serving a model, and what to do about it."""
    model = read_model(kube, namespace, name)
    ready = model.status.condition("Ready")
    said = f"{model.status.state}: {ready.message}" if ready else "not yet seen by the operator. Is it running?"
    click.echo(f"{click.style(f'{namespace}/{name}', bold=True)} is {said}")
    try:
        nodes = _explain_nodes(kube, model, only_node)
    except ApiError as error:
        if error.status != HTTPStatus.FORBIDDEN:
            raise
        nodes = {}
        click.echo(f"Nodes are not shown: {error}")

    failure = model.status.last_failure_info
    told = {problem.reason for explanation in nodes.values() for problem in explanation.problems}
    if failure and failure.reason not in told and failure.node in (None, only_node or failure.node):
        _show_problem(failure)
    _show_rebuild(model)
    alike = defaultdict(list)
    for node, explanation in nodes.items():
        alike[explanation.summary, *map(str, explanation.problems)].append(node)
    for names in alike.values():
        explanation = nodes[names[0]]
        more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        click.echo(f"\n{click.style(', '.join(names[:_NAMES_SHOWN]) + more, bold=True)}: {explanation.summary}")
        for problem in explanation.problems:
            _show_problem(problem)
        if explanation.has_log:
            click.echo(f"  Full log: enginefleet logs {name} -n {namespace} --node {names[0]}")


def _explain_nodes(kube: Kube, model: InferenceModel, only_node: str | None) -> dict[str, Explanation]:
    nodes = {raw["metadata"]["name"]: Node.parse(raw) for raw in kube.list(NODE)}
    if only_node and only_node not in nodes:
        raise click.ClickException(f"there is no node {only_node!r}")
    raw_gpu_nodes = list(kube.list(GPU_NODE))
    gpu_nodes = {raw["metadata"]["name"]: GpuNodeView.parse(raw) for raw in raw_gpu_nodes}
    servers = f"{MODEL_LABEL}={model.short_name},{ROLE_LABEL}={Role.SERVER}"
    pods = [Pod.parse(raw) for raw in kube.list(POD, model.namespace, label_selector=servers)]
    agents = [Pod.parse(raw) for raw in kube.list(POD, label_selector=f"{ROLE_LABEL}={Role.AGENT}")]
    release = release_in_question(model, raw_gpu_nodes)
    of_interest = [only_node] if only_node else sorted(nodes.keys() & {*gpu_nodes, *(pod.node for pod in agents)})
    return {
        name: explain_node(release, nodes[name], gpu_nodes.get(name), [p for p in pods + agents if p.node == name])
        for name in of_interest
    }


def _show_rebuild(model: InferenceModel) -> None:
    revision = model.status.history.deployed.revision if model.status.history.deployed else None
    if revision and (changes := FORMATS[revision.format].rebuild_would_change(revision, model.status.interface)):
        click.echo(f"\nA rebuild would change it. Set the annotation {REBUILD_ANNOTATION} to a new value for one.")
        for change in changes:
            click.echo(textwrap.fill(change, 100, initial_indent="  - ", subsequent_indent="    "))


def _show_problem(problem: Problem) -> None:
    click.echo(f"  {click.style(problem.reason, fg='red', bold=True)}: {problem.message}")
    for line in problem.evidence:
        if problem.message not in line:
            click.echo(f"    | {line}")
    click.echo(
        textwrap.fill(
            problem.remedy, 100, initial_indent="  Remedy: ", subsequent_indent="    ", break_on_hyphens=False
        )
    )
