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
from enginefleet.api.tokens import legacy_token, owner_of
from enginefleet.controller.views import GpuNodeView
from enginefleet.engine.task import BUILT_FILE, BuildResult
from enginefleet.transfer.server import UnknownTokenError
from tests.unit.controller.world import L4, World

STORED = Path(__file__).parents[1] / "stored"
each_release = pytest.mark.parametrize(
    "release", sorted(STORED.glob("*/*")), ids=lambda path: str(path.relative_to(STORED))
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


@each_release
def test_stored_objects_keep_serving_and_are_rebuilt_from_the_pinned_source(release):
    model = InferenceModel.model_validate(read(release, "inferencemodel"))
    gpu_node = GpuNodeView.parse(read(release, "gpunode"))
    world = World({"one": [L4]})
    world.settings = world.settings.replace(runtimes={"default": gpu_node.agents["default"].runtime})
    world.nodes["one"] = replace(world.nodes["one"], uid=gpu_node.owner_uid)
    world.model, world.gpu_nodes["one"] = model, gpu_node
    world.step()
    world.serve_from("one")
    stored = model.status.history.deployed
    assert world.status.history.deployed == stored
    assert world.status.available_replicas == 1
    assert world.labelled(stored.revision.name) == ["one"]
    assert world.compilers() == []

    world.change_agent("one", protocol_version=PROTOCOL_VERSION)
    world.step()
    rebuilt = world.plan.placements[0].release.revision
    assert rebuilt.source_digest == stored.revision.source_digest
    assert rebuilt.is_outdated is False
    assert world.labelled(stored.revision.name) == ["one"]
    assert world.compilers() == ["one"]
    assert world.object("Pod") is None


@each_release
def test_a_stored_cache_is_kept_whole_and_meets_its_orders(release, tmp_path):
    order, report = stored_order(release)
    cache = RuntimeCache(shutil.copytree(release / "cache", tmp_path / "cache"), 1 << 20)
    cache.sweep([order.assignment], [])

    (manifest,) = cache.published.manifests()
    assert order.is_met_by(manifest)
    assert cache.published.is_intact(manifest, "")
    owner = order.owner
    assert cache.sources.use(order.source_key, owner)
    assert cache.engines.use(order.engine_key, owner)
    source, engine = cache.sources.get(order.source_key), cache.engines.get(order.engine_key)
    assert source.digest == order.assignment.revision.source_digest
    assert engine.digest == report.digest
    assert source.owners == engine.owners == {manifest.owner}
    assert (
        BuildResult.model_validate_json((engine.files / BUILT_FILE).read_bytes()).build_seconds == report.build_seconds
    )


@each_release
def test_a_stored_cache_keeps_its_owner_and_opens_to_the_new_token_alone(release, tmp_path):
    order, _ = stored_order(release)
    metadata, stored = InferenceModel.model_validate(read(release, "inferencemodel")).metadata, order.assignment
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
