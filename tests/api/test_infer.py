"""`enginefleet infer` as a namespace's admin, through the real API server. The kubelet and Triton are stand-ins."""

import json
import subprocess
from functools import partial

import numpy as np
import pytest

from enginefleet.api.interface import Interface
from enginefleet.api.names import RELEASE_LABEL, ROLE_LABEL
from enginefleet.controller.manifests.common import TOKENS_LABEL
from enginefleet.kube.client import Kube
from enginefleet.kube.kinds import INFERENCE_MODEL, POD, SERVICE
from tests.api.nodes import node_with_kubelet
from tests.api.tenants import put, run, tenant
from tests.servers.base import Reply
from tests.servers.triton import EchoTriton

NAMESPACE = "callers"
ODD_NAME = """it's "$(odd)" \\ é"""


def interface(batch=8, **inputs):
    """Each input is a datatype, its smallest shape and its largest."""
    tensors = [
        {"name": name, "datatype": datatype, "shape": [a if a == b else -1 for a, b in zip(low, high, strict=True)]}
        for name, (datatype, low, high) in inputs.items()
    ]
    profile = {name: {"min": low, "opt": high, "max": high} for name, (_, low, high) in inputs.items()}
    return Interface(inputs=tensors, outputs=tensors, max_batch_size=batch, accepted_shapes=[profile]).to_json()


TOKENS = interface(ids=("INT64", [1, 3], [8, 64]), attention_mask=("INT64", [1, 3], [8, 64]))
MIXED = interface(
    image=("FP32", [1, 3, 224, 224], [8, 3, 224, 224]),
    half=("FP16", [1, 2], [8, 2]),
    brain=("BF16", [1, 2], [8, 2]),
    **{ODD_NAME: ("BOOL", [1], [8])},
)
TEXT = interface(0, text_input=("BYTES", [1], [1]), max_tokens=("INT32", [1], [1]))


@pytest.fixture(scope="module")
def listening(kubeconfig):
    with node_with_kubelet(kubeconfig, "forwarding", ports := {}):
        yield ports


@pytest.fixture(scope="module")
def infer(kubeconfig):
    return partial(run, tenant(kubeconfig, NAMESPACE), "infer", f"--namespace={NAMESPACE}")


@pytest.fixture
def triton():
    with EchoTriton() as server:
        yield server


@pytest.fixture
def serve(kubeconfig, infer, listening, triton):
    kube = Kube(kubeconfig=str(kubeconfig))

    def serve(name, interface, *, role="server", port=8000, ready=True, state="Ready", pod=None, own=(), **spec):
        metadata, labels = {"namespace": NAMESPACE, "name": name}, {"model": name, ROLE_LABEL: role}
        pod_name = pod or f"{name}-{role}"
        condition = {"type": "Ready", "status": str(ready), "lastTransitionTime": "2026-01-01T00:00:00Z"}
        status = {
            "state": state,
            "url": f"http://{name}.{NAMESPACE}.svc:8000/v2/models/{(interface or {}).get('entry', name)}",
            "interface": interface,
            "availableReplicas": int(ready and role == "server"),
            "conditions": [condition | {"reason": state, "message": "as the test says"}],
        }
        put(kube, INFERENCE_MODEL.manifest(metadata, spec={"storageUri": "hf://a/b/c", **spec}, status=status))
        ports = [{"name": "grpc", "port": 8001}, {"name": "http", "port": 8000, "targetPort": "http"}]
        put(kube, SERVICE.manifest(metadata, spec={"selector": labels, "ports": ports}))
        container = {"name": "main", "image": "any", "ports": [{"name": "http", "containerPort": port}]}
        pod = {"nodeName": "forwarding", "containers": [container]}
        running = {"phase": "Running", "conditions": [condition]}
        put(kube, POD.manifest(metadata | {"name": pod_name, "labels": labels | dict(own)}, spec=pod, status=running))
        listening[pod_name, port] = triton.port

    return serve


def paste(report, triton, directory):
    """Runs both calls, and gives what Triton then got from each."""
    curl, python = (report[key].replace("localhost:8000", f"127.0.0.1:{triton.port}") for key in ("curl", "python"))
    subprocess.run(["sh", "-c", curl], cwd=directory, check=True, capture_output=True)
    exec(python, {})
    assert max(len(curl), len(python)) < 1000
    return triton.received[1:]


def plain(arrays):
    texts = {name: [t.decode() if isinstance(t, bytes) else t for t in array.flat] for name, array in arrays.items()}
    return {name: (array.dtype, array.shape, texts[name]) for name, array in arrays.items()}


@pytest.mark.parametrize(
    ("name", "accepted", "format", "shapes"),
    [
        ("tokens", TOKENS, "onnx", [[1, 3], [1, 3]]),
        ("mixed", MIXED, "onnx", [[1, 3, 224, 224], [1, 2], [1, 2], [1, 1]]),
        ("text", TEXT, "tensorrt-llm", [[1], [1]]),
    ],
)
def test_the_command_and_both_printed_calls_send_the_same(
    serve, infer, triton, tmp_path, name, accepted, format, shapes
):
    serve(name, accepted, modelFormat={"name": format})
    report = json.loads(infer(name, "--output=json").stdout)
    assert [output["shape"] for output in report["outputs"]] == shapes
    assert report["portForward"] == f"kubectl port-forward -n {NAMESPACE} service/{name} 8000"
    assert [*map(plain, paste(report, triton, tmp_path))] == [plain(triton.received[0])] * 2
    assert {request.path for request in triton.requests} == {f"/v2/models/{name}/infer"}


def test_what_a_person_reads(serve, infer):
    serve("tokens", TOKENS)
    print(told := infer("tokens").stdout)
    assert "sent attention_mask INT64 [1, 3] 1 1 1" in " ".join(told.split())
    serve("text", TEXT, modelFormat={"name": "tensorrt-llm"})
    assert "got text_input BYTES [1] 'Once upon a time'" in " ".join(infer("text").stdout.split())


def test_another_model_of_a_repository_is_given_its_own_url(serve, infer, triton):
    members = [TOKENS | {"name": name, "backend": "tensorrt", "versions": [1]} for name in ("first", "last one")]
    serve("several", TOKENS | {"entry": "first", "models": members}, modelFormat={"name": "triton"})
    assert infer("several").stdout.endswith(f" http://several.{NAMESPACE}.svc:8000/v2/models/first\n")
    assert infer("several", "--model=last one").stdout.endswith(".svc:8000/v2/models/last%20one\n")


def test_the_users_own_inputs_come_back_whole_and_a_large_one_is_not_printed(serve, infer, triton, tmp_path):
    serve("mixed", MIXED)
    image = np.random.default_rng(0).random((8, 3, 224, 224), np.float32)
    half = np.full((8, 2), np.nan)
    np.savez(tmp_path / "in.npz", image=image, half=half, brain=np.ones((8, 2)), **{ODD_NAME: np.arange(8) > 3})
    report = json.loads(infer("mixed", f"--input={tmp_path / 'in.npz'}", "-o", "json").stdout)
    data = [output["data"] for output in report["outputs"]]
    assert data == [image.ravel().tolist(), [None] * 16, [1] * 16, [False] * 4 + [True] * 4]
    assert [got["image"].shape for got in paste(report, triton, tmp_path)] == [image.shape] * 2
    assert "both send zeros for image, half, brain" in infer("mixed", f"--input={tmp_path / 'in.npz'}").stdout


def test_a_router_holds_the_request_while_the_model_wakes(serve, infer, triton):
    serve("routed", TOKENS, ready=False)
    serve("routed", TOKENS, role="router", port=9090)
    triton.delay_seconds = 1.2
    result = infer("routed")
    assert "pod routed-router" in result.stdout
    assert "the answer waits" in result.stderr
    assert "did not answer in 1 s. Raise --timeout" in infer("routed", "--timeout=1").stderr


def test_a_router_is_asked_for_a_release_and_says_which_answered(serve, infer, triton, tmp_path):
    serve("canary", TOKENS, role="router")
    triton.headers = {"enginefleet-release": "new", "x-request-id": "7"}
    report = json.loads(infer("canary", "--release=new", "-o", "json").stdout)
    assert (report["release"], report["requestId"]) == ("new", "7")
    assert "service/canary" in report["portForward"]
    paste(report, triton, tmp_path)
    assert [request.headers["enginefleet-release"] for request in triton.requests] == ["new"] * 3

    assert "Release new, request ID 7." in infer("canary").stdout
    assert "enginefleet-release" not in triton.requests[-1].headers
    triton.next_replies = [Reply(500, b'{"error": "it broke"}', triton.headers)]
    assert "release new answered 500: it broke" in infer("canary").stderr
    triton.headers = {}
    assert "not known to be from release new" in infer("canary", "--release=new").stderr
    assert "must be a release's name" in infer("canary", "--release=a\nb: c").stderr


def test_without_routers_a_release_is_chosen_by_its_pod(serve, infer):
    for release in ("old", "new"):
        serve("bare", TOKENS, pod=f"bare-{release}", own={RELEASE_LABEL: release})
    for release in ("old", "new"):
        report = json.loads(infer("bare", f"--release={release}", "-o", "json").stdout)
        assert (report["release"], report["pod"]) == (release, f"bare-{release}")
        assert report["portForward"].endswith(f" pod/bare-{release} 8000:8000")
    assert "no ready pod of release other, only of: new, old" in infer("bare", "--release=other").stderr


def test_a_token_is_sent_only_where_it_is_checked_and_never_printed(serve, infer, triton, tmp_path, monkeypatch):
    serve("open", TOKENS, role="router")
    serve("closed", TOKENS, role="router", own={TOKENS_LABEL: "required"}, access={"tokenSecretName": "callers"})
    monkeypatch.delenv("ENGINEFLEET_TOKEN", raising=False)
    assert "closed takes a token. Put your token in the variable ENGINEFLEET_TOKEN" in infer("closed").stderr

    monkeypatch.setenv("ENGINEFLEET_TOKEN", token := "s3cret$(x)'")
    told = infer("closed", "-o", "json")
    paste(json.loads(told.stdout), triton, tmp_path)
    assert [request.headers["Authorization"] for request in triton.requests] == [f"Bearer {token}"] * 3
    triton.next_replies = [Reply(401)]
    assert "does not accept the token. It must be in the Secret callers" in (refused := infer("closed")).stderr
    assert "s3cret" not in told.output + refused.output + infer("closed").output
    infer("open")
    assert "Authorization" not in triton.requests[-1].headers

    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        (file := tmp_path / "token").write_bytes("from-a-file\r\nthe-next-one\r\n".encode(encoding))
        infer("closed", f"--token-file={file}")
        assert triton.requests.pop().headers["Authorization"] == "Bearer from-a-file"
    file.write_text("Bearer s3cret")
    assert "holds no token" in (refused := infer("closed", f"--token-file={file}")).stderr
    assert "s3cret" not in refused.output


def test_a_chat_and_its_printed_calls_send_the_token_and_the_release(serve, infer, triton, tmp_path, monkeypatch):
    chat = Interface(inputs=[], outputs=[], protocol="openai", chat=True).to_json()
    serve("chat", chat, role="router", own={TOKENS_LABEL: "required"})
    monkeypatch.setenv("ENGINEFLEET_TOKEN", "s3cret")
    streamed = Reply(200, b'data: {"choices": [{"text": "Hi"}]}\n\ndata: [DONE]\n\n', {"enginefleet-release": "new"})
    whole = Reply(200, b'{"choices": [{"message": {"content": "Hi"}}]}', {"Content-Type": "application/json"})
    triton.next_replies = [streamed, whole, whole, streamed, streamed]
    report = json.loads(infer("chat", "--release=new", "-o", "json").stdout)
    paste(report, triton, tmp_path)
    sent = [(request.headers["Authorization"], request.headers["enginefleet-release"]) for request in triton.requests]
    assert sent == [("Bearer s3cret", "new")] * 3
    assert report["release"] == "new"
    told = infer("chat", "-m", "a", "-m", "b").stdout
    assert (told.count("Release new."), "s3cret" in told) == (1, False)


def test_each_way_to_get_no_answer_is_named(kubeconfig, serve, infer, triton, listening):
    def refusal(*arguments, command=infer):
        result = command(*arguments)
        assert result.exit_code == 1
        assert result.stdout == ""
        return result.stderr

    serve("unready", None, ready=False, state="Building")
    assert "no pod of unready is ready. It is Building: as the test says" in refusal("unready")
    assert "has no model 'other', only: " in refusal("other")
    serve("tokens", TOKENS)
    triton.next_replies = [
        Reply(400, b'{"error": "no such shape"}'),
        Reply(503, b"<h1>No\nserver</h1>"),
        Reply(200, b"?"),
    ]
    assert "answered 400: no such shape" in refusal("tokens")
    assert "answered 503: <h1>No server</h1>" in refusal("tokens")
    assert "is not Triton's" in refusal("tokens")
    viewer = partial(run, tenant(kubeconfig, NAMESPACE, "view"), "infer", f"--namespace={NAMESPACE}")
    assert 'cannot get resource "pods/portforward"' in refusal("tokens", command=viewer)
    listening.clear()
    assert "error forwarding port 8000: connection refused" in refusal("tokens")
