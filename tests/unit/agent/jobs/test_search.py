"""How an agent runs a search. The driver is the real one, and its steps are shell scripts."""

from dataclasses import replace

import pytest

from enginefleet.agent.allocation.allocator import GpuAllocator
from enginefleet.agent.allocation.choice import GpuAllocations
from enginefleet.agent.assigned import AssignedEngine
from enginefleet.api.tuning import SearchLimits, SearchOrder
from enginefleet.engine.task import LoadResult
from tests.unit.agent.allocation.test_gpu_sharing import builds, shared, verifies
from tests.unit.agent.allocation.test_gpu_use import change_card
from tests.unit.agent.builders import COMPILE, assignment
from tests.unit.agent.jobs.test_calibration import RECIPE, REFUSED, in_precision, log, with_recipes
from tests.unit.agent.node import until
from tests.unit.agent.test_reconciler import node

__all__ = ["node", "shared"]

ORDER = SearchOrder(id="1", gpu_class="l4-sm89", limits=SearchLimits(precision=True))
BUILD = f"""{builds(0)}; echo '{{"profiles": []}}' >engine/decisions.json"""
HANGS = "exec sleep 60"


def answers(rate, **fields):
    return (
        f"echo '{LoadResult(in_flight=1, requests_per_second=rate, p99_ms=1, **fields).model_dump_json()}' >load.json"
    )


def steps(node, plain=answers(100), fp16=answers(200), int8=answers(150)):  # noqa: B008
    cases = f"""*'"precision":"fp16"'*) {fp16};; *'"precision":"int8"'*) {int8};; *) {plain};;"""
    node.subprocesses(
        build=f"{node.recording('build')}; {BUILD}",
        verify=verifies(basis="Steady"),
        load=f"""{node.recording("load")}; case "$task" in {cases} esac""",
        store=f'case "$3" in put) echo "$4" >>{node.directory}/stored;; *) exit 1;; esac',
    )


def served(node, name="m", **fields):
    """Returns an `auto` model's assignment with a search, once its ordinary engine is ready and the GPU idle."""
    model = in_precision(assignment(name, sources=[node.offer(name, len(name))], **fields), "auto")
    node.give()
    node.assign(*node.spec.revisions, model)
    until(lambda: all(engine.state == "Ready" for engine in node.report().engines) and not node.agent._job)
    node.give(idle=True)
    return with_recipes(model, int8=RECIPE, fp8=REFUSED).replace(searches=[ORDER.replace(id=name)])


@pytest.fixture
def model(shared):
    steps(shared)
    return served(shared)


def search(node):
    return node.report().searches[0]


def precisions(node, step):
    return [task["revision"]["engine"]["precision"] for _, task in node.runs(step)]


def measuring_int8(node, model):
    """Starts a search that hangs in its third trial, and returns its job."""
    steps(node, int8=HANGS, fp16=answers(200))
    node.assign(with_recipes(model, int8=RECIPE.replace(loss=None), fp8=REFUSED))
    until(lambda: node.report() and "int8" in precisions(node, "load"))
    return node.agent._job


def test_the_winners_plan_stays_so_that_its_rollout_compiles_nothing(shared, model):
    shared.restart(shared.report(), engine_store="s3://bucket")
    shared.give(idle=True)
    before = shared.report().engines
    shared.assign(model)
    winner = until(lambda: search(shared).result).winner
    assert winner.precision == "fp16"
    assert shared.report().engines == before
    assert shared.report().reservation is None
    assert {gpu for gpu, _ in shared.runs("load")} == {"GPU-a"}
    assert shared.runs("build")[-1][1]["calibration"] is not None

    tuned = model.revision.with_setting("l4-sm89", winner).replace(name="m-2")
    keys = [revision.engine_key("team", "l4-sm89") for revision in (model.revision, tuned)]
    assert {entry.key for entry in shared.cache.engines.entries()} == set(keys)
    assert (shared.directory / "stored").read_text().split() == [f"s3://bucket/{keys[1]}"]

    shared.restart(ended := shared.report())
    shared.give()
    assert search(shared) == ended.searches[0]
    shared.assign(model.replace(revision=tuned, searches=[], engines=[COMPILE.replace(compile=False)]))
    engine = shared.until("Ready")
    assert (engine.origin, engine.digest) == ("Cache", shared.cache.engines.get(keys[1]).digest)
    assert shared.cache.shared_with(f"/engines/{keys[1]}", model.token)
    assert precisions(shared, "build") == [None, "fp16", "int8"]


@pytest.mark.parametrize("rival", ["pod", "holder", "build", "other runtime", "restart", "other node"])
def test_it_gives_way_and_goes_on_from_its_trials(shared, model, rival):
    job = measuring_int8(shared, model)
    running = search(shared)
    assert (running.is_running, running.message.split()[:2]) == (True, ["measuring", "int8,"])
    if rival in ("pod", "holder"):
        shared.give("trainer" if rival == "pod" else None)
    elif rival == "build":
        shared.assign(model, assignment("next", sources=[shared.offer("next", 9)]))
        shared.report()
    elif rival == "other runtime":
        agent = shared.agent
        other = GpuAllocator(replace(shared.settings, dra=True), agent._pod_resources, agent._gpu_memory)
        inventory = agent._fresh_inventory()
        assert (
            "another runtime"
            in other.acquire(AssignedEngine(model, COMPILE, inventory.gpus, ""), inventory, ()).message
        )
    else:
        last = shared.report()
        job.cancelled.set()
        shared.agent._allocator.unlock(pods_are_waiting=False)
        shared.restart(last if rival == "restart" else None)
        if rival == "other node":
            model = model.replace(searches=[model.searches[0].replace(earlier=running.progress)])
    job.join(5)
    assert job.done
    assert len(job.trials.trials) == len(running.progress.trials)

    steps(shared)
    shared.give(idle=True)
    shared.assign(model)
    assert until(lambda: search(shared).result).winner.precision == "fp16"
    assert search(shared).progress.seconds >= running.progress.seconds > 0
    assert precisions(shared, "load") == [None, "fp16", "int8", "int8"]


def test_a_build_does_not_find_the_memory_taken_that_the_search_has_given_up(shared, model):
    shared.restart(shared.report(), probe_seconds=600)
    shared.give(idle=True)
    job = measuring_int8(shared, model)
    change_card(shared, free_bytes=1 << 20)
    shared.agent._discovery.inventory(0)
    shared.assign(model, assignment("next", sources=[shared.offer("next", 9)]))
    assert shared.report().engines[1].reason == "Queued"
    job.join(5)
    change_card(shared, free_bytes=20 << 30)
    assert shared.report().engines[1].reason == "ReservingGpu"


def test_its_log_follows_the_builds_and_stays_bounded(shared, model, monkeypatch):
    monkeypatch.setattr("enginefleet.agent.jobs.search.LOG_LIMIT_BYTES", 1000)
    built = log(shared)
    steps(shared, plain=f"seq 1000; {answers(100)}")
    shared.assign(model)
    until(lambda: search(shared).result)
    assert log(shared).startswith(built)
    assert "Tuning: measuring fp16" in log(shared)
    assert len(log(shared)) < 2000


def test_on_unified_memory_it_takes_no_more_than_is_free(shared, model):
    change_card(shared, unified_memory=True, free_bytes=4 << 30)
    steps(shared, fp16=answers(200, memory_mib=8 << 10))
    shared.assign(model)
    assert until(lambda: search(shared).result).winner.precision == "int8"


def test_a_search_that_is_called_off_leaves_no_plan(shared, model):
    job = measuring_int8(shared, model)
    assert len(shared.cache.engines.entries()) == 3
    shared.assign(model.replace(searches=[]))
    assert shared.report().searches == []
    job.join(5)
    assert job.done
    assert len(shared.cache.engines.entries()) == 1


@pytest.mark.parametrize("outcome", [answers(5), "exit 1"], ids=["figure", "failure"])
def test_what_was_measured_beside_a_pod_is_thrown_away(shared, model, monkeypatch, outcome):
    monkeypatch.setattr("enginefleet.agent.jobs.idle_job._POLL_SECONDS", 60)
    steps(shared, fp16=f"until [ -e {shared.directory}/go ]; do sleep 0.02; done; {outcome}")
    shared.assign(model)
    until(lambda: shared.report() and "fp16" in precisions(shared, "load"))
    shared.give("trainer")
    (shared.directory / "go").touch()
    until(lambda: not search(shared).is_running)
    assert [trial.setting.precision for trial in search(shared).progress.trials] == [None]
    assert search(shared).message == "waits for a GPU that no pod has"
    assert shared.report() == shared.report()
    assert not shared.agent.has_timed_waits


def test_a_search_that_fails_harms_nothing(shared, model):
    before = shared.report()
    steps(shared, plain="echo '[E] an illegal memory access was encountered'; exit 1")
    shared.assign(model)
    result = until(lambda: search(shared).result)
    assert (result.failed, result.winner) == (True, None)
    assert "illegal memory access" in result.message
    assert shared.report().replace(searches=[]) == before


def test_a_step_ends_at_the_searchs_time_limit(shared, model):
    steps(shared, fp16=HANGS)
    shared.assign(model.replace(searches=[ORDER.replace(limits=ORDER.limits.replace(timeout_seconds=3))]))
    assert "time ran out" in until(lambda: search(shared).result).message


def test_a_candidate_that_does_not_fit_the_cache_evicts_nothing_in_use(shared, model):
    entries = [*shared.cache.sources.entries(), *shared.cache.engines.entries()]
    shared.restart(shared.report(), cache_quota_bytes=sum(entry.size_bytes for entry in entries))
    shared.give(idle=True)
    shared.assign(model)
    assert until(lambda: search(shared).result).winner is None
    assert "DiskFull" in search(shared).progress.trials[1].verdict
    assert shared.cache.cached_keys() == {entry.key for entry in entries}
    assert shared.report().problems == []


@pytest.mark.parametrize(
    ("obstacle", "words"),
    [
        ("calibration", "waits for the model's calibration"),
        ("exclusive", "exclusive-process mode"),
        ("kubelet", "pod-resources API"),
        ("unknown claim", "MIG instance"),
        ("memory", "a process that belongs to no pod"),
        ("class", "no usable GPU"),
        ("rollout", "stayed idle"),
    ],
)
def test_it_says_why_it_does_not_run(shared, model, monkeypatch, obstacle, words):
    change_card(shared, **{"exclusive": {"exclusive": True}, "memory": {"free_bytes": 15 << 30}}.get(obstacle, {}))
    if obstacle in ("kubelet", "unknown claim"):
        shared.agent._pod_resources.latest = None if obstacle == "kubelet" else GpuAllocations(is_partial=True)
    if obstacle == "rollout":
        monkeypatch.setattr("enginefleet.agent.allocation.idle.IDLE_SECONDS", 15)
    changes = {"calibration": {"calibration": None}, "class": {"searches": [ORDER.replace(gpu_class="a10-sm86")]}}
    shared.assign(model.replace(**changes.get(obstacle, {})))
    assert words in search(shared).message
    assert shared.agent._job is None
    assert shared.agent.has_timed_waits == (obstacle == "rollout")


def test_two_models_take_turns(shared, model, monkeypatch):
    monkeypatch.setattr("enginefleet.agent.jobs.search.TURN_SECONDS", 0)
    other = served(shared, "other")
    steps(shared, plain=f"sleep 0.3; {answers(100)}")
    shared.assign(model, other)
    until(lambda: all(report.result for report in shared.report().searches))
    models = [task["model"] for _, task in shared.runs("load")]
    assert models[:2] == ["m", "other"]
    assert sorted(models) == ["m"] * 3 + ["other"] * 3
