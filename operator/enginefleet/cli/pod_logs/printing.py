"""Prints pods' log lines as text or JSON."""

import json
import re
from contextlib import suppress

import click

from enginefleet.api.model import InferenceModel
from enginefleet.api.schema import Json
from enginefleet.cli.output import echo_json
from enginefleet.cli.pod_logs.containers import Container, PodFilter, facts
from enginefleet.cli.pod_logs.reader import Line, LogReader
from enginefleet.controller.views import Role
from enginefleet.kube.client import Kube

_CONTROL = re.compile(
    r"[\x00-\x08\x0a-\x1f\x7f-\x9f]"
)  # a log can hold a caller's text, which must not steer a terminal


def print_logs(
    kube: Kube, model: InferenceModel, wanted: PodFilter, *, tail: int | None, follow: bool, as_json: bool
) -> None:
    notes: list[str] = []

    def note(text: str) -> None:
        if text not in notes:
            notes.append(text)
            if follow:
                click.echo(text, err=True)

    if wanted.role is Role.ROUTER and (router := model.spec.router_settings).enabled and not router.access_log:
        note("the routers log requests only with router.accessLog: true")
    reader = LogReader(kube, model, wanted, tail, note)
    if follow:
        for line in reader.follow():
            click.echo(json.dumps(_document(line)) if as_json else _text(line))
    else:
        _print_so_far(reader, notes, as_json=as_json)


def _print_so_far(reader: LogReader, notes: list[str], *, as_json: bool) -> None:
    """`notes` grows as the reader meets pods with no log."""
    model = reader.model
    read: set[Container] = set()
    lines, documents = reader.so_far(reader.containers(), read), []
    for line in lines:
        if as_json:
            documents.append(_document(line))
        else:
            click.echo(_text(line))
    if not (read or documents):
        raise click.ClickException("\n".join(notes))
    for text in notes:
        click.echo(text, err=True)
    if as_json:
        echo_json({"namespace": model.namespace, "model": model.name, "lines": documents, "notes": notes})


def _text(line: Line) -> str:
    """Prefixes the line much as `kubectl logs --prefix` does, so that `enginefleet diagnose` reads it too."""
    text = _CONTROL.sub(lambda found: repr(found[0])[1:-1], click.unstyle(line.text))
    return f"[pod/{line.container.pod_name}{'/previous' * line.container.is_previous}] {text}"


def _document(line: Line) -> Json:
    container = line.container
    document: Json = {"time": line.time.isoformat(timespec="microseconds"), "pod": container.pod_name}
    document |= {key: value for key, value in facts(container.pod).items() if value}
    document |= {"previous": container.is_previous, "text": line.text}
    if container.pod.role == Role.ROUTER and line.text.startswith("{"):
        with suppress(ValueError):
            document["request"] = json.loads(line.text)
    return document
