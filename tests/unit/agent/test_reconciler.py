"""What an agent reports and does when a probe, its disk or a peer fails."""

import errno
import hashlib
import os
import shlex
import ssl
import sys
import tempfile
import time
from pathlib import Path

import pytest

from enginefleet.agent.gpus import inventory
from enginefleet.agent.sandbox.isolation import why_not_isolated
from enginefleet.api.gpunode import PROTOCOL_VERSION
from enginefleet.api.problem import Problem, Scope
from enginefleet.diagnosis import Reason
from tests.servers.authority import PrivateAuthority
from tests.servers.trickle import TrickleServer
from tests.unit.agent.builders import COMPILE, assignment
from tests.unit.agent.node import Node

PYTHON = sys.executable
NVML_DOWN = Problem.of(Reason.NVML_INIT_FAILURE, "Unknown Error", scope=Scope.NODE)
UNREAD = {"driver": "580", "cuda": 13000, "gpus": [], "errors": ["error: NVML cannot read GPU 0: Unknown Error"]}
each_failed_probe = pytest.mark.parametrize("failed", [NVML_DOWN, UNREAD], ids=["all", "one GPU"])
UNSUPPORTED = "echo '[E] [TRT] ModelImporter.cpp:1: No importer registered for op: Foo'; exit 1"


@pytest.fixture
def node(monkeypatch):
    with tempfile.TemporaryDirectory() as name:  # an unprivileged child cannot enter pytest's own
        Path(name).chmod(0o755)
        node = Node(Path(name))
        monkeypatch.setattr(sys, "executable", str(node.python))
        monkeypatch.setattr(inventory, "_run_probe", lambda question, *_, **__: node.answers[question])
        yield node
        if job := node.agent._job:
            job.cancelled.set()
            job.join(10)
        node.server.shutdown()
        node.server.server_close()


@pytest.fixture
def model(node):
    return assignment(sources=[node.offer("source")])


@pytest.fixture
def trickling(model):
    """Offers a download that never finishes."""

    def offer(server):
        certificate = ssl.PEM_cert_to_DER_cert(ssl.get_server_certificate((server.host, server.port)))
        return model.sources[0].replace(url=server.url, certificate=hashlib.sha256(certificate).hexdigest())

    with TrickleServer(TrickleServer.BODY, tls=PrivateAuthority()) as server:
        yield offer(server)


def verdict(engine):
    return engine.problem.reason, engine.problem.stage, engine.problem.scope


def test_a_node_that_loses_its_assignment_removes_the_files(node, model):
    def files():
        return [path for path in node.settings.cache.glob("default/**/*") if path.is_file()]

    node.assign(model)
    node.until("Ready")
    assert node.report().protocol_version == PROTOCOL_VERSION
    node.assign(retain=["m-1"])
    assert list(node.report().interfaces) == ["m-1"]
    assert {"model.plan", "file"} <= {path.name for path in files()}
    node.assign()
    report = node.report()
    assert report.interfaces == {}
    assert report.sources == []
    assert files() == []


@pytest.mark.parametrize(
    ("step", "script", "expected"),
    [
        ("build", UNSUPPORTED, ("UnsupportedOperator", "Build", "Model")),
        ("build", "kill -KILL $$", ("HostOutOfMemory", "Build", "Node")),
        (
            "verify",
            "echo '[E] an illegal memory access was encountered'; exit 1",
            ("IllegalMemoryAccess", "Verify", "GPU"),
        ),
    ],
)
def test_a_failure_has_its_stage_and_scope(node, model, step, script, expected):
    node.subprocesses(**{step: script})
    node.assign(model)
    assert verdict(node.until("Failed")) == expected


def test_a_failure_that_a_subprocess_reports_is_data_whatever_its_log_says(node, model, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1)  # the subprocess stays this user, who can run this Python
    code = """
from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.step import run_task
def step(*_):
    print("enginefleet: DiskFull: a tensor's name")
    raise Failure(Reason.ACCURACY_LOSS, "wrong")
run_task(step, KeyError)
"""
    node.subprocesses(verify=f'printf %s "$task" | {PYTHON} -c {shlex.quote(code)}')
    node.assign(model)
    engine = node.until("Failed")
    assert verdict(engine) == ("AccuracyLoss", "Verify", "Class")
    assert engine.problem.message == "wrong"


@pytest.mark.parametrize(("step", "stage"), [("build", "Build"), ("verify", "Verify")])
def test_a_subprocess_is_held_to_a_memory_limit_that_follows_the_model(node, step, stage):
    node.restart(build_memory_base_bytes=32 << 20)
    node.subprocesses(**{step: "head -c 100M /dev/zero | tail | sleep 60"})
    node.assign(assignment(sources=[node.offer("source", 2 << 20)]))
    engine = node.until("Failed")
    assert verdict(engine) == ("HostOutOfMemory", stage, "Node")
    assert "limit of 48 MiB, which the chart value agent.buildMemoryBaseMiB raises" in engine.problem.message


@pytest.mark.skipif(bool(why_not_isolated()), reason="only root can make namespaces")
def test_an_agent_that_cannot_isolate_builds_nothing_says_so_and_keeps_serving(node, model, monkeypatch):
    node.assign(model)
    ready = node.until("Ready")
    monkeypatch.setattr("enginefleet.agent.sandbox.isolation._CLONE_NEWNET", 1)  # which the kernel refuses
    node.restart()
    node.assign(model, model.replace(revision=model.revision.replace(name="m-2")))
    report = node.report()
    assert [problem.reason for problem in report.problems] == ["BuildNotIsolated"]
    assert report.engines[0] == ready
    assert report.engines[1].reason == "BuildNotIsolated"
    assert node.agent._job is None


def test_a_missing_plugin_is_the_nodes_and_not_a_failed_fetch(node, model):
    runtime = model.revision.runtime.model_validate(
        model.revision.runtime.to_json() | {"plugins": [{"path": "/absent.so", "sha256": "0" * 64}]}
    )
    node.restart(runtime=runtime)
    node.assign(model.replace(revision=model.revision.replace(runtime=runtime)))
    assert verdict(node.until("Failed")) == ("RuntimeBroken", "Check", "Node")


@each_failed_probe
def test_a_failed_probe_cancels_no_build(node, model, failed):
    node.subprocesses(build="sleep 60")
    node.assign(model)
    node.until("Building")
    node.answers["nvml"] = failed
    report = node.report()
    assert [engine.state for engine in report.engines] == ["Building"]
    assert len(report.gpus) == 1
    assert report.problems
    assert not node.agent._job.cancelled.is_set()


@each_failed_probe
@pytest.mark.parametrize("restarts", [False, True])
def test_a_failed_probe_forgets_no_failure(node, model, failed, restarts):
    node.subprocesses(build=UNSUPPORTED)
    node.assign(model)
    before = node.until("Failed")
    if restarts:
        node.restart(node.report())
    working, node.answers["nvml"] = node.answers["nvml"], failed
    node.report()
    node.answers["nvml"] = working
    assert node.report().engines == [before]


def test_a_probe_that_keeps_failing_takes_the_gpus_away(node, monkeypatch):
    node.report()
    node.answers["nvml"] = NVML_DOWN
    assert node.report().gpus
    monkeypatch.setattr(inventory, "_GRACE_SECONDS", 1e-9)
    assert [node.report().gpus for _ in range(2)] == [[], []]


@pytest.mark.parametrize("name", ["m-1.json", "entry.json", "launcher.pyz", "revisions", "engines"])
def test_a_failed_read_removes_nothing(node, model, monkeypatch, name):
    node.assign(model)
    ready = node.until("Ready")

    def failing(read):
        def read_or_fail(path, *flags, **options):
            if str(path).endswith(name):
                raise OSError(errno.EACCES, "Permission denied", str(path))
            return read(path, *flags, **options)

        return read_or_fail

    with monkeypatch.context() as disk:
        for owner, function in ((Path, "read_bytes"), (os, "scandir"), (os, "listdir"), (os, "open")):
            disk.setattr(owner, function, failing(getattr(owner, function)))
        report = node.report()
    assert report.engines == [ready]
    assert [(problem.reason, problem.scope) for problem in report.problems] == [("CacheNotWritable", "Node")]
    assert node.report().engines == [ready]
    assert node.report().problems == []


@pytest.mark.parametrize("announced", [0, 2 << 20])
def test_a_full_cache_is_not_a_failed_fetch(node, announced):
    node.restart(cache_quota_bytes=1 << 20)
    node.assign(assignment(sources=[node.offer(name, 2 << 20) for name in "ab"], source_bytes=announced))
    assert verdict(node.until("Failed")) == ("DiskFull", "Check", "Node")
    assert node.requests == ([] if announced else ["/a"])


def test_no_room_for_a_peers_engine_is_no_reason_to_compile(node, model):
    node.restart(cache_quota_bytes=1 << 20)
    node.assign(model.replace(engines=[COMPILE.replace(peers=[node.offer("engine", 2 << 20)])]))
    assert verdict(node.until("Failed")) == ("DiskFull", "Check", "Node")


def test_a_damaged_cached_model_is_waited_for_and_not_a_failed_fetch(node, model):
    node.assign(model)
    node.until("Ready")
    if job := node.agent._job:
        job.join(10)  # or the next revision would first be queued behind it
    next(node.settings.cache.rglob("file")).write_text("damaged")
    node.assign(model.replace(revision=model.revision.replace(name="m-2"), sources=[]))
    engine = node.until("Waiting")
    assert engine.reason == "WaitingForSource"
    assert engine.problem is None


def test_a_plan_that_is_damaged_in_the_cache_too_stays_a_failure_to_load_until_it_is_compiled(node, model):
    node.assign(model)
    node.until("Ready")
    for plan in node.settings.cache.rglob("model.plan"):
        plan.write_text("damaged")
    node.assign(model.replace(engines=[COMPILE.replace(compile=False)]))
    while (engine := node.report().engines[0]).state != "Failed" and engine.reason != "WaitingForBuilder":
        time.sleep(0.02)
    assert engine.state == "Waiting"
    assert verdict(engine) == ("EngineCorrupt", "Load", "Node")
    node.assign(model)
    assert node.until("Ready").origin == "Compiled"


def test_a_slow_copy_ends_at_the_time_limit(node, model, trickling):
    node.assign(model.replace(sources=[trickling], timeout_seconds=1))
    assert verdict(node.until("Failed")) == ("SourceTooSlow", "Fetch", "Node")


@pytest.mark.parametrize("slow", ["copy", "store", "hash"])
def test_slow_work_that_is_cancelled_frees_the_node(node, model, trickling, slow):
    stuck = assignment("stuck", sources=[trickling if slow == "copy" else node.offer("stuck", 11)])
    if slow == "store":
        node.restart(engine_store="s3://bucket")
        node.subprocesses(store="exec sleep 60")
    if slow == "hash":
        node.assign(stuck)
        node.until("Ready")
        with next(node.settings.cache.rglob("file")).open("r+b") as sparse:
            sparse.truncate(1 << 40)
        stuck = stuck.replace(revision=stuck.revision.replace(name="stuck-2"))
    node.assign(stuck)
    node.until("Fetching")
    time.sleep(0.3)
    node.assign(model.replace(share_engine=False))
    node.until("Ready")
