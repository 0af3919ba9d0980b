"""`enginefleet logs --serving` for a namespace's viewer, through the real API server. The kubelet is a stand-in."""

import json
import subprocess
import sys
from functools import partial

import pytest

from enginefleet.api.names import GPU_CLASS_LABEL, MODEL_LABEL, MODEL_UID_LABEL, RELEASE_LABEL, ROLE_LABEL
from enginefleet.kube.client import Kube
from enginefleet.kube.kinds import INFERENCE_MODEL, POD
from tests.api.nodes import node_with_kubelet
from tests.api.tenants import put, run, tenant, user

NAMESPACE = "readers"
RUNNING = {"state": {"running": {}}, "containerID": "test://2"}
CRASHED = {"lastState": {"terminated": {"exitCode": 1, "containerID": "test://1"}}}
WAITS = {"state": {"waiting": {"reason": "CrashLoopBackOff"}}}


def at(second, text):
    return f"2026-01-01T00:00:{second:012.9f}Z {text}"


@pytest.fixture(scope="module")
def logs(kubeconfig):
    with node_with_kubelet(kubeconfig, "logging", {}, logs := {}):
        yield logs


@pytest.fixture(scope="module")
def viewer(kubeconfig):
    return tenant(kubeconfig, NAMESPACE, "view")


@pytest.fixture
def cli(viewer):
    return partial(run, viewer, "logs", f"--namespace={NAMESPACE}")


@pytest.fixture
def model(kubeconfig, viewer, logs):
    """Creates a model, and gives a function that adds a pod to it."""
    kube = Kube(kubeconfig=str(kubeconfig))

    def create(name, state="Ready", **spec):
        ready = {"type": "Ready", "status": "True", "lastTransitionTime": "2026-01-01T00:00:00Z"}
        status = {"state": state, "conditions": [ready | {"reason": state, "message": "as the test says"}]}
        metadata = {"namespace": NAMESPACE, "name": name}
        made = put(kube, INFERENCE_MODEL.manifest(metadata, spec={"storageUri": "hf://a/b/c", **spec}, status=status))

        def add_pod(
            pod, state, lines=None, previous=None, *, role="server", release="old", uid=made["metadata"]["uid"]
        ):
            main = "triton" if role == "server" else "haproxy"
            labels = {MODEL_LABEL: name, MODEL_UID_LABEL: uid, ROLE_LABEL: role}
            labels |= {RELEASE_LABEL: release, GPU_CLASS_LABEL: f"{release}-gpu"} if role == "server" else {}
            containers = [{"name": "mesh", "image": "any"}, {"name": main, "image": "any"}]
            common = {"ready": False, "restartCount": 0, "imageID": ""}
            statuses = [entry | common | own for entry, own in zip(containers, (RUNNING, state), strict=True)]
            logs.update({f"{pod}/{main}": lines, f"{pod}/{main}/previous": previous})
            manifest = POD.manifest(
                metadata | {"name": pod, "labels": labels},
                spec={"nodeName": "logging", "containers": containers},
                status={"containerStatuses": statuses},
            )
            put(kube, manifest)

        return add_pod

    return create


def test_every_pod_and_its_last_crash_in_the_order_of_time(model, cli):
    add_pod = model("m")
    add_pod("a", RUNNING | CRASHED, [at(3, "started"), at(6, "  é \x1b[31mred\x1b]0;title\x07")], [at(1, "crashed")])
    add_pod("b", WAITS | CRASHED, previous=["2026-01-01T02:00:02.000000000+02:00 cannot load"], release="new")
    add_pod("c", {"state": {"waiting": {"reason": "ErrImagePull", "message": "no such image"}}})
    add_pod("gone", RUNNING)
    add_pod("of-a-deleted-model", RUNNING, [at(1, "not ours")], uid="other")
    add_pod("router", RUNNING, [at(4, "[NOTICE] up"), at(5, '{"status": 200}')], role="router")

    result = cli("m", "--serving")
    assert result.stdout.splitlines() == [
        "[pod/a/previous] crashed",
        "[pod/b/previous] cannot load",
        "[pod/a] started",
        "[pod/a]   é red\\x1b]0;title\\x07",
    ]
    assert "pod c has not started: ErrImagePull: no such image" in result.stderr
    assert "cannot read the log of pod gone" in result.stderr
    assert result.exit_code == 0
    assert "started" not in cli("m", "--serving", "--tail=1").stdout
    for flag in ("--release=new", "--gpu-class=new-gpu"):
        assert json.loads(cli("m", "--serving", "--node=logging", flag, "-o", "json").stdout)["lines"] == [
            {
                "time": "2026-01-01T00:00:02.000000+00:00",
                "pod": "b",
                "release": "new",
                "node": "logging",
                "gpuClass": "new-gpu",
                "previous": True,
                "text": "cannot load",
            }
        ]
    routers = json.loads(cli("m", "--router", "-o", "json").stdout)
    assert [line.get("request") for line in routers["lines"]] == [None, {"status": 200}]
    assert routers["notes"] == ["the routers log requests only with router.accessLog: true"]


def test_each_way_to_get_no_log_is_named(kubeconfig, model, cli):
    def refusal(*arguments, status=1):
        result = cli(*arguments)
        assert (result.exit_code, result.stdout) == (status, "")
        return result.stderr

    model("asleep", "Sleeping")
    assert "asleep sleeps, and its pods' logs went with them" in refusal("asleep", "--serving", "-o", "json")
    add_pod = model("young", "Building", router={"enabled": False})
    assert "young has no Triton pod. It is Building: as the test says" in refusal("young", "--serving")
    assert "router.enabled is false" in refusal("young", "--router")
    add_pod("young", {"state": {"waiting": {"reason": "ContainerCreating"}}})
    assert "pod young has not started: ContainerCreating" in refusal("young", "--serving")
    assert "Its pods have --gpu-class old-gpu; --node logging; --release old" in refusal(
        "young", "--serving", "--release=typo"
    )
    assert "--release needs --serving" in refusal("young", "--release=old", status=2)
    assert "does not go with --serving" in refusal("young", "--serving", "--router", status=2)
    assert "forbidden" in run(user(kubeconfig, "stranger"), "logs", "young", "--serving", "-n", NAMESPACE).stderr


def test_following_waits_for_a_pod_and_prints_each_line_once(model, viewer, logs):
    add_pod = model("waking", "Sleeping")
    command = [sys.executable, "-c", "from enginefleet.cli.main import main; main()", "logs", "waking", "--serving"]
    command += ["--follow", "--tail=0", "--output=json", f"--namespace={NAMESPACE}", f"--kubeconfig={viewer}"]
    with subprocess.Popen(["timeout", "60", *command], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as following:

        def texts(count):
            return [json.loads(following.stdout.readline())["text"] for _ in range(count)]

        try:
            assert b"waking sleeps" in following.stderr.readline()
            add_pod("woken", RUNNING, lines := [at(1.1, "one"), at(1.2, "two")])
            assert texts(2) == ["one", "two"]
            # The container has written more and crashed, while no stream was open.
            add_pod("woken", RUNNING | {"containerID": "test://3"}, [at(3, "again")])
            assert texts(1) == ["again"]
            ended = {"lastState": {"terminated": {"exitCode": 1, "containerID": "test://2"}}}
            add_pod("woken", RUNNING | {"containerID": "test://3"} | ended, [at(3, "again")], [*lines, at(1.3, "last")])
            assert texts(1) == ["last"]
            logs["woken/triton"].append(at(4, "more"))
            assert texts(1) == ["more"]
        finally:
            following.terminate()
