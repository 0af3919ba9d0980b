import threading
import time

from e2e.cluster.shell import wait_until
from enginefleet.controller.reconcile.work_queue import WorkQueue


def test_a_key_that_fails_backs_off_alone_and_no_event_hurries_it():
    runs, errors = [], []

    def work(key):
        runs.append((key, time.monotonic()))
        if key == "bad":
            raise RuntimeError

    queue = WorkQueue(work, lambda key, _: errors.append(key))
    queue.start(1)
    queue.add("bad")
    wait_until("the failure", lambda: errors)
    queue.add("bad")
    queue.add("good")
    wait_until("two more tries", lambda: len(errors) >= 3)
    assert queue.stop(5)
    first, second, third = [at for key, at in runs if key == "bad"][:3]
    assert second - first >= 0.5
    assert third - second >= 1
    assert [key for key, _ in runs].count("good") == 1


def test_a_slow_group_takes_only_its_share_of_the_threads():
    release, started = threading.Event(), []

    def work(key):
        started.append(key)
        if key[0] == "slow":
            release.wait(60)

    queue = WorkQueue(work, print, group_of=lambda key: key[0], share=2)
    for key in [*(("slow", number) for number in range(9)), ("quick", 0)]:
        queue.add(key)
    queue.start(3)
    wait_until("the quick key", lambda: ("quick", 0) in started and len(started) == 3, 30)
    release.set()
    wait_until("the others", lambda: len(started) == 10, 30)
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
    queue.add("key")
    wait_until("three runs", lambda: len(runs) >= 3)
    time.sleep(0.2)
    assert queue.stop(5) is True
    assert len(runs) == 3


def test_keys_that_are_put_off_wait_until_other_work_has_run_out_or_their_time_is_over():
    release, runs = threading.Event(), []
    patient = WorkQueue(runs.append, print)
    busy = WorkQueue(lambda _: release.wait(60) and None, print, on_idle=patient.catch_up)
    busy.add("work")
    for key, seconds in (("large", 600), ("large", 600), ("small", 0.05)):
        patient.put_off(key, seconds)
    for queue in (busy, patient):
        queue.start(1)
    wait_until("the small key", lambda: runs, 30)
    assert runs == ["small"]
    assert busy.is_idle is False
    release.set()
    wait_until("the large key", lambda: len(runs) > 1, 30)
    assert patient.stop(5) is True
    assert busy.stop(5) is True
    assert runs == ["small", "large"]
