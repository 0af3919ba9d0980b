"""A root pod can mount its namespace's engine PVCs for writing. Nothing that it does there reaches further."""

import fcntl
import json
import os
import shutil
import signal
import stat
from pathlib import Path

import pytest

from enginefleet.agent.cache.runtime_cache import RuntimeCache
from tests.unit.agent.builders import assignment
from tests.unit.agent.test_reconciler import node
from tests.unit.test_stored import STORED, stored_order

__all__ = ["node"]

ENGINE = "engines/l4-sm89"
MANIFEST, PLAN = f"{ENGINE}/manifest.json", f"{ENGINE}/repository/m/1/model.plan"


def edit_manifest(volume, **fields):
    (volume / MANIFEST).write_text(json.dumps(json.loads((volume / MANIFEST).read_text()) | fields))


def vacated(path: Path) -> Path:
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    return path


def link(name):
    return lambda volume: vacated(volume / name).symlink_to(volume.with_name("other-1") / name)


def overwrite_and_hide(volume):
    before = (volume / PLAN).stat()
    (volume / PLAN).write_bytes(b"x" * before.st_size)
    os.utime(volume / PLAN, ns=(before.st_atime_ns, before.st_mtime_ns))


def nest(volume):
    directory = os.open(volume / ENGINE, os.O_RDONLY)
    for _ in range(1100):
        os.mkdir("d", dir_fd=directory)
        directory, parent = os.open("d", os.O_RDONLY, dir_fd=directory), directory
        os.close(parent)
    os.close(directory)


def append_to_launcher(volume):
    """Changes the launcher so that it is still a valid archive."""
    (volume / "launcher.pyz").write_bytes(b"#" + (volume / "launcher.pyz").read_bytes())


def forged_class(volume):
    shutil.copytree(volume / ENGINE, volume / "engines/a")
    edit_manifest(volume, revision="other-1", buildSeconds=666)
    (volume / MANIFEST).rename(volume / "engines/a/manifest.json")


WRITES = {
    "another revision": lambda volume: edit_manifest(volume, revision="other-1", buildSeconds=666),
    "a path as revision": lambda volume: edit_manifest(volume, revision="../revisions/other-1"),
    "another class": forged_class,
    "figures and keys": lambda volume: edit_manifest(volume, buildSeconds=666, owner="x", engineKey="../x"),
    "no checksums": lambda volume: [edit_manifest(volume, checksums={}), overwrite_and_hide(volume)],
    "the plan, with its old time": overwrite_and_hide,
    "the launcher": append_to_launcher,
    "a further version": lambda volume: shutil.copytree((volume / PLAN).parent, volume / ENGINE / "repository/m/2"),
    "deep directories": nest,
    "a file as directory": lambda volume: vacated(volume / "engines").touch(),
    "a directory as file": lambda volume: vacated(volume / "launcher.pyz").mkdir(),
    "a link to itself": lambda volume: vacated(volume / "engines").symlink_to("engines"),
    **{f"a link as {name}": link(name) for name in ("engines", ENGINE, MANIFEST, PLAN, "launcher.pyz")},
    **{f"a FIFO as {n}": lambda volume, n=n: os.mkfifo(vacated(volume / n)) for n in (MANIFEST, PLAN, "engines")},
    **{f"a huge {n}": lambda volume, n=n: os.truncate(volume / n, 1 << 42) for n in (MANIFEST, PLAN, "launcher.pyz")},
}


def contents(directory):
    """Returns the content of each plain file, and the type of anything else."""
    found = {}
    for parent, directories, names in os.walk(directory):
        for path in (Path(parent, name) for name in [*directories, *names]):
            kind = stat.S_IFMT(path.lstat().st_mode)
            found[str(path.relative_to(directory))] = path.read_bytes() if kind == stat.S_IFREG else kind
    return found


def all_ready(node):
    for _ in range(5):
        report = node.report()
        if {engine.state for engine in report.engines} == {"Ready"}:
            return report
        node.agent._job.join(10)
    pytest.fail(str(report))


@pytest.fixture
def volume(node):
    """The revision directory of the model `m`, on a node that serves another namespace's too."""
    source = [node.offer("source")]
    node.assign(assignment(sources=source), assignment("other", sources=source).replace(namespace="strangers"))
    all_ready(node)
    return node.settings.cache / "default/revisions/m-1"


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_pods_write_is_undone_and_changes_nothing_else(node, volume, write):
    others = [volume.with_name("other-1"), volume.parents[1] / "engines", volume.parents[1] / "sources"]
    before, untouched, own = node.report(), [contents(path) for path in others], contents(volume)

    write(volume)
    mine, theirs = (report := node.report()).engines
    assert mine.problem.reason == "EngineCorrupt"
    assert theirs == before.engines[1]
    assert report.problems == []

    mine, theirs = all_ready(node).engines
    assert mine.origin == "Cache"
    assert mine.digest == before.engines[0].digest
    assert mine.build_seconds == 1
    assert [contents(path) for path in others] == untouched
    assert contents(volume).keys() == own.keys()
    assert contents(volume)[PLAN] == own[PLAN]
    assert list(volume.parents[1].glob("scratch/*")) == []


def test_what_a_pod_adds_beside_the_engines_is_removed(node, volume):
    before, own = node.report(), contents(volume)
    shutil.copytree(volume / ENGINE, volume / "engines/a")
    (volume / os.fsdecode(b"\xff")).symlink_to(volume.with_name("other-1"))
    assert node.report() == before
    assert contents(volume) == own


def test_a_lease_on_a_file_holds_nothing_up(node, volume):
    with (volume / PLAN).open("r+b") as plan:
        os.utime(volume / PLAN)
        fcntl.fcntl(plan, fcntl.F_SETSIG, signal.SIGURG)  # which is ignored
        fcntl.fcntl(plan, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        report = node.report()
    assert report.engines[1].state == "Ready"
    assert report.problems == []


def test_a_restarted_agent_still_knows_what_it_published(node, volume):
    edit_manifest(volume, checksums={})
    overwrite_and_hide(volume)
    node.restart()
    assert node.report().engines[0].problem.reason == "EngineCorrupt"


@pytest.fixture(params=["0.1.0", "0.2.0"])
def stored(request, tmp_path):
    """A cache as an earlier release left it, whose published plan is a hard link to the cached one."""
    order, _ = stored_order(release := STORED / request.param / "onnx")
    cache = RuntimeCache(shutil.copytree(release / "cache", tmp_path / "cache"), 1 << 20)
    volume = tmp_path / "cache/revisions" / order.key[0]
    vacated(volume / PLAN).hardlink_to(cache.engines.get(order.engine_key).files / "model.plan")
    yield cache, order, volume
    cache.published.remove(volume.name)  # pytest cannot remove deep directories


@pytest.mark.parametrize("name", ["no checksums", "figures and keys", "the launcher"])
def test_an_earlier_releases_revision_is_adopted_once(stored, name):
    cache, _, volume = stored
    (manifest,) = cache.published.manifests()
    WRITES[name](volume)
    restarted = RuntimeCache(volume.parents[1], 1 << 20).published
    assert restarted.manifests() == [manifest]
    assert not restarted.is_intact(manifest, "")


@pytest.mark.parametrize("name", sorted(WRITES.keys() - {"the launcher", "figures and keys", "deep directories"}))
def test_what_a_pod_wrote_before_the_upgrade_is_not_adopted(stored, name):
    cache, _, volume = stored
    WRITES[name](volume)
    assert not any(cache.published.is_intact(manifest, "") for manifest in cache.published.manifests())


def test_an_earlier_releases_hard_links_are_cut_before_the_cache_is_used(stored):
    cache, order, volume = stored
    (manifest,) = cache.published.manifests()
    engine = cache.engines.use(order.engine_key, order.owner)
    assert cache.published.is_intact(manifest, "")
    before = contents(engine.files)
    overwrite_and_hide(volume)
    assert contents(engine.files) == before


def test_a_cached_file_that_a_pod_made_huge_is_dropped_unread(stored):
    cache, order, volume = stored
    os.truncate(volume / PLAN, 1 << 42)
    assert cache.engines.use(order.engine_key, order.owner) is None
