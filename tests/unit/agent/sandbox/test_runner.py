import os
import socket
import sys
import tempfile
import threading
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from e2e.cluster.shell import wait_until
from enginefleet.agent.sandbox.isolation import why_not_isolated
from enginefleet.agent.sandbox.runner import LOG_LIMIT_BYTES, Sandbox
from enginefleet.agent.watchdog import CancelledError
from enginefleet.api.names import UNPRIVILEGED_ID
from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.task import Task
from tests.unit.agent.builders import assignment

PYTHON = "/usr/bin/python3"  # one that the child's user may run
needs_root = pytest.mark.skipif(bool(why_not_isolated()), reason="only root can make namespaces")
CUDA_FAULT = "echo '[E] Error Code 1: Cuda Runtime (an illegal memory access was encountered)'"


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Runs a shell script in the interpreter's place, and returns the log."""

    def run_script(script, **limits):
        program.write_text(f"#!/bin/sh\n{script}\n")
        program.chmod(0o755)
        sandbox = Sandbox(["GPU-1"], 60, None, tmp_path / "log", threading.Event(), lambda *_: None)
        task = Task(model="m", revision=assignment().revision, source=tmp_path)
        with replace(sandbox, **limits).prepare("unused", program.parent) as child:
            child.run(task)
        return sandbox.log.read_text()

    with tempfile.TemporaryDirectory() as directory:  # an unprivileged child cannot enter pytest's own
        program = Path(directory, "python")
        monkeypatch.setattr(sys, "executable", str(program))
        yield run_script


def test_the_subprocess_has_one_gpu_no_privilege_and_none_of_the_agents_secrets(run, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "secret")
    log = run('echo "$(id -u) $CUDA_VISIBLE_DEVICES [$AWS_SECRET_ACCESS_KEY]"')
    assert log == f"{os.geteuid() or UNPRIVILEGED_ID} GPU-1 []\n"


@needs_root
def test_the_subprocess_has_no_network_but_its_own_loopback(run):
    code = """
import socket, sys
print([name for _, name in socket.if_nameindex() if name == "lo" or name.startswith("e")])
with socket.create_server((socket.gethostname(), 0)) as own:
    socket.create_connection(own.getsockname()).close()
print(socket.socket().connect_ex(("127.0.0.1", int(sys.argv[1]))) != 0, len(open("/proc/net/route").readlines()[1:]))
"""
    name = socket.gethostname()
    with socket.create_server(("127.0.0.1", 0)) as agents:
        assert run(f"{PYTHON} -c '{code}' {agents.getsockname()[1]}") == "['lo']\nTrue 0\n"
        socket.create_connection(agents.getsockname()).close()
    assert socket.gethostname() == name


def test_mpi_and_nccl_are_told_to_use_loopback_whatever_the_image_says(run, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "eth0")
    monkeypatch.setenv("OMPI_MCA_btl_tcp_if_exclude", "lo")
    assert run("echo $NCCL_SOCKET_IFNAME $OMPI_MCA_btl_tcp_if_include [$OMPI_MCA_btl_tcp_if_exclude]") == "lo lo []\n"


@needs_root
def test_the_subprocess_can_gain_no_privilege(run):
    status = run("grep -E 'NoNewPrivs|Cap(Prm|Eff|Amb)' /proc/self/status")
    assert status.split()[1::2] == ["0" * 16] * 3 + ["1"]
    assert "NoNewPrivs:\t0" in Path("/proc/thread-self/status").read_text()


@pytest.mark.parametrize(
    "start", ["{}", pytest.param("(setsid {} &); sleep 60", marks=needs_root)], ids=["itself", "an orphan"]
)
def test_memory_counts_whichever_process_holds_it(run, start):
    holder = f"{PYTHON} -c 'import time; held = b\"x\" * (80 << 20); time.sleep(60)'"
    with pytest.raises(Failure, match=r"memory limit of 64 MiB, which the chart value agent\.resources raises"):
        run(start.format(holder), memory_limit_bytes=64 << 20, timeout_seconds=20)


def test_a_mapped_file_is_not_counted_as_memory(run):
    code = 'import mmap, time; m = mmap.mmap(0, 0, prot=mmap.PROT_READ); m.find(b"x"); time.sleep(0.6)'
    run(f"truncate -s 80M weights; {PYTHON} -c '{code}' <weights", memory_limit_bytes=64 << 20)


def test_the_subprocess_keeps_what_nvidias_image_sets_but_its_python_path(run, monkeypatch):
    kept = ["TRITON_PTXAS_PATH", "TRT_ROOT", "NCCL_DEBUG", "UCX_MEM_EVENTS", "LD_LIBRARY_PATH", "OPAL_PREFIX"]
    for name in [*kept, "PYTHONPATH"]:
        monkeypatch.setenv(name, "/set")
    assert {line.removesuffix("=/set") for line in run("env | grep '=/set$'").split()} == set(kept)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give the child another user")
def test_the_subprocess_can_open_a_gpu_that_is_kept_for_a_group(run, monkeypatch):
    with tempfile.TemporaryDirectory() as devices:
        Path(devices).chmod(0o755)
        monkeypatch.setattr("enginefleet.agent.sandbox.environment._DEVICES", Path(devices))
        nodes = {"nvidia0": (44, 0o660), "nvidiactl": (45, 0o666), "nvidia-uvm": (0, 0o660), "sda": (6, 0o660)}
        for name, (group, mode) in nodes.items():
            (device := Path(devices, name)).touch()
            device.chmod(mode)
            os.chown(device, 0, group)
        assert run(f"cat {devices}/nvidia0 && id -G") == f"{UNPRIVILEGED_ID} 44\n"


def test_the_exit_status_counts_before_the_log(run):
    assert "illegal memory access" in run(CUDA_FAULT)
    with pytest.raises(Failure) as failure:
        run("exit 1")
    assert failure.value.reason == Reason.UNKNOWN


@pytest.mark.parametrize(
    ("script", "limits", "reason", "words"),
    [
        ("sleep 60", {"timeout_seconds": 0}, Reason.BUILD_TIMEOUT, "time limit"),
        ("sleep 60", {"memory_limit_bytes": 1}, Reason.HOST_OUT_OF_MEMORY, "memory limit"),
        ("kill -KILL $$", {}, Reason.HOST_OUT_OF_MEMORY, "SIGKILL"),
        ("kill -TERM $$", {}, Reason.UNKNOWN, "SIGTERM"),
    ],
)
def test_each_kind_of_exit_has_its_reason(run, script, limits, reason, words):
    with pytest.raises(Failure, match=words) as failure:
        run(script, **limits)
    assert failure.value.reason == reason


def test_cancelling_kills_the_descendants_too(run):
    cancelled, started = threading.Event(), []

    def cancel(_, pid):
        started.append(psutil.Process(int(pid)))
        cancelled.set()

    with pytest.raises(CancelledError):
        run('sleep 60 & echo "progress: 5 $!"; wait', cancelled=cancelled, on_progress=cancel)
    (grandchild,) = started
    wait_until("its end", lambda: not grandchild.is_running() or grandchild.status() == psutil.STATUS_ZOMBIE, 10)


@pytest.mark.parametrize("filler", [r"yes $(printf %04000d 0)", r"yes $(printf %02000d 0 | sed s/0/é/g)"])
def test_an_oversized_log_is_cut_and_its_last_lines_still_name_the_cause(run, tmp_path, filler):
    with pytest.raises(Failure, match="illegal memory access"):
        run(f"{filler} | head -n 5000; {CUDA_FAULT}; exit 1")
    assert LOG_LIMIT_BYTES < (tmp_path / "log").stat().st_size < LOG_LIMIT_BYTES + (1 << 20)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give the child another user")
def test_nothing_outlives_a_build_not_even_as_a_zombie(run):
    log = run("setsid sleep 60 & echo $!; sleep 60 & echo $!; sleep 0.2")
    assert [psutil.pid_exists(int(pid)) for pid in log.split()] == [False, False]


def test_a_build_is_killed_before_the_node_runs_out_of_memory(run, monkeypatch):
    nearly_full = psutil.virtual_memory()._replace(available=200 << 20)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: nearly_full)
    with pytest.raises(Failure, match="HostOutOfMemory: killed, since the node had only 200 MiB left"):
        run("sleep 60")
