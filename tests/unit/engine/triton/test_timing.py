"""The measured speed is the server's, without the client's overhead or the machine's disturbances."""

from itertools import cycle
from types import SimpleNamespace

import pytest

from enginefleet.engine.triton import timing
from enginefleet.engine.triton.server import TritonError
from enginefleet.engine.triton.timing import Batches, ComputeStats, measure


class Server:
    """A server with a simulated clock. The client adds 3 ms to each request, and each further copy a tenth."""

    refused = None

    def __init__(self, monkeypatch, *milliseconds):
        self.now, self.counted, self._milliseconds = 0, ComputeStats(0, 0), cycle(milliseconds)
        monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: self.now))

    def request(self, copies=1):
        if copies == self.refused:
            raise TritonError("out of memory")
        seconds = next(self._milliseconds) / 1000 * (0.9 + 0.1 * copies)
        self.now += seconds + 0.003
        self.counted = ComputeStats(self.counted.executions + 1, self.counted.seconds + seconds)

    def measure(self, instances=1, steady=False, most=None, rows=1):
        batches = most and Batches(most, lambda copies: lambda: self.request(copies))
        return measure(
            lambda: self.request(rows), lambda: self.counted, rows, instances, steady=steady, batches=batches
        )

    def curve(self, **options):
        return {p.in_flight: (p.latency_ms, p.requests_per_second) for p in self.measure(**options).speed.curve}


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


@pytest.mark.parametrize("usual_rows", [1, 4, 6])
def test_a_curve_has_single_rows_with_their_latency_on_the_wire_and_rate_by_the_servers_clock(monkeypatch, usual_rows):
    curve = Server(monkeypatch, 10).curve(most=6, steady=True, rows=usual_rows)
    assert curve == {1: (13, 100), 2: (14, 182), 4: (16, 308), 6: (18, 400)}


@pytest.mark.parametrize(
    ("instances", "most", "loads"),
    [(1, None, [1]), (3, None, [1, 2, 3]), (3, 4, [1, 2, 3, 6, 12]), (1, 1024, [1, 2, 8, 16, 64, 128, 512, 1024])],
)
def test_a_curve_ends_at_what_the_pod_can_work_on_at_once(monkeypatch, instances, most, loads):
    assert [*Server(monkeypatch, 100).curve(instances=instances, most=most, steady=True)] == loads


@pytest.mark.parametrize("milliseconds", [1, 4, 10, 40, 80, 160])
def test_a_brief_curve_adds_little_time_and_has_both_ends(monkeypatch, milliseconds):
    (plain := Server(monkeypatch, milliseconds)).measure(rows=4)
    loads = [*(server := Server(monkeypatch, milliseconds)).curve(most=8, rows=4)]
    assert (loads[0], loads[-1]) == (1, 8)
    assert server.now - plain.now < 0.18


def test_a_point_that_cannot_be_timed_is_left_out(monkeypatch):
    server = Server(monkeypatch, 1)
    server.refused = 8
    assert [*server.curve(most=8)] == [1, 2, 4]
