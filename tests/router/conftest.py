"""The fixture that gives each test its own routers, pods and DNS."""

import re

import pytest

from tests.router.stage import Stage


@pytest.fixture
def stage(tmp_path, capfd):
    with Stage(tmp_path) as stage:
        yield stage
        assert [each.address for each in stage.routers if each.process.poll()] == [], "a router has crashed"
    # HAProxy says "yield not allowed" when a held client leaves.
    assert [
        line
        for line in capfd.readouterr().err.splitlines()
        if re.search("Lua|cannot add", line) and "yield" not in line
    ] == []
