"""What `tracing` puts in a pod, and how a change of it rolls out."""

import pytest

from enginefleet.api.spec.tracing import Tracing
from enginefleet.controller.manifests.serving import pod_template
from tests.unit.controller.toy.cluster import Cluster
from tests.unit.controller.world import A100, alike, serving


def container(protocol="triton", **tracing):
    model = serving(alike(1), ["n000"]).model
    release = model.status.history.deployed
    release = release.replace(tracing=Tracing(**tracing), revision=release.revision.replace(protocol=protocol))
    return pod_template(model, release)["spec"]["containers"][0]


@pytest.mark.parametrize(
    ("endpoint", "url"),
    [
        ("http://otel:4318", "http://otel:4318/v1/traces"),
        ("http://otel:4318/", "http://otel:4318/v1/traces"),
        ("http://otel:4318/v1/traces", "http://otel:4318/v1/traces"),
        ("otel.monitoring:4318", "http://otel.monitoring:4318/v1/traces"),
        ("traces.test:443/otlp", "https://traces.test:443/otlp/v1/traces"),
        ("https://[fd00::1]/otlp/v1/traces/", "https://[fd00::1]/otlp/v1/traces"),
    ],
)
def test_an_endpoint_as_people_write_it(endpoint, url):
    assert f"--trace-config=opentelemetry,url={url}" in container(endpoint=endpoint)["args"]


@pytest.mark.parametrize(
    ("endpoint", "words"),
    [
        ("otel:4317", "OTLP/gRPC"),
        ("grpc://otel", "OTLP/gRPC"),
        ("https://me:secret@otel:4318", "no credentials"),
        ("https://otel/v1/traces?key=secret", "no credentials"),
        ("http://otel/$(TOKEN)", "must be a URL"),
        ("http://otel:4318\n", "must be a URL"),
        ("", "must be a URL"),
    ],
)
def test_an_endpoint_that_cannot_work_or_would_leak_is_refused(endpoint, words):
    with pytest.raises(ValueError, match=words):
        Tracing(endpoint=endpoint)


@pytest.mark.parametrize(("fraction", "rate"), [(1, 1), (0.3, 3), (0.01, 100), (5e-324, 2**31 - 1), (0, 0)])
def test_a_fraction_becomes_one_in_n(fraction, rate):
    assert f"--trace-config=rate={rate}" in container(endpoint="otel:4318", sample_rate=fraction)["args"]


def test_the_openai_server_gets_its_own_flag_and_the_sdks_variables():
    server = container("openai", endpoint="otel:4318", sample_rate=0.3)
    assert server["args"] == ["--port=8000", "--otlp_traces_endpoint=http://otel:4318/v1/traces"]
    values = {entry["name"]: entry.get("value") for entry in server["env"]}
    assert (values["OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"], values["OTEL_TRACES_SAMPLER_ARG"]) == ("http/protobuf", "0.3")
    # The kubelet expands only the variables that come earlier.
    assert "k8s.pod.name=$(K8S_POD_NAME)" in values["OTEL_RESOURCE_ATTRIBUTES"]
    assert [*values].index("K8S_POD_NAME") < [*values].index("OTEL_RESOURCE_ATTRIBUTES")


def test_it_replaces_the_pods_builds_nothing_and_is_held_back_by_suspend():
    cluster = Cluster({"a": [A100] * 2})
    cluster.serve()
    before = cluster.status()

    def traced():
        pods = cluster.pods()
        return ["--trace-config" in str(pod["spec"]["containers"][0]["args"]) for pod in pods]

    cluster.edit(suspend=True, tracing={"endpoint": "otel:4318"})
    cluster.run(120)
    assert traced() == [False]
    cluster.edit(suspend=False)
    cluster.run(120)
    assert traced() == [True]
    assert cluster.status().serving_revision == before.serving_revision
    assert cluster.status().serving_release != before.serving_release
    cluster.edit(tracing=None)
    cluster.run(120)
    assert (traced(), cluster.status().serving_release) == ([False], before.serving_release)
