"""`enginefleet explain`: says why a model, or one node, is not serving, and what to do."""

import shlex
from collections.abc import Mapping, Sequence
from http import HTTPStatus

import click

from enginefleet.api.model import InferenceModel
from enginefleet.api.names import MODEL_LABEL, ROLE_LABEL
from enginefleet.api.phases import is_asleep
from enginefleet.api.spec.build import QUANTIZED
from enginefleet.cli.cluster import read_model, with_cluster
from enginefleet.cli.explain.nodes import Explanation, explain_node, release_for, wanted_releases
from enginefleet.cli.explain.report import ModelReport, ReportEntry, print_report
from enginefleet.cli.explain.tenant_view import explain_classes, explain_own_nodes
from enginefleet.cli.model_summary import notes_of, repository_rows, warnings_of
from enginefleet.cli.output import echo_json, output_option
from enginefleet.cli.tuning_table import tuning_line
from enginefleet.cli.validation.server.settings import installed_settings
from enginefleet.controller.decide.rollout.suspension import settings_in_force
from enginefleet.controller.views import GpuNodeView, Node, Pod, Role
from enginefleet.kube.client import ApiError, Kube
from enginefleet.kube.kinds import GPU_NODE, NODE, POD

_NO_POD_THERE = "has no pod of this model. Only someone who may read nodes can see why"
_NOT_TUNED = "It may run faster with `build.precision: auto` and `tuning.enabled`: see docs/tuning.md"
_OUTDATED = (
    "An earlier release of enginefleet made the engines that serve. They are replaced by ones that have passed today's "
    "accuracy check, as soon as nothing blocks the rollout."
)


@click.command()
@click.argument("name", metavar="MODEL")
@click.option("--node", "only_node", help="Explain only this node.")
@output_option
@with_cluster
def explain(kube: Kube, namespace: str, name: str, only_node: str | None, as_json: bool) -> None:
    """Say why a model is not serving, and what to do about it."""
    model = read_model(kube, namespace, name)
    pods: list[Pod] = []
    try:
        servers = f"{MODEL_LABEL}={model.short_name},{ROLE_LABEL}={Role.SERVER}"
        pods = [Pod.parse(raw) for raw in kube.list(POD, namespace, label_selector=servers)]
        nodes = _explain_nodes(kube, model, pods, only_node)
    except ApiError as error:
        if error.status != HTTPStatus.FORBIDDEN:
            raise
        nodes = None
    report = build_report(model, pods, nodes, only_node)
    if as_json:
        echo_json(report.to_json())
    else:
        print_report(report)


def _explain_nodes(
    kube: Kube, model: InferenceModel, pods: Sequence[Pod], only_node: str | None
) -> dict[str, Explanation]:
    """Explains each GPU node, or just `only_node`. It needs the right to read nodes, GpuNodes and all pods."""
    nodes = {raw["metadata"]["name"]: Node.parse(raw) for raw in kube.list(NODE)}
    if only_node and only_node not in nodes:
        raise click.ClickException(f"there is no node {only_node!r}")
    gpu_nodes = {raw["metadata"]["name"]: GpuNodeView.parse(raw) for raw in kube.list(GPU_NODE)}
    agents = [Pod.parse(raw) for raw in kube.list(POD, label_selector=f"{ROLE_LABEL}={Role.AGENT}")]
    settings = installed_settings(kube) if model.spec.shares_gpus else None
    releases = wanted_releases(model, gpu_nodes.values(), settings.serving if settings else None)
    asleep = is_asleep(model.status.history)
    autoscaled = bool(settings_in_force(model).autoscaling and model.spec.replicas)

    def explained(name: str) -> Explanation:
        node, gpu_node, here = nodes[name], gpu_nodes.get(name), [pod for pod in (*pods, *agents) if pod.node == name]
        return explain_node(
            release_for(releases, node, gpu_node), node, gpu_node, here, asleep=asleep, autoscaled=autoscaled
        )

    of_interest = [only_node] if only_node else sorted(nodes.keys() & {*gpu_nodes, *(pod.node for pod in agents)})
    return {name: explained(name) for name in of_interest}


def _tuning_notes(model: InferenceModel) -> list[str]:
    spec = model.spec
    has_chosen = spec.is_searched or spec.tuning or spec.build.precision in QUANTIZED
    if spec.model_format.name == "onnx" and not has_chosen:
        return [_NOT_TUNED]
    return [tuning_line(record) for record in model.status.tuning or []]


def build_report(
    model: InferenceModel, pods: Sequence[Pod], all_nodes: Mapping[str, Explanation] | None, only_node: str | None
) -> ModelReport:
    """Builds the report. `all_nodes` is None for a user who may not read nodes, who gets the GPU classes instead."""
    status, ready = model.status, model.status.condition("Ready")
    classes = explain_classes(status) if all_nodes is None and not only_node else {}
    nodes = explain_own_nodes(pods) if all_nodes is None else all_nodes
    failure = status.last_failure_info
    if only_node:
        had_failure = failure is not None and failure.node == only_node
        nodes = {only_node: nodes.get(only_node, Explanation("is not serving" if had_failure else _NO_POD_THERE))}
        failure = failure if failure and failure.node in (None, only_node) else None
    reported = {problem.reason for found in (*classes.values(), *nodes.values()) for problem in found.problems}
    revision = status.history.deployed.revision if status.history.deployed else None

    def entries(explanations: Mapping[str, Explanation], flag: str) -> list[ReportEntry]:
        logs = ["enginefleet", "logs", model.name, "-n", model.namespace, flag]
        return [
            ReportEntry(
                name=name,
                summary=found.summary,
                problems=list(found.problems),
                log_command=shlex.join([*logs, name]) if found.has_log else None,
            )
            for name, found in explanations.items()
        ]

    return ModelReport(
        namespace=model.namespace,
        model=model.name,
        state=status.state,
        message=ready.message if ready else "not yet seen by the operator. Is it running?",
        warnings=warnings_of(model),
        notes=notes_of(model) + _tuning_notes(model),
        problems=[failure] if failure and failure.reason not in reported else [],
        rebuild_would_change=[_OUTDATED] if revision and revision.is_outdated else [],
        models=repository_rows(status),
        gpu_classes=entries(classes, "--gpu-class"),
        nodes=entries(nodes, "--node"),
        all_nodes=all_nodes is not None,
    )
