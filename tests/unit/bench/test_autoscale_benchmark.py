"""The parts of the autoscaling benchmark that need no cluster."""

import asyncio
import math
import time
from types import SimpleNamespace

import pytest

from e2e.bench.__main__ import verdicts
from e2e.bench.autoscale import hardware, traces
from e2e.bench.autoscale.gpu_usage import GpuUsage
from e2e.bench.autoscale.results import HPA_TARGETS, Run, best_hpa
from e2e.clients import open_loop
from e2e.clients.open_loop import Call
from tests.servers.base import Reply, Server


@pytest.mark.parametrize(
    "content",
    [
        b"n,other\n1,7\n0,7\n2.5,7",
        b"\xef\xbb\xbfn,other\r\n1,7\r\n0,7\r\n2.5,7\r\n,\r\n\r\n",
        b'caf\xe9, n\n"a,b", 1\nc,"0"\nd,2.5\n',
    ],
)
def test_a_trace_is_read_as_spreadsheets_save_it(tmp_path, content):
    (path := tmp_path / "at 12:00.csv").write_bytes(content)
    assert traces.read(f"{path}:n") == [1, 0, 2.5]


@pytest.mark.parametrize(
    ("content", "suffix", "complaint"),
    [
        ("n\n1\n", "", "FILE:COLUMN"),
        ("n\n1\n", ".missing:n", "cannot be read"),
        ("a;n\n1;2\n", ":n", r"needs one column 'n'.*\['a;n'\]"),
        ("", ":n", "needs one column"),
        ("a,n\n1,2\n1,2,000\n", ":n", "line 3: the header has 2 cells"),
        ("a,n\n\n1,\n", ":n", "line 3: '' is not a number"),
        ("n\n-1\n", ":n", "'-1' is not a number"),
        ("n\nnan\n", ":n", "'nan' is not a number"),
        ("n\n0\n0\n", ":n", "no requests"),
    ],
)
def test_a_bad_trace_is_refused_with_its_cause(tmp_path, content, suffix, complaint):
    (path := tmp_path / "trace.csv").write_text(content)
    with pytest.raises(traces.TraceError, match=complaint):
        traces.read(f"{path}{suffix}")


def test_the_default_trace_swings_fivefold_in_four_minutes():
    minutes = traces.by_minute(rates := traces.shrunk(traces.smooth_hour(), 100))
    assert (len(rates), min(minutes), max(minutes)) == pytest.approx((240, 20, 100), rel=0.01)


@pytest.mark.parametrize(
    ("counts", "rates"),
    [
        ([8] * 15 + [0] * 45 + [1] * 60, [400, 0, 0, 0, 50, 50, 50, 50]),
        ([1] * 60 + [3], [100, 100, 100, 100, 300]),
        ([0] * 60 + [3], [0, 0, 0, 0, 100]),
        ([5], [100]),
    ],
)
def test_the_busiest_whole_minute_gets_the_peak_and_bursts_survive(counts, rates):
    assert traces.shrunk(counts, 100) == pytest.approx(rates)


def test_arrivals_follow_the_rates_and_repeat():
    moments = list(traces.arrivals([4000, 0, 1000], -1, seed=1))
    assert moments == sorted(traces.arrivals([4000, 0, 1000], -1, seed=1))
    counts = [sum(math.floor(moment) == second for moment in moments) for second in (-1, 0, 1)]
    assert counts == pytest.approx([4000, 0, 1000], rel=0.1)


def test_a_capacity_agrees_with_erlangs_formula():
    rate = hardware.capacity(0.2)
    terms = ((rate * (k * 0.2 - 1.8), k) for k in range(10))
    within_the_target = (1 - rate * 0.2) * sum(x**k / math.factorial(k) * math.exp(-x) for x, k in terms)
    assert within_the_target == pytest.approx(0.99, abs=0.002)


@pytest.mark.parametrize(
    ("rate", "mix"),
    [(0, (1, 0, 0, 0)), (5, (0, 1, 0, 0)), (20, (1, 2, 0, 0)), (60, (1, 2, 0, 1)), (500, (2, 2, 2, 2))],
)
def test_the_cheapest_mix_holds_the_rate(rate, mix):
    assert hardware.cheapest_mix(rate) == mix


def pod_event(uid, node, kind="MODIFIED", phase="Running", gpus=1):
    spec = {"nodeName": node, "containers": [{"resources": {"limits": {"nvidia.com/gpu": str(gpus)}}}, {}]}
    return {"type": kind, "object": {"metadata": {"uid": uid}, "spec": spec, "status": {"phase": phase}}}


def test_a_run_pays_for_scheduled_gpu_pods_within_its_trace():
    usage = GpuUsage()
    for now, event in [
        (90, pod_event("throughout", "one")),
        (90, pod_event("router", "four", gpus=0)),
        (100, pod_event("brief", None, phase="Pending")),
        (101, pod_event("brief", "four", phase="Pending")),
        (102, pod_event("brief", "four")),
        (104, pod_event("brief", "four", "DELETED")),
        (104, pod_event("refused", "three", phase="Pending")),
        (105, pod_event("refused", "three", phase="Failed")),
        (110, pod_event("refused", "three", "DELETED", phase="Failed")),
    ]:
        usage.note(event, now)
    run = Run([1, 1, 1, 1, 5, 5], 100, 4, [Call(0, 2), Call(1, math.inf), Call(3, 2.1), Call(5, 0.1)], usage)
    assert run.cost == pytest.approx((6 * 0.5 + 3 * 7 + 1 * 4) / 6)
    assert run.least_cost == pytest.approx((4 * 0.5 + 2 * 0.8) / 6)
    assert (run.on_time, run.last_late_moment) == (0.5, 3)
    assert " ".join(run.timeline().splitlines()[1].split()) == "0 1.0 1.0 0.0 0.0 0.8 5.8 1 0 0 0 0.5 67% inf s"


@pytest.mark.parametrize("last_good", range(-1, len(HPA_TARGETS)))
def test_four_runs_find_the_hpas_highest_target_that_is_on_time(last_good):
    asked = {}

    def run_at(target, needed):
        asked[target] = needed
        return SimpleNamespace(on_time=0.99 if HPA_TARGETS.index(target) <= last_good else 0.98, cost=1 / target)

    assert best_hpa(run_at, 1)[0] == HPA_TARGETS[max(last_good, 0)]
    assert len(asked) == 4
    assert asked.pop(HPA_TARGETS[0], 0) == 0
    assert set(asked.values()) == {0.99}


def test_the_hpa_need_only_match_us_and_its_cheapest_run_counts():
    assert best_hpa(lambda target, _: SimpleNamespace(on_time=0.8, cost=abs(target - 11)), 0.8)[0] == HPA_TARGETS[11]


@pytest.mark.parametrize(("rise", "judged"), [(0.1, 3), (0.9, 1)])
def test_a_bursty_trace_is_judged_only_against_the_hpa(rise, judged):
    figures = {"autoscale_on_time": 0.9, "autoscale_cost_ratio": 2, "autoscale_hpa_cost_ratio": 0.9}
    found = verdicts(figures | {"autoscale_largest_rise": traces.largest_rise([1] * 4 + [0] * 4 + [rise] * 4)})
    assert [is_missed for _, is_missed in found.values()] == [True] * judged
    assert "autoscale_hpa_cost_ratio" in found


def test_the_load_leaves_out_its_warm_up_and_stops_after_too_many_misses():
    with Server() as server:
        server.next_replies = [Reply(503), Reply(200), Reply(503), Reply(503), Reply(200)]
        moments = [-0.1, 0, 0.1, 0.2, 0.7]
        calls = asyncio.run(open_loop.send(f"{server.host}:{server.port}", time.monotonic() + 0.1, moments, 5, 1))
    assert [(call.moment, call.seconds < 5) for call in calls] == [(0, True), (0.1, False), (0.2, False)]
