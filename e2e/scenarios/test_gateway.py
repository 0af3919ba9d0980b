"""The manual's example behind a real gateway: Traefik, in a pod, on the Gateway API's own CRDs.

No package has those CRDs, so `GATEWAY_API_SOURCE` must name a checkout of kubernetes-sigs/gateway-api at v1.5.1.
Without that, this test is not collected.
"""

import json
import os
import secrets
from contextlib import suppress
from pathlib import Path

import grpc
import numpy as np
import pytest
import tritonclient.grpc
import yaml
from tritonclient.utils import InferenceServerException

from e2e.cluster.shell import REPOSITORY, CommandError, run, wait_until
from e2e.models import tiny
from e2e.simulation import gpus
from tests.servers.authority import PrivateAuthority

__test__ = "GATEWAY_API_SOURCE" in os.environ
pytestmark = pytest.mark.long

HTTP_HOST, GRPC_HOST = "minilm.models.example.com", "minilm-grpc.models.example.com"
TRACE = "ab" * 16
GATEWAY_CLASS = {
    "apiVersion": "gateway.networking.k8s.io/v1",
    "kind": "GatewayClass",
    "metadata": {"name": "traefik"},
    "spec": {"controllerName": "traefik.io/gateway-controller"},
}


@pytest.fixture
def gateway(gateway_image, lab):
    """Gives the address of the gateway's pod."""
    kubectl, crds = lab.cluster.kubectl, Path(os.environ["GATEWAY_API_SOURCE"]) / "config/crd/standard"
    lab.cluster.load_images(gateway_image)
    kubectl("apply", "--server-side", "-f", crds)
    kubectl("wait", "--for=condition=Established", "crds", "--all")
    kubectl("apply", "-f=-", input=json.dumps(GATEWAY_CLASS))
    for namespace in ("gateway", "ml"):
        kubectl("create", "namespace", namespace)
        wait_until("its service account", lambda n=namespace: kubectl("get", "serviceaccounts", "-n", n, "-o=name"))
    kubectl(
        "create", "clusterrolebinding", "gateway", "--clusterrole=cluster-admin", "--serviceaccount=gateway:default"
    )
    flags = ("--providers.kubernetesgateway", "--entrypoints.https.address=:443", "--global.checknewversion=false")
    pod = {"spec": {"tolerations": [{"operator": "Exists"}]}}
    kubectl("run", "traefik", "-n=gateway", f"--image={gateway_image}", f"--overrides={json.dumps(pod)}", "--", *flags)
    kubectl("wait", "-n=gateway", "--for=condition=Ready", "pod/traefik", "--timeout=30s")
    yield kubectl("get", "-n=gateway", "pod/traefik", "-o=jsonpath={.status.podIP}")
    print(kubectl("logs", "-n=gateway", "traefik"), kubectl("describe", "-A", "gateways,httproutes,grpcroutes"))
    kubectl("delete", "namespaces", "gateway", "ml", "--wait=false")
    kubectl("delete", "clusterrolebinding", "gateway")


def test_the_example_serves_callers_with_a_token_and_wakes(gateway, lab, tmp_path):
    lab.hardware(one=[gpus.l4()])
    lab.namespace, token, authority = "ml", secrets.token_hex(32), PrivateAuthority("*.models.example.com")
    files = dict(zip(("tls.crt", "tls.key"), authority.issue(HTTP_HOST), strict=True)) | {"ca.crt": authority.pem}
    for name, text in (files | {"shop.token": f"{token}\n"}).items():
        (tmp_path / name).write_text(text)
    pair = (f"--cert={tmp_path / 'tls.crt'}", f"--key={tmp_path / 'tls.key'}")
    lab.cluster.kubectl("create", "secret", "tls", "models-tls", "-n=gateway", *pair)
    lab.kubectl("create", "secret", "generic", "minilm-tokens", f"--from-file=shop={tmp_path / 'shop.token'}")
    example = list(yaml.safe_load_all((REPOSITORY / "examples/gateway.yaml").read_text()))
    example[0]["spec"] |= {"storageUri": lab.host(tiny.times(2)), "rollout": {"drainSeconds": 3, "minReadySeconds": 1}}
    lab.cluster.kubectl("apply", "--validate=strict", "-f=-", input=yaml.safe_dump_all(example))
    release = lab.wait_ready("minilm").target_release

    def over_http(*headers):
        body = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 4], "data": [1, 2, 3, 4]}]}
        flags = ["-sSi", "--cacert", tmp_path / "ca.crt", "--resolve", f"{HTTP_HOST}:443:{gateway}", "--noproxy", "*"]
        flags += [flag for header in headers for flag in ("-H", header)]
        return run("curl", *flags, f"https://{HTTP_HOST}/v2/models/minilm/infer", "-d", json.dumps(body))

    def over_grpc(**headers):
        credentials = grpc.ssl_channel_credentials(authority.pem.encode())
        named = [("grpc.ssl_target_name_override", GRPC_HOST), ("grpc.default_authority", GRPC_HOST)]
        with tritonclient.grpc.InferenceServerClient(f"{gateway}:443", creds=credentials, channel_args=named) as client:
            x = tritonclient.grpc.InferInput("x", [1, 4], "FP32").set_data_from_numpy(np.ones((1, 4), np.float32))
            return client.infer("minilm", [x], headers=headers).as_numpy("y").tolist()

    def is_refused():
        with suppress(CommandError):
            return over_http().startswith("HTTP/2 401")

    wait_until("the gateway to route", is_refused, 30)
    with pytest.raises(InferenceServerException, match="UNAUTHENTICATED"):
        over_grpc()
    bearer = f"Bearer {token}"
    assert over_grpc(**{"authorization": bearer, "enginefleet-release": release}) == [[2, 2, 2, 2]]
    answer = over_http(f"Authorization: {bearer}", f"traceparent: 00-{TRACE}-{'1' * 16}-01")
    assert f"enginefleet-release: {release}" in answer
    assert json.loads(answer.splitlines()[-1])["outputs"][0]["data"] == [2, 4, 6, 8]
    assert f"Release {release}" in lab.cli("infer", "minilm", f"--token-file={tmp_path / 'shop.token'}")
    (tmp_path / "wrong.token").write_text("wrong")
    with pytest.raises(CommandError, match="does not accept the token"):
        lab.cli("infer", "minilm", f"--token-file={tmp_path / 'wrong.token'}")
    logged = [line.get("request", {}) for line in json.loads(lab.cli("logs", "minilm", "--router", "-ojson"))["lines"]]
    assert [entry["caller"] for entry in logged if entry.get("traceId") == TRACE] == ["shop"]

    lab.edit("minilm", sleepAfterSeconds=10)
    lab.wait("minilm", lambda status: status.state == "Sleeping" and not status.replicas)
    assert over_grpc(authorization=bearer) == [[2, 2, 2, 2]]
    lab.wait("minilm", lambda status: status.state == "Sleeping" and not status.replicas)
    assert over_http(f"Authorization: {bearer}").startswith("HTTP/2 200")
