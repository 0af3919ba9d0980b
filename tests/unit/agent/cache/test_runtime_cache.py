import os
import shutil
import sys
from datetime import UTC, datetime
from pathlib import Path

import pytest

from enginefleet.agent.cache.artifacts import Artifact
from enginefleet.agent.cache.disk import copy_file
from enginefleet.agent.cache.published import checksums
from enginefleet.agent.cache.records import EngineManifest
from enginefleet.agent.cache.runtime_cache import RuntimeCache
from enginefleet.api.interface import Interface, Measurements
from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.task import VerificationResult
from enginefleet.engine.triton.repository import Repository
from enginefleet.transfer.tree import file_digests
from tests.unit.agent.builders import assignment, order


@pytest.fixture
def cache(tmp_path):
    return RuntimeCache(tmp_path, quota_bytes=300)


def shelve(cache, key, model="m", used_at=0):
    with cache.scratch.directory() as files:
        (files / "model.plan").write_bytes(b"p" * 100)
        cache.engines.add(key, Artifact(files, file_digests(files)), model)
    entry = cache.engines.get(key)
    os.utime(entry.path / f"owner-{model}", (used_at, used_at))
    return entry


def publish(cache, model="m"):
    owed = order(model)
    files = shelve(cache, owed.engine_key, model).files
    repository = Repository(texts={"m/config.pbtxt": "name: 'm'"}, engine_files={"m/1/model.plan": "model.plan"})
    manifest = EngineManifest(
        revision=f"{model}-1",
        gpu_class=owed.gpu_class,
        sm=89,
        tensorrt_version="10.13.2.6",
        driver_version="580",
        verified_gpus=["a", "b"],
        gpu_count=1,
        checksums=checksums(repository, file_digests(files), {}),
        owner=model,
        source_key=owed.source_key,
        engine_key=owed.engine_key,
        origin="Compiled",
        build_seconds=1,
        verified=VerificationResult(
            repository=repository, interface=Interface(inputs=[], outputs=[]), measurements=Measurements()
        ),
        verified_at=datetime(2026, 1, 1, tzinfo=UTC),
    )
    cache.published.publish(manifest, files, files, [])
    return manifest


def keys(cache):
    return {entry.key for entry in cache.engines.entries()}


@pytest.mark.parametrize(("wanted", "left"), [(0, {"older", "newer"}), (1, {"newer"}), (101, set())])
def test_the_least_recently_used_goes_first_and_a_retained_engine_never(cache, wanted, left):
    retained = publish(cache)
    shelve(cache, "newer", used_at=20)
    shelve(cache, "older", used_at=10)
    cache.sweep([], retain=["m-1"])
    cache.make_room(wanted)
    assert keys(cache) == left | {retained.engine_key}


def test_nothing_is_evicted_in_vain(cache):
    shelve(cache, order().engine_key)
    shelve(cache, "spare")
    cache.sweep([assignment()], retain=[])
    with pytest.raises(Failure) as refusal:
        cache.make_room(201)
    assert refusal.value.reason == Reason.DISK_FULL
    assert len(keys(cache)) == 2


def test_a_deleted_model_leaves_nothing_and_takes_nothing_along(cache, tmp_path):
    kept, _ = publish(cache, "kept"), publish(cache, "gone")
    cache.log("gone", "gone-1", "l4-sm89").parent.mkdir(parents=True)
    (shelve(cache, "unreadable").path / "entry.json").write_text("{")
    cache.sweep([assignment("kept")], retain=[])
    assert cache.published.manifests() == [kept]
    assert [path.name for path in tmp_path.glob("engines/*")] == [kept.engine_key]
    assert [*tmp_path.glob("logs/*"), *tmp_path.glob("scratch/*")] == []


@pytest.mark.parametrize("name", ["model.plan", "config.pbtxt", "launcher.pyz"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"x")])
def test_damage_is_noticed(cache, tmp_path, name, damage):
    manifest = publish(cache)
    assert cache.published.is_intact(manifest, "")
    damage(next((tmp_path / "revisions").rglob(name)))
    assert not cache.published.is_intact(manifest, "")


def test_a_recheck_finds_corruption_that_stat_does_not_show(cache, tmp_path, monkeypatch):
    monkeypatch.setattr("enginefleet.agent.cache.published._stat_key", lambda _, recheck: recheck)
    manifest = publish(cache)
    cache.published.is_intact(manifest, "")
    for plan in tmp_path.rglob("model.plan"):
        plan.write_bytes(b"q" * 100)
    assert [cache.published.is_intact(manifest, recheck) for recheck in ("", "pod")] == [True, False]
    assert cache.engines.use(manifest.engine_key, manifest.owner) is None


def test_a_copy_in_several_pieces_is_whole_and_asks_for_room_before_each(tmp_path, monkeypatch):
    monkeypatch.setattr("enginefleet.agent.cache.disk._COPY_BYTES", 400)
    monkeypatch.setattr("enginefleet.agent.cache.disk._FICLONE", 0)  # as on ext4
    (origin := tmp_path / "origin").write_bytes(content := os.urandom(1000))
    asked = []
    copy_file(origin, tmp_path / "copy", asked.append)
    assert (tmp_path / "copy").read_bytes() == content
    assert asked == [1000, 600, 200]


@pytest.mark.parametrize("target", [order().engine_key, "l4-sm89"], ids=["shelving", "publishing"])
def test_a_crash_before_the_rename_publishes_nothing_and_the_next_start_recovers(cache, tmp_path, monkeypatch, target):
    rename = Path.rename
    with monkeypatch.context() as crash:
        crash.setattr(Path, "rename", lambda old, new: sys.exit() if new.name == target else rename(old, new))
        crash.setattr("enginefleet.agent.cache.disk._delete", lambda _: None)  # a dead process tidies nothing up
        with pytest.raises(SystemExit):
            publish(cache)
    restarted = RuntimeCache(tmp_path, 300)
    assert restarted.published.manifests() == []
    assert list(tmp_path.rglob(target)) == []
    assert list(tmp_path.glob("scratch/*"))
    restarted.scratch.clear()
    assert restarted.published.is_intact(publish(restarted), "")
    assert list(tmp_path.glob("scratch/*")) == []


def test_another_user_can_list_nothing_and_learn_no_entrys_path(cache, tmp_path):
    entry = cache.engines.get(publish(cache).engine_key)
    log, timing = cache.log("owner", "m-1", "l4-sm89"), cache.timing_cache("team", "l4-sm89", "10")
    closed = [tmp_path / "revisions", log.parents[2], timing.parent, entry.path / "entry.json"]
    assert [path.stat().st_mode & 0o077 for path in closed] == [0] * 4
    unlisted = [tmp_path / "scratch", entry.path.parent, entry.path]
    assert [path.stat().st_mode & 0o066 for path in unlisted] == [0] * 3
    assert shelve(cache, entry.key).files != entry.files  # so the key does not give the path away
    assert cache.timing_cache("other", "l4-sm89", "10") != timing


def test_a_disk_that_others_have_filled_gets_the_spare_engines_back(cache, monkeypatch):
    kept = publish(cache)
    shelve(cache, "spare")
    usage = shutil.disk_usage("/")._replace(free=(256 << 20) - 50)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    cache.sweep([assignment()], retain=[])
    assert keys(cache) == {kept.engine_key}
