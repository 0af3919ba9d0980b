"""The search's rules, whatever its trials measure."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from enginefleet.api.tuning import MAX_TRIALS, SearchLimits, Setting, Trial
from enginefleet.engine.profiles.class_overrides import check_covered
from enginefleet.engine.task import LoadPoint
from enginefleet.engine.triton.batching import dynamic_batches_fit
from enginefleet.engine.tuning.choice import summary, winner, with_verdicts
from enginefleet.engine.tuning.profiles import widened
from enginefleet.engine.tuning.search import next_setting
from enginefleet.engine.tuning.space import Space, lower_precisions
from enginefleet.engine.tuning.sweep import best_load
from tests.unit.engine.specs import span


def setting(precision=None, batch=8, instances=1, delay=0):
    return Setting(
        precision=precision, max_batch_size=batch, instance_count=instances, max_queue_delay_microseconds=delay
    )


@st.composite
def spaces(draw):
    limits = SearchLimits(
        precision=draw(st.booleans()),
        serving=draw(st.booleans()),
        max_latency_ms=draw(st.none() | st.integers(1, 200)),
        memory_mib=draw(st.none() | st.integers(500, 1000)),
    )
    batch = draw(st.sampled_from([0, 1, 8, 24, 256, 1000]))
    ordinary = setting(None, batch, draw(st.sampled_from([1, 3, 8])), draw(st.sampled_from([0, 300])))
    return Space(ordinary, limits, 1000, lower_precisions(limits, draw(st.sampled_from([80, 89])), None))


def any_trial(draw, tried, may_fail):
    if may_fail and draw(st.integers(0, 9)) == 9:
        return Trial(setting=tried, refused=True, verdict="it failed")
    return Trial(
        setting=tried,
        requests_per_second=draw(st.sampled_from([100, 101, 104, 108, 115, 130, 200, 400, 0])),
        p99_ms=draw(st.integers(1, 200)),
        in_flight=draw(st.integers(1, 600)),
        memory_mib=draw(st.integers(400, 950)),
    )


@settings(deadline=None, max_examples=100)
@given(spaces(), st.data())
def test_a_search_ends_and_keeps_its_rules(space, data):
    trials, ordinary, limits = [], space.ordinary, space.limits
    while tried := next_setting(space, trials):
        assert tried not in [trial.setting for trial in trials]
        assert limits.precision or tried.precision is None
        assert limits.serving or tried == ordinary.replace(precision=tried.precision)
        assert tried.max_batch_size >= ordinary.max_batch_size
        assert ordinary.max_batch_size or tried == ordinary.replace(
            precision=tried.precision, instance_count=tried.instance_count
        )
        trials.append(any_trial(data.draw, tried, bool(trials)))

    assert trials[0].setting == ordinary
    assert len(trials) <= MAX_TRIALS
    assert summary(space, trials)
    verdicts = [trial.verdict for trial in with_verdicts(space, trials, is_final=True)]
    assert all(verdicts)
    best = winner(space, trials)
    assert sum(verdict.startswith("won") for verdict in verdicts) == bool(best)
    if best:
        assert best.memory_mib <= min(900, limits.memory_mib or 900)
        assert best.requests_per_second > 1.05 * trials[0].requests_per_second
        assert not best.setting.precision or best.requests_per_second >= 1.1 * trials[0].requests_per_second


@pytest.mark.parametrize(
    ("others", "wins", "last_verdict"),
    [
        ([(setting("fp16"), 109)], None, "gains 9% over the default precision, and a lower precision must gain 10%"),
        ([(setting("fp16"), 111)], setting("fp16"), "won: 1.11 times the ordinary setting"),
        ([(setting("fp16"), 200), (setting("int8"), 215)], setting("fp16"), "gains 8% over fp16"),
        ([(setting(batch=32), 101.5), (setting("fp16"), 111)], None, "gains 9% over the default precision"),
        ([(setting("fp16", 32), 111), (setting("fp16"), 109.5)], setting("fp16", 32), "gains 9% over the default"),
        ([(setting(batch=32), 200), (setting(batch=64), 203)], setting(batch=32), "about as fast as the winner"),
        ([(setting(batch=32), 200), (setting(batch=64), 150)], setting(batch=32), "25% slower than the winner"),
        ([(setting(batch=32), 200), (setting(batch=32, delay=500), 208)], setting(batch=32), "gains too little for"),
        ([(setting(batch=32), 200), (setting(batch=32, delay=500), 220)], setting(batch=32, delay=500), "won"),
    ],
)
def test_a_setting_must_earn_what_it_costs(others, wins, last_verdict):
    space = Space(setting(), SearchLimits(precision=True, serving=True, max_latency_ms=50), 1000, ("fp16", "int8"))
    trials = [
        Trial(setting=tried, requests_per_second=rate, p99_ms=10, memory_mib=500 + tried.max_batch_size)
        for tried, rate in [(setting(), 100), *others]
    ]
    best = winner(space, trials)
    assert (best and best.setting) == wins
    assert with_verdicts(space, trials, is_final=True)[-1].verdict.startswith(last_verdict)


@given(st.integers(1, 1024), st.floats(1, 5000))
def test_the_sweep_comes_close_to_the_latency_limit_in_few_loads(capacity, limit):
    loads = []

    def measure(load):
        loads.append(load)
        return LoadPoint(in_flight=load, requests_per_second=1000 * load / (5 + load), p99_ms=5 + load)

    found = best_load(measure, capacity, limit)

    most = max(min(int(limit - 5), 2 * capacity), 1)
    assert 0.95 * most <= found.in_flight <= most
    assert len(loads) <= 11


def test_only_the_profiles_that_end_at_the_largest_batch_grow():
    lone, short = {"x": span([1, 1], [1, 64])}, {"x": span([1, 1], [8, 128], [4, 32])}
    long = {"x": span([2, 129], [8, 512])}

    wider = widened([lone, short, long], 64)

    assert wider == [lone, {"x": span([1, 1], [64, 128], [32, 32])}, {"x": span([2, 129], [64, 512])}]
    assert dynamic_batches_fit(wider, 64)
    check_covered([lone, short, long], wider)
