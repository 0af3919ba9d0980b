"""The launcher on a time-sliced node, with the file that the agent writes."""

import os
import signal
import subprocess

import pytest

from enginefleet.agent.cache.admissions import write_admissions
from enginefleet.agent.cache.disk import Scratch
from enginefleet.api.gpunode import AdmittedPod
from enginefleet.serving.admission import ADMISSION_FILE
from enginefleet.serving.drain import DRAIN_SIGNAL
from tests.unit.serving.test_launcher import PAIR, launch, revision

__all__ = ["launch", "revision"]

POD, BOTH = os.uname().nodename, [gpu.uuid for gpu in PAIR]


@pytest.fixture
def admit(revision, tmp_path):
    def admit(name=POD, gpus=BOTH):
        pod = AdmittedPod(namespace="team", name=name, revision=revision.name, gpus=gpus, memory_mib=1)
        write_admissions(revision, [pod], Scratch(tmp_path / "scratch"))

    return admit


@pytest.fixture
def waiting(launch, admit):
    admit("a-neighbour")
    with launch(*PAIR) as launcher:
        try:
            assert launcher.stdout.readline() == "GPU class: pair\n"
            assert launcher.stdout.readline().startswith(f"Waiting until the operator sets memory aside for pod {POD}")
            yield launcher
        finally:
            launcher.kill()


def starts_triton(launcher):
    return launcher.wait(30) == 0 and launcher.stdout.read().startswith("triton --")


def test_an_admitted_pod_starts_without_a_word(launch, admit):
    admit(gpus=[*BOTH, "GPU-that-it-did-not-get"])
    assert launch(*PAIR).communicate(timeout=30)[0].startswith("GPU class: pair\ntriton --")


def test_a_pod_waits_until_it_is_listed_with_all_its_gpus(waiting, admit, revision):
    for change in (lambda: admit(gpus=BOTH[:1]), lambda: (revision / ADMISSION_FILE).write_bytes(b"")):
        change()
        with pytest.raises(subprocess.TimeoutExpired):
            waiting.wait(0.5)
    admit()
    assert starts_triton(waiting)


def test_a_pod_starts_when_its_node_is_no_longer_time_sliced(waiting, revision):
    (revision / ADMISSION_FILE).unlink()
    assert starts_triton(waiting)


@pytest.mark.parametrize("stop", [signal.SIGTERM, DRAIN_SIGNAL], ids=lambda stop: stop.name)
def test_a_waiting_pod_handles_a_stop_itself_as_pid_1_must(waiting, stop, tmp_path):
    waiting.send_signal(stop)
    assert waiting.wait(5) == 0
    assert waiting.stdout.read() == ""
    assert not (tmp_path / "termination-log").exists()
