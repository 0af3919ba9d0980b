"""A model from its first apply to its deletion."""

import numpy as np
import pytest

from e2e.cluster.base import NodeSpec
from e2e.cluster.shell import CommandError, wait_until
from e2e.harness.fleet import accepts, connect
from e2e.harness.routers import all_pods
from e2e.images import product
from e2e.models import tiny
from e2e.simulation import gpus
from e2e.simulation.bases import NEXT_TENSORRT_VERSION
from enginefleet.kube import kinds

LONGEST_NAME = ".".join(["9" + "m" * 62] * 4)[:253]


def test_one_build_feeds_a_class_and_a_late_node_and_deletion_leaves_nothing(lab):
    lab.hardware(
        one=[gpus.l4().but(build_seconds=3)],
        two=[gpus.l4().but(build_seconds=3)],
        three=[gpus.l4().but(build_seconds=3)],
    )
    uri = lab.host(tiny.times(2, width=512), save_as_external_data=True, location="weights.bin")
    downloads = len(lab.web.requests)
    lab.serve("double", uri, replicas=4)

    status = lab.wait("double", lambda s: any(0 < (c.progress or 0) < 100 for c in s.gpu_classes))
    revision = status.target_revision
    (building,) = (node for node in ("one", "two", "three") if any(e.state == "Building" for e in lab.engines(node)))
    # The fourth replica's placeholder may have come first, and then holds the GPU just as well.
    assert lab.system_pods("holder", building) or lab.system_pods("placeholder", building)
    builder = lab.kube.get(kinds.NODE, "", building)
    assert builder["metadata"]["annotations"]["cluster-autoscaler.kubernetes.io/scale-down-disabled"] == "true"
    lab.wait("double", lambda s: s.available_replicas == 3)
    assert not lab.pods("double", "source")

    lab.cluster.add_node(NodeSpec("late", [gpus.l4()]))
    try:
        lab.wait_ready("double")
        origins = [lab.engines(node)[0].origin for node in ("one", "two", "three", "late")]
        assert sorted(origins) == ["Compiled", "Peer", "Peer", "Peer"]
        assert sorted(r.path.rpartition("/")[2] for r in lab.web.requests[downloads:]) == ["model.onnx", "weights.bin"]
        assert lab.infer("double", tiny.X).tolist() == [[2, 4, 6, 8]]
    finally:
        lab.cluster.remove_node("late")
    wait_until("the GpuNode to follow its Node", lambda: lab.agent("late") is None)

    assert lab.cache("one", "revisions", revision).is_dir()
    lab.kubectl("delete", "imodel", "double")

    def leftovers():
        objects = lab.cluster.kubectl("get", "pods,deploy,svc,pdb,pvc,pv", "-A", "-l=enginefleet.dev/model", "-o=name")
        labels = [key for node in ("one", "two", "three") for key in lab.labels(node) if key.startswith("ready.")]
        files = [
            path
            for node in ("one", "two", "three")
            for path in lab.cache(node).glob("*/*")
            if path.parent.name != "timing"
        ]
        return objects.split() + labels + files

    wait_until("every trace of the model to go", lambda: not leftovers(), 60)
    assert "enginefleet" not in str(
        lab.kube.get(kinds.NODE, "", builder["metadata"]["name"])["metadata"].get("annotations")
    )


@pytest.mark.long
def test_a_deleted_models_pods_do_not_answer_for_the_next_model_of_its_name(lab):
    lab.hardware(one=[gpus.l4(), gpus.l4()])
    lab.serve("again", tiny.times(2), rollout={"drainSeconds": 30})
    lab.wait_ready("again")
    lab.kubectl("delete", "imodel/again")
    lab.serve("again", tiny.times(3))
    lab.wait("again", lambda status: status.target_revision)
    assert len(all_pods(lab, "server")) == 1  # the old one, which drains

    with lab.address("again", "http") as address:
        wait_until("a pod behind the Service", lambda: accepts(address))
        with connect(address, "http", "again") as infer:
            assert infer(tiny.X).as_numpy("y").tolist() == [[3, 6, 9, 12]]
    assert len(all_pods(lab, "server")) == 2
    lab.wait_ready("again")


@pytest.mark.long
def test_several_profiles_batch_tensors_and_the_longest_name(lab):
    lab.hardware(one=[gpus.l4()], two=[gpus.l4()])
    profiles = [
        {"x": {"min": [1, 1], "opt": [4, 4], "max": [8, 4]}},
        {"x": {"min": [1, 5], "opt": [4, 16], "max": [8, 64]}},
    ]
    weight = {"weight": {"min": [1], "opt": [4], "max": [8]}}
    build = {"profiles": [profile | weight for profile in profiles], "scope": "Node"}
    lab.serve(LONGEST_NAME, tiny.scored(), build=build, triton={"warmup": True, "cudaGraphs": True})
    lab.wait(LONGEST_NAME, lambda s: s.available_replicas and s.gpu_classes[0].copies.available == 2)

    for length in (3, 50):  # one for each profile
        inputs = {"x": np.ones((2, length), np.float32), "weight": np.array([[1], [3]], np.int32)}
        assert lab.infer(LONGEST_NAME, inputs, "score").tolist() == [[length], [3 * length]]
    assert [lab.engines(node)[0].origin for node in ("one", "two")] == ["Compiled", "Compiled"]


@pytest.mark.long
def test_the_builder_image_refuses_bindings_of_another_version(shared_lab):
    with pytest.raises(CommandError, match=f"bindings are {NEXT_TENSORRT_VERSION}, but this image's libnvinfer is"):
        product.builder_image(TENSORRT_VERSION=NEXT_TENSORRT_VERSION)
