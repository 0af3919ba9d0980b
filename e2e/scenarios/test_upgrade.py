"""Upgrading enginefleet itself, and removing it."""

import json
import shutil
from urllib.parse import urlsplit

import numpy as np
import onnx
import pytest

from e2e.clients.load import steady_load
from e2e.cluster.shell import REPOSITORY, CommandError, wait_until
from e2e.disruptions import policies
from e2e.harness.fleet import SYSTEM
from e2e.harness.lab import CACHE, DRAIN_SECONDS, NODES
from e2e.harness.routers import await_pods
from e2e.harness.tokens import opened_by, paths_of, transfer_token
from e2e.harness.watches import keeps_node_labels, keeps_serving
from e2e.models import tiny
from e2e.simulation import gpus
from enginefleet.api.tokens import legacy_token

pytestmark = pytest.mark.long

BEYOND_TODAYS_BOUND = 888888888888


def uninstall(lab):
    # Helm 4's default waiter can miss a foreground deletion, and then fails (helm/helm#31766).
    lab.cluster.helm("uninstall", "enginefleet", "-n", SYSTEM, "--wait=legacy", "--cascade=foreground")


def apply_crds(lab):
    lab.kubectl("apply", "--server-side", "--force-conflicts", "--filename", REPOSITORY / "crds")


@pytest.fixture
def old_lab(lab, earlier_releases, version):
    """With that release's own CRDs, chart and images, on nodes that have seen no other."""
    checkout, old = earlier_releases[version]
    lab.cluster.load_images(*old.all)
    uninstall(lab)
    lab.kubectl("delete", "--filename", REPOSITORY / "crds")
    for node in NODES:
        lab.cluster.node_exec(node, "rm", "-rf", CACHE)
    values = {"operator": {"image": old.operator}, "runtimes": {"default": {"builderImage": old.builder}}}
    router = {} if version == "0.1.0" else {"router": {"image": old.router}}
    lab.install(values | router, chart=checkout / "charts/enginefleet")
    yield lab
    apply_crds(lab)
    lab.install()


def stored(lab):
    """What users wrote, and the weights that it was pinned to."""
    found = json.loads(lab.kubectl("get", "imodel", "-o=json"))["items"]
    return {m["metadata"]["uid"]: (m["metadata"]["generation"], m["status"]["source"]["digest"]) for m in found}


@pytest.mark.parametrize("version", ["0.1.0", "0.2.0"])
def test_an_upgrade_is_a_rollout_that_loses_no_request_and_no_stored_object(old_lab, version):
    lab, has_router = old_lab, version != "0.1.0"
    lab.hardware(one=[gpus.l4()], two=[gpus.l4()], three=[gpus.a100()])
    on_l4 = {"build": {"maxBatchSize": 8}, "acceleratorSelector": {"products": ["L4"]}}
    spec = {"rollout": {"drainSeconds": DRAIN_SECONDS, "progressDeadlineSeconds": BEYOND_TODAYS_BOUND}}
    if has_router:
        np.savez(lab.web.directory / "samples.npz", **tiny.X)
        spec = {
            "rollout": {"drainSeconds": 2 * DRAIN_SECONDS, "minReadySeconds": 2},
            "router": {"enabled": True},
            "validation": {"samplesUri": f"http://models.test:{lab.web.port}/samples.npz"},
        }
    uri = lab.host(tiny.times(2))
    lab.apply("double", storageUri=uri, replicas=2, **on_l4, **spec)
    lab.apply("idle", storageUri=lab.host(tiny.times(3)), replicas=0, **on_l4)
    lab.apply("wrong", storageUri=lab.host(tiny.times(4)), **on_l4 | {"acceleratorSelector": {"products": ["A100"]}})
    old = {name: lab.wait(name, lambda s: s.state == "Ready").serving_revision for name in ("double", "idle", "wrong")}
    lab.wait("double", lambda s: s.history.last_good and s.gpu_classes[0].copies.available == 2)
    lab.infer("double", tiny.X)

    (closing,) = (f for f in json.loads(lab.cli("doctor", "--output=json"))["findings"] if "closes" in f["message"])
    assert closing["evidence"] == [f"{lab.namespace}/{name}" for name in old]

    # The rebuild must use the pinned weights, and on the A100 it fails the gate.
    onnx.save(tiny.times(5), lab.web.directory / urlsplit(uri).path.lstrip("/"))
    lab.change_gpus("three", inference_error=0.5)
    doubtful = lab.pod_names("wrong")

    with (
        steady_load(lab, "double", reconnects=not has_router) as tallies,
        keeps_serving(lab, "double", at_least=1),
        policies.competing_pod(lab, "pending"),
    ):
        with keeps_node_labels(lab):
            apply_crds(lab)
            lab.edit("idle", suspend=True)  # the old operator still works, with all that it reads
            lab.wait("idle", lambda s: s.state == "Suspended")
            lab.edit("idle", suspend=False)
            before = stored(lab)
        lab.install()
        for name in ("double", "idle"):
            lab.wait(name, lambda s, name=name: s.state == "Ready" and s.serving_revision != old[name], 300)
        wait_until("the old Deployment to go", lambda: len(lab.deployments("double")) == 1)
        await_pods(lab, "server", 3)
    for protocol, tally in tallies.items():
        assert tally.failures == [], protocol
        assert set(tally.factors) == {2}, protocol

    paths, legacy = paths_of(lab, "double"), legacy_token(lab.model("double").metadata)
    assert opened_by(lab, "one", paths, legacy) == []
    assert opened_by(lab, "one", paths, transfer_token(lab, "one", "double")) == ["source", "engine"]

    lab.wait_failure("wrong", "AccuracyLoss")
    assert lab.pod_names("wrong") == doubtful
    assert lab.model("wrong").status.serving_revision == old["wrong"]
    assert "An earlier release" in lab.cli("explain", "wrong")
    assert stored(lab) == before
    assert lab.operator_restarts() == 0
    assert has_router or str(BEYOND_TODAYS_BOUND) in lab.kubectl("get", "imodel/double", "-o=json")


def test_models_serve_without_the_chart_and_cleanup_leaves_nothing(lab, reinstall):
    lab.hardware(**{node: [gpus.l4()] for node in NODES})
    lab.serve("double", tiny.times(2))
    lab.wait("double", lambda s: s.state == "Ready" and s.gpu_classes[0].copies.available == 3)

    with pytest.raises(CommandError, match="`helm uninstall` first"):
        lab.cli("cleanup", "--yes")
    uninstall(lab)
    assert lab.infer("double", tiny.X).tolist() == [[2, 4, 6, 8]]

    for node in NODES:
        shutil.copytree(lab.cache(node), lab.cache(node).with_name("retired"))
        for part in ("scratch", "photos"):
            (lab.cache(node).with_name("foreign") / part).mkdir(parents=True, exist_ok=True)
    lab.namespace = SYSTEM
    lab.cli("cleanup", "--yes")
    assert lab.cluster.kubectl("get", "imodel,gpunodes", "-A", "-o=name") == ""
    assert lab.cluster.kubectl("get", "all,pv,pvc,pdb,netpol", "-A", "-l=enginefleet.dev/role", "-o=name") == ""
    for node in NODES:
        assert lab.labels(node) == {}
        assert [path.name for path in lab.cache(node).parent.iterdir()] == ["foreign"]
