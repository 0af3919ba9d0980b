"""Sends one request to a pod behind a model's Service, and prints the answer."""

import math
import shlex
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import click

from enginefleet.api.interface import Interface, Signature
from enginefleet.api.model import InferenceModel
from enginefleet.api.protocols import protocol_named
from enginefleet.api.schema import Json
from enginefleet.cli.cluster import read_model
from enginefleet.cli.infer import protocol, snippets
from enginefleet.cli.infer.chat import chat
from enginefleet.cli.infer.connection import Connection, describe_origin
from enginefleet.cli.infer.headers import HOW_TO_GIVE_A_TOKEN, CallHeaders, read_token
from enginefleet.cli.infer.target import ForwardTarget, find_target
from enginefleet.cli.infer.tensors import (
    InputError,
    TensorData,
    checked_request,
    example_request,
    is_float,
    read_inputs,
)
from enginefleet.cli.output import echo_json
from enginefleet.formats import FORMATS
from enginefleet.kube.client import Kube

_VALUES_SHOWN = 4


@dataclass(frozen=True)
class InferOptions:
    """The flags that say what to send."""

    input_file: Path | None = None
    repository_model: str | None = None
    messages: Sequence[str] = ()
    release: str | None = None
    token_file: Path | None = None


def call_model(kube: Kube, namespace: str, name: str, options: InferOptions, timeout: int, as_json: bool) -> None:
    model = read_model(kube, namespace, name)
    target, interface = find_target(kube, model, options.release), model.status.interface
    if not (target and interface):
        ready = model.status.condition("Ready")
        detail = f"It is {model.status.state}: {ready.message}" if ready else "The operator has not seen it yet"
        raise click.ClickException(
            f"no pod of {name} is ready. {detail}\nSee `enginefleet explain {name} -n {namespace}`"
        )
    is_chat = protocol_named(interface.protocol).is_chat
    if options.input_file if is_chat else options.messages:
        raise click.UsageError(f"{name} takes {'--message, not --input' if is_chat else '--input, not --message'}")
    interface = (
        _repository_model_interface(interface, options.repository_model) if options.repository_model else interface
    )
    request = [] if is_chat else _request(model, interface, options.input_file)
    headers = _headers(model, target, options)
    if not model.status.available_replicas:
        click.echo(f"No Triton pod is ready, so the answer waits for one to start, {timeout} s at most.", err=True)
    connection = Connection(kube, model, target, headers, timeout)
    report: Json = {
        "namespace": namespace,
        "model": name,
        "pod": target.pod,
        "url": _url_of(model.status.url, options.repository_model),
        "portForward": _port_forward(model, target, options.release),
    }
    if is_chat:
        chat(connection, options.messages, report, as_json)
        return
    began, called, address = time.monotonic(), interface.entry or name, f"localhost:{target.service_port}"
    answer, origin = _send(connection, called, request)
    report |= origin | {
        "seconds": round(time.monotonic() - began, 4),
        "curl": snippets.curl_call(address, called, request, interface.outputs, headers),
        "python": snippets.python_call(address, called, request, interface.outputs, headers, timeout),
    }
    if as_json:
        outputs = [protocol.tensor_metadata(value) | {"data": _data(value)} for value in answer]
        echo_json(report | {"inputs": [*map(protocol.tensor_metadata, request)], "outputs": outputs})
    else:
        _show(report, request, answer)


def _repository_model_interface(interface: Interface, name: str) -> Interface:
    models = {model.name: model for model in interface.models or []}
    if name not in models:
        known = f"its models are {', '.join(models)}" if models else "it is not a repository"
        raise click.ClickException(f"there is no model {name!r} in it: {known}")
    return Interface(entry=name, **{field: getattr(models[name], field) for field in Signature.model_fields})


def _url_of(url: str | None, repository_model: str | None) -> str | None:
    """Returns the URL of the model that is called. `status.url` ends with the name of a repository's entry model."""
    return f"{url.rpartition('/')[0]}/{quote(repository_model, safe='')}" if url and repository_model else url


def _request(model: InferenceModel, interface: Interface, input_file: Path | None) -> list[TensorData]:
    try:
        if input_file:
            return checked_request(interface, read_inputs(input_file))
        return example_request(interface, FORMATS[model.spec.model_format.name].example_values(model.spec, interface))
    except InputError as error:
        raise click.ClickException(f"{input_file}: {error}" if input_file else str(error)) from error


def _send(connection: Connection, called: str, request: Sequence[TensorData]) -> tuple[list[TensorData], Json]:
    """Returns the outputs, and where they came from."""
    with connection.post(protocol.infer_path(called), *protocol.encode(request)) as response:
        body = response.read()
    try:
        return protocol.decode(body, response.getheader(protocol.HEADER_LENGTH)), connection.origin(response)
    except (ValueError, KeyError, TypeError) as error:
        raise click.ClickException(
            f"the answer of pod {connection.target.pod} is not Triton's: {body[:80]!r}"
        ) from error


def _headers(model: InferenceModel, target: ForwardTarget, options: InferOptions) -> CallHeaders:
    """Leaves the token out unless a router checks it, since it may be another model's."""
    token = None
    if target.checks_tokens and not (token := read_token(options.token_file)):
        raise click.ClickException(f"{model.name} takes a token. {HOW_TO_GIVE_A_TOKEN}")
    return CallHeaders(options.release, token)


def _port_forward(model: InferenceModel, target: ForwardTarget, release: str | None) -> str:
    """Returns kubectl's command. With no router to read the header, only the choice of a pod chooses a release."""
    is_pinned = release and not target.is_router
    to = (
        [f"pod/{target.pod}", f"{target.service_port}:{target.pod_port}"]
        if is_pinned
        else [f"service/{model.short_name}", str(target.service_port)]
    )
    return shlex.join(["kubectl", "port-forward", "-n", model.namespace, *to])


def _data(value: TensorData) -> list[object]:
    """Returns the values as a flat list. NaN and infinity become None, since JSON has neither."""
    if not is_float(value.datatype):
        return list(value.array.ravel().tolist())
    return [number if math.isfinite(number) else None for number in value.array.astype(float).ravel().tolist()]


def _show(report: Json, request: Sequence[TensorData], answer: Sequence[TensorData]) -> None:
    def heading(text: str) -> None:
        click.echo(f"\n{click.style(text, bold=True)}")

    subject = click.style(f"{report['namespace']}/{report['model']}", bold=True)
    click.echo(f"{subject} answered in {report['seconds']:.2f} s, through a port-forward to pod {report['pod']}.")
    click.echo(f"{describe_origin(report)}\n")
    rows = [
        (label, value.name, value.datatype, str(value.shape), _first_values(value))
        for label, values in (("sent", request), ("got", answer))
        for value in values
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        click.echo("  " + "  ".join(map(str.ljust, row, widths)).rstrip())
    heading("To send it yourself, keep this running in another terminal:")
    click.echo(report["portForward"])
    heading("Then, with curl:")
    click.echo(report["curl"])
    heading("Or in Python, after `pip install 'tritonclient[http]'`:")
    click.echo(report["python"])
    if zeroed := snippets.zeroed_inputs(request):
        click.echo(f"\nTo stay short, both send zeros for {', '.join(zeroed)}.")
    if report["url"]:
        click.echo(
            f"\nPods of its namespace, and of access.from, need no port-forward: the model is at {report['url']}"
        )


def _first_values(value: TensorData) -> str:
    first = value.array.ravel()[:_VALUES_SHOWN]
    shown = (f"{float(item):.4g}" for item in first) if is_float(value.datatype) else map(repr, first.tolist())
    return " ".join(shown) + " ..." * (value.array.size > _VALUES_SHOWN)
