"""The file that tells a revision's pods whether they may start on a time-sliced GPU."""

import errno
import json
import os

import pytest

from enginefleet.agent.cache.disk import Scratch
from enginefleet.agent.gpus import inventory
from enginefleet.api.gpunode import AdmittedPod
from enginefleet.serving.admission import ADMISSION_FILE
from tests.unit.agent.builders import assignment
from tests.unit.agent.cache.test_published import PLAN, all_ready, link, vacated, volume
from tests.unit.agent.test_reconciler import node

__all__ = ["node", "volume"]

MINE = AdmittedPod(namespace="team", name="m-x7k2p", revision="m-1", gpus=["GPU-a"], memory_mib=500)
THEIRS = MINE.replace(namespace="strangers", name="other-b2c4d", revision="other-1")
ONLY_MINE = {MINE.name: ["GPU-a"]}


def admit(node, *pods):
    node.spec = node.spec.replace(time_sliced=True, admitted=list(pods))


def listed(volume):
    return json.loads((volume / ADMISSION_FILE).read_text())["pods"]


def test_each_revision_lists_its_own_pods_for_as_long_as_the_node_is_time_sliced(node, volume):
    before = node.report()
    assert not (volume / ADMISSION_FILE).exists()
    admit(node, MINE, THEIRS)
    assert node.report() == before
    assert listed(volume) == ONLY_MINE
    assert listed(volume.with_name("other-1")) == {THEIRS.name: ["GPU-a"]}
    written = (volume / ADMISSION_FILE).stat()

    admit(node, MINE)
    node.report()
    assert listed(volume.with_name("other-1")) == {}
    assert (volume / ADMISSION_FILE).stat().st_ctime_ns == written.st_ctime_ns

    node.spec = node.spec.replace(time_sliced=False)
    assert node.report() == before
    assert not (volume / ADMISSION_FILE).exists()


def test_the_file_is_published_with_the_engine(node):
    node.assign(assignment(sources=[node.offer("source")]))
    admit(node, MINE)
    node.report()
    node.agent._job.join(10)
    assert listed(node.settings.cache / "default/revisions/m-1") == ONLY_MINE


def test_a_pod_is_admitted_before_the_gpus_are_probed(node, volume, monkeypatch):
    seen = []
    monkeypatch.setattr(
        inventory, "_run_probe", lambda kind, *_, **__: seen.append(listed(volume)) or node.answers[kind]
    )
    admit(node, MINE)
    node.report()
    assert seen[0] == ONLY_MINE


def test_the_file_outlives_a_republish_a_restart_and_a_lost_spec(node, volume):
    admit(node, MINE)
    (volume / PLAN).unlink()
    assert node.report().engines[0].problem.reason == "EngineCorrupt"
    assert listed(volume) == ONLY_MINE
    all_ready(node)
    node.restart()
    node.agent.reconcile(None)
    assert listed(volume) == ONLY_MINE


def test_a_retained_revision_is_guarded_too(node, volume):
    node.assign(retain=["m-1"])
    admit(node, MINE)
    node.report()
    assert listed(volume) == ONLY_MINE


WRITES = {
    "removed": lambda volume: vacated(volume / ADMISSION_FILE),
    "edited": lambda volume: (volume / ADMISSION_FILE).write_text('{"pods": {"intruder": ["GPU-a"]}}'),
    "huge": lambda volume: os.truncate(volume / ADMISSION_FILE, 1 << 42),
    "a directory": lambda volume: vacated(volume / ADMISSION_FILE).mkdir(),
    "a FIFO": lambda volume: os.mkfifo(vacated(volume / ADMISSION_FILE)),
    "a link": link(ADMISSION_FILE),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_pods_write_is_undone(node, volume, write):
    admit(node, MINE, THEIRS)
    before = node.report()
    write(volume)
    assert node.report() == before
    assert listed(volume) == ONLY_MINE
    assert list(listed(volume.with_name("other-1"))) == [THEIRS.name]


def test_on_a_full_disk_nobody_is_admitted_and_room_is_still_made(node, volume, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    node.assign(node.spec.revisions[0])
    admit(node, MINE)
    with monkeypatch.context() as patch:
        patch.setattr(Scratch, "write", full)
        node.report()
    assert (volume / ADMISSION_FILE).read_bytes() == b""
    assert not volume.with_name("other-1").exists()
    node.report()
    assert listed(volume) == ONLY_MINE
