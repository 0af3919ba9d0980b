"""The measured goodput is the server's, even if the client cannot keep it busy."""

from types import SimpleNamespace

import pytest

from enginefleet.engine.triton import load
from enginefleet.engine.triton.load import LoadGenerator
from enginefleet.engine.triton.server import TritonError
from enginefleet.engine.triton.timing import ComputeStats


class Server:
    """One instance with a dynamic batcher, on a simulated clock. It is also the client's queue of answers."""

    def __init__(self, monkeypatch, fixed_ms, row_ms, send_ms, error=None):
        self.fixed, self.row, self.send, self.error = fixed_ms / 1000, row_ms / 1000, send_ms / 1000, error
        self.now = self.free_at = self.computed = self.held = self.answered = 0
        self.queue, self.answers, self.sizes = [], [], set()
        self.counted = ComputeStats(0, 0)  # its statistics lag by one reading
        monkeypatch.setattr(load, "time", SimpleNamespace(perf_counter=lambda: self.now, sleep=lambda _: None))
        monkeypatch.setattr(load, "SimpleQueue", lambda: self)

    def measure(self, in_flight):
        def start(done, rows):
            self.now += self.send
            self.sizes.add(rows)
            self.queue.append((self.now, rows, done))

        def stats():
            stale, self.counted = self.counted, ComputeStats(0, self.computed, self.answered, self.held)
            return stale

        return LoadGenerator(lambda rows: [lambda done: start(done, rows)], stats, 64, 1, 0.2).measure(in_flight)

    def put(self, answer):
        self.answers.append(answer)

    def get(self):
        if not self.answers:
            started, batch = max(self.free_at, self.queue[0][0]), []
            while self.queue and self.queue[0][0] <= started and sum(r[1] for r in batch) + self.queue[0][1] <= 64:
                batch.append(self.queue.pop(0))
            self.free_at = started + self.fixed + self.row * sum(rows for _, rows, _ in batch)
            self.computed += self.free_at - started
            self.answered += len(batch)
            for arrived, _, done in batch:
                self.held += self.free_at - arrived
                done(self.error)
            self.now = max(self.now, self.free_at)
        return self.answers.pop(0)


def test_a_slow_gpu_gets_requests_of_one_row(monkeypatch):
    server = Server(monkeypatch, fixed_ms=36, row_ms=1, send_ms=0.2)

    point = server.measure(128)

    assert server.sizes == {1}
    assert point.requests_per_second == pytest.approx(640, rel=0.05)
    assert 200 <= point.p99_ms <= 300


def test_a_slow_client_does_not_hide_a_fast_gpu(monkeypatch):
    point = Server(monkeypatch, fixed_ms=0.1, row_ms=0.005, send_ms=0.5).measure(128)
    assert point.requests_per_second == pytest.approx(64 / 0.42e-3, rel=0.05)  # the client sends 2,000 a second


def test_a_lone_request_takes_tritons_time(monkeypatch):
    assert Server(monkeypatch, fixed_ms=0.9, row_ms=0.1, send_ms=3).measure(1).p99_ms == pytest.approx(1)


def test_a_refused_request_fails_the_measurement(monkeypatch):
    with pytest.raises(TritonError):
        Server(monkeypatch, 1, 1, 1, TritonError("out of memory")).measure(4)
