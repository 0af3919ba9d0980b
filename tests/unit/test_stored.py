"""What each release left in the API server and on a node still opens, and serves until it is rebuilt.

`e2e/record_stored.py` recorded each directory of tests/stored from the simulated cluster.
"""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from enginefleet.agent.assigned import assigned_engines
from enginefleet.agent.cache.runtime_cache import RuntimeCache
from enginefleet.agent.cache.tokens import AssignedTokens
from enginefleet.agent.gpus.inventory import Inventory
from enginefleet.api.gpunode import PROTOCOL_VERSION, GpuNode, GpuNodeSpec
from enginefleet.api.model import InferenceModel
from enginefleet.api.spec.build import QUANTIZED
from enginefleet.api.tokens import legacy_token, owner_of
from enginefleet.controller.decide.releases.rollback import previous_release, rolled_back
from enginefleet.controller.views import GpuNodeView
from enginefleet.engine.task import BUILT_FILE, DECISIONS_FILE, BuildDecisions, BuildResult
from enginefleet.transfer.server import UnknownTokenError
from tests.unit.controller.world import L4, World

STORED = Path(__file__).parents[1] / "stored"
each_release, each_release_before_random_tokens = (
    pytest.mark.parametrize("release", sorted(STORED.glob(pattern)), ids=lambda path: str(path.relative_to(STORED)))
    for pattern in ("*/*", "0.[12].0/*")
)


def read(release, name):
    return json.loads((release / f"{name}.json").read_text())


def stored_order(release):
    node = GpuNode.model_validate(read(release, "gpunode"))
    agent = node.status.runtimes["default"]
    (order,) = assigned_engines(
        node.spec.revisions, Inventory(driver=agent.driver_version, gpus=agent.gpus), agent.runtime
    )
    return order, agent.engines[0]


def stored_model(release):
    return InferenceModel.model_validate(read(release, "inferencemodel"))


def upgraded_operator(release):
    """A world with the stored objects and their pod, whose agent is yet to be upgraded."""
    gpu_node = GpuNodeView.parse(read(release, "gpunode"))
    world = World({"one": [L4] * len(gpu_node.agents["default"].gpus)})
    world.settings = world.settings.replace(runtimes={"default": gpu_node.agents["default"].runtime})
    world.nodes["one"] = replace(world.nodes["one"], uid=gpu_node.owner_uid)
    world.model, world.gpu_nodes["one"] = stored_model(release), gpu_node
    world.step()
    world.serve_from("one")
    return world


@each_release
def test_stored_objects_keep_serving_and_outdated_ones_are_rebuilt_from_the_pinned_source(release):
    world, stored = upgraded_operator(release), stored_model(release).status.history.deployed
    assert world.status.history.deployed == stored
    assert world.status.available_replicas == 1
    assert world.labelled(stored.revision.name) == ["one"]
    assert world.compilers() == []

    world.change_agent("one", protocol_version=PROTOCOL_VERSION)
    world.step()
    target = world.plan.placements[0].release.revision
    assert target.source_digest == stored.revision.source_digest
    assert target.is_outdated is False
    assert (target != stored.revision) == stored.revision.is_outdated
    assert world.labelled(stored.revision.name) == ["one"]
    assert world.compilers() == (["one"] if stored.revision.is_outdated else [])
    assert world.object("Pod") is None


@each_release
def test_stored_releases_stay_listed_and_no_search_or_calibration_is_repeated(release):
    world, before = upgraded_operator(release), stored_model(release).status
    world.change_agent("one", protocol_version=PROTOCOL_VERSION)
    world.step()
    assert {record.name for record in world.status.releases} >= {
        before.history.deployed.name,
        *(record.name for record in before.releases),
    }
    if not before.history.deployed.revision.is_outdated:
        assert world.status.history.calibrations == before.history.calibrations
        assert [(r.state, r.setting, r.progress) for r in world.status.tuning or []] == [
            (r.state, r.setting, r.progress) for r in before.tuning or []
        ]
        assert (world.assignment("one").calibrate, world.assignment("one").searches) == ("", [])


@each_release
def test_a_rollback_to_a_stored_release_asks_for_its_files_without_a_download(release):
    world = upgraded_operator(release)
    specs = world.status.history.release_specs
    record = previous_release(world.model, stored_model(release).status.releases, specs)
    assert bool(record) == (release.name == "int8")
    if record:
        world.model = rolled_back(world.model, record, specs[record.name])
        world.step()
        target = world.plan.placements[0].release.revision
        assert (target.source_digest, target.engine.precision) == (record.digest, None)
        assert world.object("Pod") is None


@each_release
def test_a_stored_cache_is_kept_whole_and_meets_its_orders(release, tmp_path):
    order, report = stored_order(release)
    cache = RuntimeCache(shutil.copytree(release / "cache", tmp_path / "cache"), 1 << 20)
    retained = GpuNode.model_validate(read(release, "gpunode")).spec.retain
    cache.sweep([order.assignment], retained)

    manifests = {manifest.revision: manifest for manifest in cache.published.manifests()}
    assert manifests.keys() == {order.key[0], *retained}
    assert all(cache.published.is_intact(manifest, "") for manifest in manifests.values())
    assert order.is_met_by(manifest := manifests[order.key[0]])
    owner = order.owner
    assert cache.sources.use(order.source_key, owner)
    assert cache.engines.use(order.engine_key, owner)
    source, engine = cache.sources.get(order.source_key), cache.engines.get(order.engine_key)
    assert source.digest == order.assignment.revision.source_digest
    assert engine.digest == report.digest
    assert source.owners == {manifest.owner} <= engine.owners
    assert (
        BuildResult.model_validate_json((engine.files / BUILT_FILE).read_bytes()).build_seconds == report.build_seconds
    )
    if not order.revision.is_outdated:  # a node verifies such an engine again, by what its build decided
        for path in engine.files.rglob(DECISIONS_FILE):
            decisions = BuildDecisions.model_validate_json(path.read_bytes())
            assert any(decisions.ranges) == (order.revision.engine.precision in QUANTIZED)


@each_release_before_random_tokens
def test_a_stored_cache_keeps_its_owner_and_opens_to_the_new_token_alone(release, tmp_path):
    order, _ = stored_order(release)
    metadata, stored = stored_model(release).metadata, order.assignment
    assert stored.token == legacy_token(metadata)
    jobs = [stored]
    tokens = AssignedTokens(lambda: GpuNodeSpec(revisions=jobs))
    cache = RuntimeCache(shutil.copytree(release / "cache", tmp_path / "cache"), 1 << 20, tokens)
    paths = (f"/sources/{order.source_key}", f"/engines/{order.engine_key}")
    for job in (stored, stored.replace(token="random", owner=owner_of(legacy_token(metadata)))):
        jobs[0] = job
        cache.sweep(jobs, [])
        for path in (*paths, f"/logs/{order.key[0]}/{order.gpu_class}"):
            with pytest.raises(UnknownTokenError):
                cache.shared_with(path, stored.token)
    assert all(cache.shared_with(path, "random").is_dir() for path in paths)
