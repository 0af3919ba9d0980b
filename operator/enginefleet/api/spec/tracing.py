"""Where a model's pods send their OpenTelemetry traces, and how many."""

import re

from pydantic import Field

from enginefleet.api.schema import Schema, ValidationRule

_TRACES_PATH = "/v1/traces"
# These patterns mean the same in RE2 and in Python.
_HOST = r"([A-Za-z0-9_][A-Za-z0-9_.-]*|\[[0-9A-Fa-f:.]+\])"
_PORT = "(:([1-9][0-9]{0,3}|[1-5][0-9]{4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5]))?"
_URL = f"(https?://)?{_HOST}{_PORT}(/[A-Za-z0-9_.~%/-]*)?"
_CREDENTIALS = ".*[@?].*"
_GRPC = "grpcs?://.*|([a-z]+://)?[^/]*:4317(/.*)?"


def _endpoint_rule(message: str, pattern: str, *, must_match: bool) -> ValidationRule:
    return ValidationRule(
        message,
        f"{'' if must_match else '!'}self.endpoint.matches(r'^({pattern})$')",
        lambda tracing: bool(re.fullmatch(pattern, tracing.endpoint)) == must_match,
        field="endpoint",
    )


class Tracing(Schema):
    endpoint: str = Field(max_length=512)
    """The collector's OTLP/HTTP address, such as `http://otel-collector.monitoring:4318`. `/v1/traces` is added unless
    it ends in that."""
    sample_rate: float = Field(0.01, ge=0, le=1)
    """The fraction of requests to trace. The default is 0.01. Triton traces one request in N, with the nearest whole N.
    It also traces requests that have a `traceparent`, so 0 leaves the choice to callers."""

    rules = (
        _endpoint_rule(
            "must hold no credentials and no query, since the pod's spec shows it."
            " Set OTEL_EXPORTER_OTLP_HEADERS from a Secret in env",
            _CREDENTIALS,
            must_match=False,
        ),
        _endpoint_rule(
            "is an OTLP/gRPC address, and traces are sent over OTLP/HTTP, whose usual port is 4318",
            _GRPC,
            must_match=False,
        ),
        _endpoint_rule("must be a URL such as http://otel-collector.monitoring:4318", _URL, must_match=True),
    )

    @property
    def url(self) -> str:
        """The full URL that traces are posted to."""
        base = self.endpoint.rstrip("/").removesuffix(_TRACES_PATH)
        if not base.startswith(("http://", "https://")):
            base = f"{'https' if base.partition('/')[0].endswith(':443') else 'http'}://{base}"
        return base + _TRACES_PATH
