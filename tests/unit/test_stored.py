"""What each release left in the API server and on a node still opens, and causes no new work.

The product's own code wrote each directory of tests/stored. A line of text stands in for the graph and the plan.
"""

import json
import shutil
from pathlib import Path

import pytest

from enginefleet.agent.cache import Cache
from enginefleet.agent.inventory import Inventory
from enginefleet.agent.orders import orders_of
from enginefleet.agent.shelf import owner_of
from enginefleet.api.gpunode import GpuNode
from enginefleet.api.model import InferenceModel
from enginefleet.controller.views import GpuNodeView
from enginefleet.engine.task import NETWORK_FILE, Network
from tests.unit.controller.world import L4, World

RELEASES = sorted((Path(__file__).parents[1] / "stored").iterdir())
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def read(release, name):
    return json.loads((release / f"{name}.json").read_text())


@each_release
def test_stored_objects_cause_no_build_and_no_rollout(release):
    model = InferenceModel.model_validate(read(release, "inferencemodel"))
    world = World({"n": [L4]})
    world.model, world.gpu_nodes["n"] = model, GpuNodeView.parse(read(release, "gpunode"))
    world.step()
    world.serve_from("n")
    assert (world.status.state, world.status.history) == ("Ready", model.status.history)
    assert (world.labelled(model.status.serving_revision), world.compilers(), world.object("Pod")) == (["n"], [], None)


@each_release
def test_a_stored_cache_is_kept_whole_and_meets_its_orders(release, tmp_path):
    node = GpuNode.model_validate(read(release, "gpunode"))
    agent = node.status.runtimes["default"]
    (order,) = orders_of(node.spec.revisions, Inventory(driver=agent.driver_version, gpus=agent.gpus), agent.runtime)
    cache = Cache(shutil.copytree(release / "cache", tmp_path / "cache"), 1 << 20)
    cache.sweep(node.spec.revisions, node.spec.retain)

    (manifest,) = cache.published.manifests()
    assert order.is_met_by(manifest)
    assert cache.published.is_whole(manifest, "")
    owner = owner_of(order.assignment.token)
    source, engine = cache.sources.use(order.source_key, owner), cache.engines.use(order.engine_key, owner)
    assert (source.digest, engine.digest) == (order.assignment.revision.source_digest, agent.engines[0].digest)
    assert source.owners == engine.owners == {manifest.owner}
    assert Network.model_validate_json((engine.files / NETWORK_FILE).read_bytes()).inputs
