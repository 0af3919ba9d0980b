"""`enginefleet logs`: prints the full log of a build, from the node that ran it, or the logs of a model's pods."""

import io
from collections import deque
from http import HTTPStatus
from urllib.parse import urlencode

import click

from enginefleet.api.model import InferenceModel
from enginefleet.api.names import ROLE_LABEL
from enginefleet.cli.cluster import read_model, with_cluster
from enginefleet.cli.output import echo_json, output_option
from enginefleet.cli.pod_logs.containers import PodFilter
from enginefleet.cli.pod_logs.printing import print_logs
from enginefleet.controller.decide.status.build_logs import NoLogError, choose_log
from enginefleet.controller.views import GpuNodeView, Role
from enginefleet.kube.client import ApiError, Kube
from enginefleet.kube.kinds import GPU_NODE, POD, SERVICE
from enginefleet.transfer.server import PORT, TOKEN_HEADER, base_url

RELAY = "https:enginefleet-logs:logs"
"""The Service and port that relay logs to tenants, as they appear in a proxy path and in the chart's Role."""


@click.command()
@click.argument("name", metavar="MODEL")
@click.option("--serving", is_flag=True, help="Print the Triton pods' own logs, where a Python model's errors are.")
@click.option("--router", is_flag=True, help="Print the routers' logs, which hold the access log.")
@click.option("--release", help="With --serving, only the pods of this release.")
@click.option(
    "--node",
    help="Only this node's log. A build's is by default from a node where it failed, or else that compiled it.",
)
@click.option("--gpu-class", help="The GPU class whose log to print, as `enginefleet status` names it.")
@click.option("--tail", type=click.IntRange(0, 2**31 - 1), help="Only this many lines from the end of each log.")
@click.option("--follow", "-f", is_flag=True, help="Keep printing, also for pods that start later.")
@output_option
@with_cluster
def logs(
    kube: Kube,
    namespace: str,
    name: str,
    serving: bool,
    router: bool,
    release: str | None,
    node: str | None,
    gpu_class: str | None,
    tail: int | None,
    follow: bool,
    as_json: bool,
) -> None:
    """Print the log of a model's latest build, or of its pods."""
    if router and (serving or release or gpu_class):
        raise click.UsageError("--router does not go with --serving, --release or --gpu-class")
    if not (serving or router) and (release or follow):
        raise click.UsageError("--release needs --serving" if release else "--follow needs --serving or --router")
    model = read_model(kube, namespace, name)
    if serving or router:
        wanted = PodFilter(Role.ROUTER if router else Role.SERVER, release, node, gpu_class)
        print_logs(kube, model, wanted, tail=tail, follow=follow, as_json=as_json)
        return
    heading, log = _build_log(kube, model, node, gpu_class)
    lines = deque(io.BytesIO(log), maxlen=tail)
    if as_json:
        texts = [{"text": line.decode(errors="replace").rstrip("\r\n")} for line in lines]
        echo_json({"namespace": model.namespace, "model": name, "build": heading.removesuffix(":"), "lines": texts})
    else:
        click.echo(heading, err=True)
        click.echo(b"".join(lines), nl=False)


def _build_log(kube: Kube, model: InferenceModel, node: str | None, gpu_class: str | None) -> tuple[str, bytes]:
    try:
        return _from_agent(kube, model, node, gpu_class)
    except NoLogError as error:
        raise click.ClickException(str(error)) from error
    except ApiError as error:
        if error.status != HTTPStatus.FORBIDDEN:
            raise
        return _from_operator(kube, model, node, gpu_class)


def _from_agent(kube: Kube, model: InferenceModel, node: str | None, gpu_class: str | None) -> tuple[str, bytes]:
    """Returns a heading and the log, read from the agent. It needs an administrator's rights, and no operator."""
    log = choose_log(model, map(GpuNodeView.parse, kube.list(GPU_NODE)), node, gpu_class)
    labelled = kube.list(POD, label_selector=f"{ROLE_LABEL}={Role.AGENT}", field_selector=f"spec.nodeName={log.node}")
    # Any tenant can put that label on a pod, and would be sent the model's log token.
    agents = (pod for pod in labelled if base_url(pod["status"].get("podIP", "")) == log.agent.url)
    if not (agent := next(agents, None)):
        raise NoLogError(f"no agent runs on {log.node}")
    pod = POD.path(agent["metadata"]["namespace"], f"https:{agent['metadata']['name']}:{PORT}")
    try:
        return log.heading, kube.read(f"{pod}/proxy{log.path}", _credentials(model))
    except ApiError as error:
        if error.status != HTTPStatus.NOT_FOUND:
            raise
        raise log.not_started() from error


def _from_operator(kube: Kube, model: InferenceModel, node: str | None, gpu_class: str | None) -> tuple[str, bytes]:
    """Returns a heading and the log, relayed by the operator. A tenant may do this."""
    if not (system := model.status.operator_namespace):
        raise click.ClickException(f"the operator has not seen {model.name} yet, or is too old to give tenants logs")
    parameters = {"namespace": model.namespace, "model": model.name, "node": node, "gpuClass": gpu_class}
    query = urlencode({key: value for key, value in parameters.items() if value})
    try:
        answer = kube.read(f"{SERVICE.path(system, RELAY)}/proxy/log?{query}", _credentials(model))
    except ApiError as error:
        causes: dict[int | None, str] = {
            HTTPStatus.NOT_FOUND: str(error),
            HTTPStatus.FORBIDDEN: "you may not ask for build logs. The chart's tenantLogs.groups says who may",
        }
        cause = causes.get(error.status, f"the operator, which passes logs on to tenants, does not answer: {error}")
        raise click.ClickException(cause) from error
    heading, _, log = answer.partition(b"\n")
    return heading.decode(errors="replace"), log


def _credentials(model: InferenceModel) -> dict[str, str]:
    if not model.status.log_token:
        raise click.ClickException(f"the operator has not seen {model.name} yet, or is older than this command")
    return {TOKEN_HEADER: model.status.log_token}
