"""Upgrading enginefleet itself, and removing it."""

import pytest

from e2e import models
from e2e.cluster import image_builder
from e2e.cluster.shell import REPOSITORY, CommandError, digest
from e2e.fleet import SYSTEM
from e2e.lab import NODES
from e2e.simulation import gpus

pytestmark = pytest.mark.long


def next_release(image):
    dockerfile = f"FROM {image}\nENV RELEASE=next\n"
    return image_builder.ensure_from("next-release", digest(dockerfile), dockerfile, lambda _: None)


def test_an_upgrade_touches_no_engine_or_pod_and_cleanup_leaves_nothing(lab, reinstall):
    lab.hardware(one=[gpus.l4()], two=[gpus.l4()], three=[gpus.l4()])
    lab.serve("double", models.times(2))
    lab.wait("double", lambda s: s.state == "Ready" and s.gpu_classes[0].copies.available == 3)

    def running():
        pods = [(pod["metadata"]["uid"], pod["status"]["containerStatuses"]) for pod in lab.pods("double")]
        return pods, [lab.engines(node) for node in NODES], lab.model("double").status.history

    before, certificate = running(), lab.agent("one").certificate
    operator, builder = next_release(lab.images.operator), next_release(lab.images.builder)
    lab.cluster.load_images(operator, builder)
    lab.kubectl("apply", "--server-side", "--force-conflicts", "--filename", REPOSITORY / "crds")
    reinstall({"operator": {"image": operator}, "runtimes": {"default": {"builderImage": builder}}})
    lab.edit("double", rollout={"progressDeadlineSeconds": 601})  # to see the new operator act
    lab.wait_ready("double")
    assert lab.agent("one").certificate != certificate
    assert running() == before

    with pytest.raises(CommandError, match="`helm uninstall` first"):
        lab.cli("cleanup", "--yes")
    lab.cluster.helm("uninstall", "enginefleet", "-n", SYSTEM, "--wait", "--cascade=foreground")
    assert lab.infer("double", models.X).tolist() == [[2, 4, 6, 8]]  # serving needs neither operator nor agent

    lab.namespace = SYSTEM
    lab.cli("cleanup", "--yes")
    assert lab.cluster.kubectl("get", "imodel,gpunodes", "-A", "-o=name") == ""
    assert lab.cluster.kubectl("get", "all,pv,pvc,pdb", "-A", "-l=enginefleet.dev/role", "-o=name") == ""
    for node in NODES:
        assert lab.labels(node) == {}
        assert [path.name for path in lab.cache(node).parent.iterdir()] == []
