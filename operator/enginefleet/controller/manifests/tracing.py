"""Builds the flags and variables that make a pod's server send OpenTelemetry traces."""

from enginefleet.api.model import InferenceModel
from enginefleet.api.model_status import Release
from enginefleet.api.protocols import TRITON, protocol_named
from enginefleet.api.spec.pod import EnvVar
from enginefleet.serving.command import OPENAI_TRACES_FLAG

# A stopping Triton sends its last five batches one by one. At the default of 10 s each, a collector that does not
# answer would hold the pod's GPU until the kubelet kills it.
_EXPORT_SECONDS = 2
_LARGEST_RATE = 2**31 - 1
_POD_FIELDS = {"K8S_POD_NAME": "metadata.name", "K8S_NODE_NAME": "spec.nodeName"}


def tracing_flags(model: InferenceModel, release: Release) -> list[str]:
    """Returns the server's flags. The endpoint's rules admit no `$`, so the kubelet expands nothing in it."""
    if not (tracing := release.tracing):
        return []
    if protocol_named(release.revision.protocol) is not TRITON:
        return [f"{OPENAI_TRACES_FLAG}={tracing.url}"]
    settings = [
        "mode=opentelemetry",
        "level=TIMESTAMPS",  # and not TENSORS
        f"rate={_one_in(tracing.sample_rate)}",
        f"opentelemetry,url={tracing.url}",
        *(f"opentelemetry,resource={attribute}" for attribute in _attributes(model, release)),
    ]
    return [f"--trace-config={setting}" for setting in settings]


def tracing_variables(model: InferenceModel, release: Release) -> list[EnvVar]:
    if not (tracing := release.tracing):
        return []
    values = {"OTEL_EXPORTER_OTLP_TIMEOUT": str(_EXPORT_SECONDS)}
    if protocol_named(release.revision.protocol) is not TRITON:
        values |= {
            "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf",
            "OTEL_TRACES_SAMPLER": "parentbased_traceidratio",
            "OTEL_TRACES_SAMPLER_ARG": str(tracing.sample_rate),
            "OTEL_RESOURCE_ATTRIBUTES": ",".join(_attributes(model, release)),
        }
    return [
        *(EnvVar(name=name, value_from={"fieldRef": {"fieldPath": path}}) for name, path in _POD_FIELDS.items()),
        *(EnvVar(name=name, value=value) for name, value in values.items()),
    ]


def _one_in(fraction: float) -> int:
    """Returns Triton's `rate`. At 0, it traces only the requests that have a `traceparent`."""
    return round(min(1 / fraction, _LARGEST_RATE)) if fraction else 0


def _attributes(model: InferenceModel, release: Release) -> list[str]:
    return [
        f"service.name={model.name}",
        f"service.version={release.name}",
        f"k8s.namespace.name={model.namespace}",
        "k8s.pod.name=$(K8S_POD_NAME)",
        "k8s.node.name=$(K8S_NODE_NAME)",
    ]
