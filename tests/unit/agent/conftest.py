import pytest

from enginefleet.agent.sandbox import isolation


@pytest.fixture(autouse=True)
def _subprocesses_start_without_root(monkeypatch):
    """Turns isolation off where the kernel refuses it. The tests of isolation itself are then skipped."""
    if isolation.why_not_isolated():
        monkeypatch.setattr(isolation, "_confine", lambda: None)
