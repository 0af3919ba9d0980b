"""If a pinned value here changes, upgrading the operator rebuilds engines or restarts pods in every cluster."""

import json
from pathlib import Path

import pytest

from enginefleet.controller.manifests.serving import pod_template
from tests.unit.controller.world import World

GOLDEN = json.loads(Path(__file__).with_name("golden.json").read_text())


def identity(world):
    release = world.plan.placements[0].release
    return {
        "sourceKey": release.revision.source_key("team"),
        "engineKey": release.revision.engine_key("team", "a100-sm80"),
        "revision": release.revision.name,
        "release": release.id,
        "podTemplate": pod_template(world.model, release),
    }


@pytest.mark.parametrize("case", GOLDEN)
def test_hashes_and_pod_templates_stay_as_they_are(case):
    assert identity(World(**GOLDEN[case]["given"])) == GOLDEN[case]["expected"]


@pytest.mark.parametrize(
    ("edit", "changed"),
    [
        ({"replicas": 9, "build": {"timeoutSeconds": 9, "shareGpu": False, "scope": "Node"}}, []),
        ({"storageUri": "s3://same/bytes.onnx", "rollout": {"allowDowntime": True}}, []),
        ({"env": [{"name": "A"}]}, ["release", "podTemplate"]),
        ({"triton": {"warmup": True}}, ["revision", "release", "podTemplate"]),
        ({"validation": {"maxRelativeError": 0.5}}, ["revision", "release", "podTemplate"]),
        ({"build": {"precision": "fp16"}}, ["engineKey", "revision", "release", "podTemplate"]),
    ],
)
def test_what_each_edit_costs(edit, changed):
    before, after = identity(World()), identity(World(**edit))
    assert [key for key in before if before[key] != after[key]] == changed
