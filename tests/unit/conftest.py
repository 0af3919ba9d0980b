import pytest

from tests.unit.controller.toy import routers


@pytest.fixture(autouse=True, scope="module")
def toy_routers():
    """The addresses of the toy cluster's pods lead nowhere."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        routers.stand_in(monkeypatch)
        yield
