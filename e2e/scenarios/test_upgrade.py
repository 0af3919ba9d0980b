"""Upgrading enginefleet itself, and removing it."""

import shutil

import pytest

from e2e import models, policies
from e2e.changes import BAD_ENV, harmless_env
from e2e.cluster.shell import REPOSITORY, CommandError, wait_until
from e2e.fleet import SYSTEM, is_ready
from e2e.lab import CACHE, DRAIN_SECONDS, NODES
from e2e.load import steady_load
from e2e.recording import keeps_node_labels, keeps_serving
from e2e.simulation import gpus

pytestmark = pytest.mark.long

BEYOND_TODAYS_BOUND = 888888888888


def uninstall(lab):
    # Helm 4's default waiter can miss a foreground deletion, and then fails (helm/helm#31766).
    lab.cluster.helm("uninstall", "enginefleet", "-n", SYSTEM, "--wait=legacy", "--cascade=foreground")


def apply_crds(lab):
    lab.kubectl("apply", "--server-side", "--force-conflicts", "--filename", REPOSITORY / "crds")


@pytest.fixture
def old_lab(lab, first_release):
    """With 0.1.0's own CRDs, chart and images, on nodes that have seen no other."""
    checkout, old = first_release
    lab.cluster.load_images(*old.all)
    uninstall(lab)
    lab.kubectl("delete", "--filename", REPOSITORY / "crds")
    for node in NODES:
        lab.cluster.node_exec(node, "rm", "-rf", CACHE)
    values = {"operator": {"image": old.operator}, "runtimes": {"default": {"builderImage": old.builder}}}
    lab.install(values, chart=checkout / "charts/enginefleet")
    yield lab
    apply_crds(lab)
    lab.install()


def holding(lab, name):
    label = f"ready.enginefleet.dev/{lab.model(name).status.serving_revision}"
    return [node for node in NODES if label in lab.labels(node)]


def what_runs(lab):
    pods = [(pod["metadata"]["uid"], pod["status"]["containerStatuses"]) for pod in lab.pods("double")]
    plans = [path for node in NODES for path in lab.cache(node, "revisions").rglob("model.plan")]
    files = {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in plans}
    engines = {(node, e.revision, e.state, e.origin) for node in NODES for e in lab.engines(node)}
    return pods, files, engines, lab.deployments("double")


def test_an_upgrade_from_0_1_0_touches_nothing_and_its_models_go_on_to_change(old_lab):
    lab = old_lab
    lab.hardware(**{node: [gpus.l4()] for node in NODES})
    rollout = {"drainSeconds": DRAIN_SECONDS, "progressDeadlineSeconds": BEYOND_TODAYS_BOUND}
    build = {"maxBatchSize": 8}
    lab.apply("double", storageUri=lab.host(models.times(2)), build=build, replicas=3, rollout=rollout)
    lab.apply("idle", storageUri=lab.host(models.times(3)), build=build, replicas=0)  # today, two nodes would hold it
    for name in ("double", "idle"):
        lab.wait(name, lambda s: s.state == "Ready" and s.gpu_classes[0].copies.available == 3)
        wait_until("the labels", lambda name=name: holding(lab, name) == list(NODES))
    lab.infer("double", models.X)

    with steady_load(lab, "double") as tallies, policies.rival(lab, "pending"):
        _upgrade(lab)
        with keeps_serving(lab, "double", at_least=2):
            _change_for_the_first_time(lab)
            _rebuild(lab)
    for protocol, tally in tallies.items():
        assert (tally.failures, set(tally.factors)) == ([], {2}), protocol
    assert lab.operator_restarts() == 0

    assert holding(lab, "idle") == list(NODES)
    lab.edit("idle", build={"maxBatchSize": 4})
    lab.wait_ready("idle")
    wait_until("the changed model to keep to its spare nodes", lambda: len(holding(lab, "idle")) == 2)

    assert str(BEYOND_TODAYS_BOUND) in lab.kubectl("get", "imodel/double", "-o=json")
    lab.kubectl("delete", "imodel/double")
    wait_until("its pods to go", lambda: not lab.pods("double"))


def _upgrade(lab):
    before, certificates = what_runs(lab), {node: lab.agent(node).certificate for node in NODES}
    with keeps_node_labels(lab), keeps_serving(lab, "double", at_least=3):
        apply_crds(lab)
        lab.install()
        wait_until("the new agents", lambda: all(lab.agent(n).certificate != certificates[n] for n in NODES))
        for name in ("double", "idle"):
            lab.edit(name, rollout={"minReadySeconds": 1})  # to see the new operator act
            lab.wait_ready(name)
    assert what_runs(lab) == before
    assert "Ready" in lab.cli("status", "double")


def _change_for_the_first_time(lab):
    """From 0.1.0's Deployment, whose selector matches every release."""
    old = lab.pod_names("double")
    lab.edit("double", env=BAD_ENV)
    lab.wait_failure("double", "DriverNotVisible")
    lab.edit("double", env=harmless_env())
    assert lab.wait_ready("double", 180).available_replicas == 3
    assert not old & lab.pod_names("double")
    wait_until("0.1.0's Deployment to go", lambda: "deployment.apps/double" not in lab.deployments("double"))


def _rebuild(lab):
    old = lab.model("double").status.serving_revision
    lab.kubectl("annotate", "imodel/double", "enginefleet.dev/rebuild=1")
    new = lab.wait("double", lambda s: is_ready(s) and s.serving_revision != old, 180).serving_revision
    assert sorted(lab.engines(node, new)[0].origin for node in NODES) == ["Compiled", "Peer", "Peer"]


def test_models_serve_without_the_chart_and_cleanup_leaves_nothing(lab, reinstall):
    lab.hardware(**{node: [gpus.l4()] for node in NODES})
    lab.serve("double", models.times(2))
    lab.wait("double", lambda s: s.state == "Ready" and s.gpu_classes[0].copies.available == 3)

    with pytest.raises(CommandError, match="`helm uninstall` first"):
        lab.cli("cleanup", "--yes")
    uninstall(lab)
    assert lab.infer("double", models.X).tolist() == [[2, 4, 6, 8]]

    for node in NODES:
        shutil.copytree(lab.cache(node), lab.cache(node).with_name("retired"))
        for part in ("scratch", "photos"):
            (lab.cache(node).with_name("foreign") / part).mkdir(parents=True, exist_ok=True)
    lab.namespace = SYSTEM
    lab.cli("cleanup", "--yes")
    assert lab.cluster.kubectl("get", "imodel,gpunodes", "-A", "-o=name") == ""
    assert lab.cluster.kubectl("get", "all,pv,pvc,pdb", "-A", "-l=enginefleet.dev/role", "-o=name") == ""
    for node in NODES:
        assert lab.labels(node) == {}
        assert [path.name for path in lab.cache(node).parent.iterdir()] == ["foreign"]
