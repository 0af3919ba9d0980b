import sys
import tempfile
import threading
from pathlib import Path

import psutil
import pytest

from enginefleet.agent.cache.disk import Scratch
from enginefleet.agent.jobs.subprocesses import SubprocessPool
from enginefleet.agent.sandbox.runner import Sandbox
from enginefleet.engine.task import Task
from tests.unit.agent.builders import assignment


@pytest.fixture
def subprocesses(monkeypatch):
    """Each subprocess waits for its task, and then writes its module's name and its process ID."""
    with tempfile.TemporaryDirectory() as name:
        (directory := Path(name)).chmod(0o755)
        (program := directory / "python").write_text('#!/bin/sh\nread -r task\necho "$4 $$" >result\n')
        program.chmod(0o755)
        monkeypatch.setattr(sys, "executable", str(program))
        sandbox = Sandbox(["GPU-1"], 60, None, directory / "log", threading.Event(), lambda *_: None)
        yield SubprocessPool(sandbox, Scratch(directory / "scratch"))


def expect(subprocesses, module):
    before = set(psutil.Process().children())
    subprocesses.expect(module)
    (child,) = set(psutil.Process().children()) - before
    return child


def result_of(taken):
    taken.run(Task(model="m", revision=assignment().revision, source=Path("/")))
    return (taken.directory / "result").read_text().split()


def test_the_next_subprocess_survives_the_cleanup_of_the_last(subprocesses):
    builder = expect(subprocesses, "build")
    with subprocesses.take("build") as taken:
        verifier = expect(subprocesses, "verify")
        assert result_of(taken) == ["build", str(builder.pid)]
    assert not taken.directory.exists()
    with subprocesses.take("verify") as taken:
        assert result_of(taken) == ["verify", str(verifier.pid)]


def test_a_subprocess_that_is_not_needed_is_ended(subprocesses):
    builder = expect(subprocesses, "build")
    with subprocesses.take("verify") as taken:
        assert not builder.is_running()
        assert result_of(taken)[0] == "verify"
    spare = expect(subprocesses, "verify")
    subprocesses.close()
    assert not spare.is_running()
    assert not list(taken.directory.parent.iterdir())
