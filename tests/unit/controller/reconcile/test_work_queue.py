"""The work queue's order, its limits on threads, and its back-off."""

import threading
import time

import pytest

from e2e.cluster.shell import wait_until
from enginefleet.controller.reconcile.work_queue import WorkQueue
from enginefleet.controller.snapshot import ModelKey, NodeKey

BAD, GOOD = NodeKey("bad"), NodeKey("good")


def test_a_key_that_fails_backs_off_alone_and_no_event_hurries_it():
    runs, errors = [], []

    def work(key):
        runs.append((key, time.monotonic()))
        if key == BAD:
            raise RuntimeError

    queue = WorkQueue(work, lambda key, _: errors.append(key))
    queue.start(1)
    queue.add(BAD)
    wait_until("the failure", lambda: errors)
    queue.add(BAD)
    queue.add(GOOD)
    wait_until("two more tries", lambda: len(errors) >= 3)
    assert queue.stop(5)
    first, second, third = [at for key, at in runs if key == BAD][:3]
    assert second - first >= 0.5
    assert third - second >= 1
    assert [key for key, _ in runs].count(GOOD) == 1


@pytest.mark.parametrize(
    ("slow", "threads", "quick"),
    [
        ([ModelKey("slow", f"m{number}") for number in range(9)], 4, ModelKey("quick", "m")),
        ([ModelKey(f"slow{number}", "m") for number in range(50)], 32, GOOD),
        ([NodeKey(f"n{number}") for number in range(50)], 8, ModelKey("quick", "m")),
    ],
    ids=["a namespace", "all models", "all nodes"],
)
def test_slow_keys_take_only_their_share_of_the_threads(slow, threads, quick):
    release, started = threading.Event(), []

    def work(key):
        started.append(key)
        if key != quick:
            release.wait(60)

    queue = WorkQueue(work, print)
    for key in [*slow, quick]:
        queue.add(key)
    queue.start()
    wait_until("the quick key", lambda: quick in started and len(started) > threads, 30)
    assert len(started) == threads + 1
    release.set()
    wait_until("the others", lambda: len(started) == len(slow) + 1, 30)
    assert queue.stop(5)


def test_changes_during_a_run_give_one_more_and_so_does_its_own_wish():
    runs = []

    def work(key):
        runs.append(key)
        for _ in range(5 * (len(runs) == 1)):
            queue.add(key)
        return 0.05 if len(runs) == 2 else None

    queue = WorkQueue(work, print)
    queue.start(4)
    queue.add(GOOD)
    wait_until("three runs", lambda: len(runs) >= 3)
    time.sleep(0.2)
    assert queue.stop(5)
    assert len(runs) == 3


def test_a_key_waits_for_its_turn_but_not_beyond_its_deadline():
    release, runs, model = threading.Event(), [], ModelKey("team", "m")

    def work(key):
        release.wait(60 if key == model else 0)
        runs.append(key)

    queue = WorkQueue(work, print)
    queue.add(model)
    for name, seconds in (("large", 100), ("large", 100), ("small", 0.05)):
        queue.add(NodeKey(name), within=seconds)
    queue.start()
    wait_until("the small key", lambda: runs, 30)
    assert runs == [NodeKey("small")]
    release.set()
    wait_until("the large key", lambda: len(runs) == 3, 30)
    assert queue.stop(5)
    assert runs == [NodeKey("small"), model, NodeKey("large")]


def test_models_and_nodes_run_in_rounds_and_housekeeping_comes_last():
    models, nodes = [ModelKey("team", f"m{n}") for n in range(6)], [NodeKey(f"n{n}") for n in range(20)]
    housekeeping, runs = NodeKey("n0", housekeeping=True), []

    def work(key):
        is_first_run = key not in runs
        runs.append(key)
        for other in (nodes if key in models else models) if is_first_run and key != housekeeping else []:
            queue.add(other, within=50)

    queue = WorkQueue(work, print)
    queue.add(housekeeping, within=200)
    for model in models:
        queue.add(model, within=50)
    queue.start()
    wait_until("housekeeping", lambda: housekeeping in runs, 30)
    assert queue.stop(5)
    assert set(runs[:6]) == set(models)
    assert set(runs[6:26]) == set(nodes)
    assert set(runs[26:32]) == set(models)
    assert runs[32:] == [housekeeping]


def test_a_model_that_keeps_changing_waits_for_a_pause_or_its_deadline(monkeypatch):
    monkeypatch.setattr("enginefleet.controller.reconcile.work_queue._QUIET_SHARE", 0.9)
    runs, began = [], time.monotonic()
    queue = WorkQueue(lambda _: runs.append(time.monotonic()), print)
    queue.start()
    queue.add(model := ModelKey("team", "m"), within=1)
    wait_until("the deadline", lambda: queue.add(model, within=600) or runs, 30)
    assert queue.stop(5)
    assert runs[0] - began >= 1


@pytest.mark.parametrize(("keys", "lags"), [(ModelKey, False), (lambda _, name: NodeKey(name), True)])
def test_a_namespace_that_waits_only_for_its_own_threads_is_no_lag(keys, lags):
    release, started = threading.Event(), []
    queue = WorkQueue(lambda key: started.append(key) or (release.wait(60) and None), print)
    for number in range(20):
        queue.add(keys("team", f"k{number}"))
    queue.start()
    wait_until("the first keys", lambda: len(started) >= 4, 30)
    assert (queue.lag_seconds > 0) == lags
    release.set()
    assert queue.stop(5)


def test_all_queued_models_go_when_one_has_its_turn():
    first, second, runs = ModelKey("team", "first"), ModelKey("other", "second"), []

    def work(key):
        runs.append(key)
        time.sleep(0.2)

    queue = WorkQueue(work, print)
    for key in (first, GOOD, second):
        queue.add(key, within=20)
    queue.start()
    wait_until("all three", lambda: len(runs) == 3, 30)
    assert queue.stop(5)
    assert runs[-1] == GOOD
