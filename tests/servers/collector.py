"""An OpenTelemetry collector's OTLP/HTTP receiver, for the JSON that Triton sends."""

import json
from dataclasses import dataclass

from tests.servers.base import Reply, Request, Server


@dataclass(frozen=True)
class Span:
    name: str
    trace_id: str
    parent_id: str | None
    seconds: float
    attributes: dict[str, str]
    """Its own and its resource's."""


class Collector(Server):
    def __init__(self, *arguments, **options) -> None:
        super().__init__(*arguments, **options)
        self.spans: list[Span] = []

    def answer(self, request: Request) -> Reply:
        if (request.method, request.path) != ("POST", "/v1/traces"):
            return Reply(404)
        self.spans += [
            Span(
                span["name"],
                span["traceId"],
                span.get("parentSpanId"),
                (int(span["endTimeUnixNano"]) - int(span["startTimeUnixNano"])) / 1e9,
                _attributes(sent["resource"]) | _attributes(span),
            )
            for sent in json.loads(request.body)["resourceSpans"]
            for scope in sent["scopeSpans"]
            for span in scope["spans"]
        ]
        return Reply(200, b"{}", {"Content-Type": "application/json"})


def _attributes(holder: dict) -> dict[str, str]:
    return {entry["key"]: next(iter(entry["value"].values())) for entry in holder.get("attributes", [])}
