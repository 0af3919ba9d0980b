"""The measured speed is the server's, without the client's overhead or the machine's disturbances."""

from itertools import cycle
from types import SimpleNamespace

import pytest

from enginefleet.engine.triton import timing
from enginefleet.engine.triton.timing import ComputeStats, measure


class Server:
    """A server with a simulated clock. The client adds 3 ms to each request."""

    def __init__(self, monkeypatch, *milliseconds):
        self.now, self.counted, self._milliseconds = 0, ComputeStats(0, 0), cycle(milliseconds)
        monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: self.now))

    def request(self):
        seconds = next(self._milliseconds) / 1000
        self.now += seconds + 0.003
        self.counted = ComputeStats(self.counted.executions + 1, self.counted.seconds + seconds)

    def measure(self, instances=1, steady=False):
        return measure(self.request, lambda: self.counted, 4, instances, steady=steady)


@pytest.mark.parametrize(("milliseconds", "rate"), [([1], 1000), ([8], 125), ([2, 2, 40, 9], 500)])
def test_the_client_and_disturbances_are_left_out(monkeypatch, milliseconds, rate):
    assert Server(monkeypatch, *milliseconds).measure().speed.requests_per_second == rate


def test_instances_that_take_turns_add_nothing(monkeypatch):
    assert Server(monkeypatch, 8).measure(instances=2).speed.requests_per_second == 125


@pytest.mark.parametrize(("steady", "basis", "seconds"), [(False, "Brief", 0.5), (True, "Steady", 2)])
def test_only_a_steady_figure_takes_seconds(monkeypatch, steady, basis, seconds):
    server = Server(monkeypatch, 47)
    assert server.measure(steady=steady).speed.basis == basis
    assert server.now == pytest.approx(seconds, abs=0.06)
