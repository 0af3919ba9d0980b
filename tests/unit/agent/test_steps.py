import sys
import tempfile
import threading
from pathlib import Path

import psutil
import pytest

from enginefleet.agent.disk import Scratch
from enginefleet.agent.sandbox import Sandbox
from enginefleet.agent.steps import Steps
from enginefleet.engine.task import Task
from tests.unit.agent.orders import assignment


@pytest.fixture
def steps(monkeypatch):
    """Each child waits for its task, and then writes its module's name and its process ID."""
    with tempfile.TemporaryDirectory() as name:
        (directory := Path(name)).chmod(0o755)
        (program := directory / "python").write_text('#!/bin/sh\nread -r task\necho "$4 $$" >result\n')
        program.chmod(0o755)
        monkeypatch.setattr(sys, "executable", str(program))
        sandbox = Sandbox(["GPU-1"], 60, None, directory / "log", threading.Event(), lambda *_: None)
        yield Steps(sandbox, Scratch(directory / "scratch"))


def expect(steps, module):
    before = set(psutil.Process().children())
    steps.expect(module)
    (child,) = set(psutil.Process().children()) - before
    return child


def result_of(step):
    step.run(Task(model="m", revision=assignment().revision, source=Path("/")))
    return (step.directory / "result").read_text().split()


def test_the_next_child_outlives_the_last_ones_clean_up(steps):
    builder = expect(steps, "build")
    with steps.take("build") as step:
        assert result_of(step) == ["build", str(builder.pid)]
        verifier = expect(steps, "verify")
    assert not step.directory.exists()
    with steps.take("verify") as step:
        assert result_of(step) == ["verify", str(verifier.pid)]


def test_a_child_that_is_not_needed_is_ended(steps):
    builder = expect(steps, "build")
    with steps.take("verify") as step:
        assert not builder.is_running()
        assert result_of(step)[0] == "verify"
    spare = expect(steps, "verify")
    steps.close()
    assert not spare.is_running()
    assert not list(step.directory.parent.iterdir())
