"""What one namespace, one agent and one build cannot reach."""

import json
import ssl

import pytest
import urllib3
import yaml

from e2e.clients.callers import caller
from e2e.cluster.shell import wait_until
from e2e.harness.fleet import SYSTEM
from e2e.harness.tokens import transfer_token
from e2e.models import tiny
from e2e.simulation import gpus
from enginefleet.api.spec.access import NAMESPACE_NAME_LABEL
from enginefleet.api.tokens import legacy_token
from enginefleet.kube import kinds
from enginefleet.kube.client import ApiError, Kube
from enginefleet.transfer.server import TOKEN_HEADER
from tests.servers.authority import PrivateAuthority
from tests.servers.files import FileServer


def test_an_agent_writes_only_its_own_gpunode_and_reads_no_secret(lab, tmp_path):
    lab.hardware(one=[gpus.l4()], two=[gpus.l4()])
    token = lab.in_agent("one", "cat", "/var/run/secrets/kubernetes.io/serviceaccount/token")
    config = yaml.safe_load(lab.cluster.kubectl("config", "view", "--flatten"))
    config["users"][0]["user"] = {"token": token}
    (tmp_path / "kubeconfig").write_text(json.dumps(config))
    agent = Kube(kubeconfig=str(tmp_path / "kubeconfig"))

    def write(path):
        node, slash, subresource = path.partition("/")
        agent.merge(kinds.GPU_NODE, "", node, {"status": {"summary": {"problem": "x"}}}, slash + subresource)

    write("one/status")
    with pytest.raises(ApiError, match="only the GpuNode of its own node"):
        write("two/status")
    label = {"metadata": {"labels": {"a": "b"}}}
    for forbidden in (
        lambda: write("one"),
        lambda: list(agent.list(kinds.Kind("v1", "Secret", "secrets"), lab.namespace)),
        lambda: agent.merge(kinds.NODE, "", "one", label),
    ):
        with pytest.raises(ApiError, match="forbidden"):
            forbidden()


def test_a_private_model_stays_with_its_namespace(lab):
    lab.hardware(one=[gpus.l4().but(build_seconds=4)])
    authority, credential = PrivateAuthority("private.test"), "s3cr3t-$(HOME)"
    path = lab.host(tiny.times(2)).split("/", 3)[3]
    with FileServer(lab.web.directory, lab.cluster.host_address, tls=authority, token=credential) as private:
        uri = f"https://private.test:{private.port}/{path}"

        def apply_with(keys, **spec):
            lab.apply_secret(lab.namespace, "access", keys)
            lab.serve("private", uri, secretName="access", replicas=0, **spec)

        apply_with({"ca.crt": authority.pem, "HTTP_BEARER_TOKEN": credential})
        lab.wait("private", lambda s: any(entry.progress for entry in s.gpu_classes))
        _check_the_build_child(lab)
        digest = lab.wait_ready("private").source.digest
        owner, token = lab.model("private"), transfer_token(lab, "one", "private")
        told = lab.cluster.kubectl("get", "imodel,gpunodes,events,pods", "-A", "-o=json") + lab.cli("logs", "private")
        assert "s3cr3t" not in told + lab.cluster.kubectl("logs", "-n", SYSTEM, "-l=enginefleet.dev/role", "--tail=-1")

        lab.new_namespace()
        apply_with({"ca.crt": authority.pem}, sha256=digest)
        assert lab.wait("private", lambda s: s.condition("Stalled")).last_failure_info.reason == "SourceUnauthorized"

    agent = lab.agent("one")
    peer = urllib3.PoolManager(cert_reqs=ssl.CERT_NONE, assert_fingerprint=agent.certificate)
    engine = owner.status.history.deployed.revision.engine_key(owner.namespace, "l4-sm89")
    for path in (f"sources/{agent.sources[0]}", f"engines/{engine}"):
        tokens = (token, legacy_token(owner.metadata), lab.model("private").status.log_token)
        answers = [peer.request("GET", f"{agent.url}/{path}", headers={TOKEN_HEADER: t}).status for t in tokens]
        assert answers == [200, 404, 404]


def _check_the_build_child(lab):
    script = """
import os, psutil
(child,) = (p for p in psutil.process_iter(["cmdline"]) if "enginefleet.engine.onnx.build" in (p.info["cmdline"] or ()))
print(child.uids().effective, "KUBERNETES_SERVICE_HOST" in child.environ())
os.setgroups([]), os.setgid(child.gids().effective), os.setuid(child.uids().effective)
cache = "/var/lib/enginefleet/default"
token = "/var/run/secrets/kubernetes.io/serviceaccount/token"
for path in [token, cache, *(f"{cache}/{part}" for part in ("sources", "scratch", "logs"))]:
    print(os.path.exists(path), os.access(path, os.R_OK), os.access(path, os.W_OK))
"""
    identity, *paths = lab.in_agent("one", "/opt/enginefleet/bin/python", "-c", script).splitlines()
    assert identity == "65532 False"
    assert paths == ["True False False"] * 5


def _on_a_claim(lab):
    """Returns the URI of a model that no network is needed for."""
    for node in ("one", "two", "three"):
        directory = lab.cluster.node_path(node, f"/var/lib/{lab.namespace}")
        directory.mkdir()
        (directory / "my $(model).onnx").write_bytes(tiny.times(4).SerializeToString())
    shared = {"accessModes": ["ReadOnlyMany"], "storageClassName": lab.namespace}
    volume = {"capacity": {"storage": "1Mi"}, "hostPath": {"path": f"/var/lib/{lab.namespace}"}}
    claim = {"resources": {"requests": {"storage": "1Mi"}}}
    for kind, spec in (("PersistentVolume", volume), ("PersistentVolumeClaim", claim)):
        manifest = {"apiVersion": "v1", "kind": kind, "metadata": {"name": lab.namespace}, "spec": shared | spec}
        lab.kubectl("apply", "-f=-", input=json.dumps(manifest))
    return f"pvc://{lab.namespace}/my $(model).onnx"


def test_a_model_answers_its_own_namespace_and_those_that_it_names(lab, monitor):
    lab.hardware(one=[gpus.l4()])
    with (
        lab.other_tenant() as other,
        caller(other, "one", {"app.kubernetes.io/name": "prometheus"}) as stranger,
        caller(lab, "two") as neighbour,
    ):
        lab.serve("own", _on_a_claim(lab))
        # By now the agent has reached the source pod, and the operator and the kubelet the routers.
        assert lab.wait_ready("own").access.callers[0] == f"namespace {lab.namespace}"
        assert lab.infer("own", tiny.X).tolist() == [[4, 8, 12, 16]]

        pods = [*lab.pods("own", "router"), *lab.pods("own")]
        router, *_, server = (pod["status"]["podIP"] for pod in pods)
        hosts = (f"own.{lab.namespace}.svc.cluster.local.", router, server)
        for_callers = [f"{host}:{port}" for host in hosts for port in (8000, 8001, 8002)]
        operator = lab.system_pods("operator")[0]["status"]["podIP"]
        every = [*for_callers, f"{router}:8404", f"{router}:8405", f"{server}:8003", f"{operator}:8080"]
        assert neighbour.reaches(every) == for_callers
        assert stranger.reaches(every) == []

        peer = {"namespaceSelector": {"matchLabels": {NAMESPACE_NAME_LABEL: other.namespace}}}
        lab.edit("own", access={"from": [peer]})
        lab.wait("own", lambda status: f"namespace {other.namespace}" in status.access.callers)
        wait_until("the policy to admit it", lambda: stranger.reaches(every) == for_callers, 20)

    names = {pod["metadata"]["name"] for pod in pods}
    assert {pod["metadata"]["name"] for pod in (*lab.pods("own", "router"), *lab.pods("own"))} == names
    scraped = f'up{{namespace="{lab.namespace}"}} == 1'
    wait_until("Prometheus to read each pod", lambda: {s["metric"]["pod"] for s in monitor.query(scraped)} == names, 30)
