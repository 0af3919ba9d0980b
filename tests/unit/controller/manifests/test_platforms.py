"""What other controllers of a real cluster need of our pods."""

import pytest

from enginefleet.kube import kinds
from tests.unit.controller.toy.cluster import NAMESPACE, Cluster, fate
from tests.unit.controller.world import A100, L4, SETTINGS, World, alike, serving

SAFE_TO_EVICT = "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes"


def empty_dirs(pod):
    return [volume["name"] for volume in pod["spec"].get("volumes", []) if "emptyDir" in volume]


def reserve(cluster, node):
    reservation = {"resource": "nvidia.com/gpu", "count": 1}
    cluster.api.merge(kinds.GPU_NODE, "", node, {"status": {"runtimes": {"default": {"reservation": reservation}}}})
    cluster.run(2)


def test_cluster_autoscaler_may_drop_every_local_volume():
    pod = serving(alike(1), ["n000"]).deployment()["spec"]["template"]
    assert pod["metadata"]["annotations"][SAFE_TO_EVICT].split(",") == empty_dirs(pod) == ["shm", "tmp"]


def test_under_mps_the_device_plugins_shm_stays_in_sight():
    (pod,) = Cluster(alike(1), SETTINGS.replace(mps=True)).serve().pods()
    assert [mount["mountPath"] for mount in pod["spec"]["containers"][0]["volumeMounts"]] == ["/engines", "/tmp"]


def test_no_gpu_pod_stops_a_driver_upgrade_or_names_a_user_where_the_chart_says_so():
    settings = SETTINGS.replace(assigned_user_ids=True, serving=SETTINGS.serving.replace(empty_dirs=False))
    cluster = Cluster(alike(2), settings).serve()
    reserve(cluster, "n001")
    cluster.edit("other", acceleratorSelector={"products": ["H100"]})
    cluster.run(1)
    (source,) = cluster.pods("other", "source")
    cluster.run(10)
    pods = {pod["metadata"]["labels"]["enginefleet.dev/role"]: pod for pod in [source, *cluster.api.all(kinds.POD)]}
    for role in ("server", "holder", "placeholder", "source"):
        assert pods[role]["spec"]["securityContext"].keys() == {"runAsNonRoot", "seccompProfile"}
    assert [empty_dirs(pods[role]) for role in ("server", "holder", "placeholder")] == [[], [], []]
    assert [owner["controller"] for owner in pods["holder"]["metadata"]["ownerReferences"]] == [True]


def test_a_handovers_holder_has_a_controller_and_still_goes():
    cluster, owners = Cluster(alike(2)), []
    cluster.set_quota(2)
    cluster.serve(replicas=2)
    cluster.after_each_change = lambda: owners.extend(
        pod["metadata"]["ownerReferences"][0]["kind"] for pod in cluster.pods(role="holder")
    )
    cluster.serve(**fate("fine"))
    cluster.run(100)
    assert set(owners) == {"GpuNode"}
    assert cluster.pods(role="holder") == []


def test_a_meshs_sidecar_starts_before_the_fetch_and_leaves_the_offer_alone():
    ports, native = "traffic.sidecar.istio.io/excludeInboundPorts", "sidecar.istio.io/nativeSidecar"
    world = World(pinned=False, podAnnotations={ports: "8002"}, podLabels={"sidecar.istio.io/inject": "true"})
    annotations = world.object("Pod")["metadata"]["annotations"]
    assert annotations[ports] == "8002,8443"
    assert annotations[native] == "true"
    source = world.settings.source.replace(pod_labels={"sidecar.istio.io/inject": "false"})
    world.settings = world.settings.replace(source=source)
    world.step()
    assert world.object("Pod")["metadata"]["labels"]["sidecar.istio.io/inject"] == "false"


def add_karpenter_node(cluster, name, gpus=(A100,)):
    cluster.add_node(name, gpus)
    cluster.api.merge(kinds.NODE, "", name, {"metadata": {"labels": {"karpenter.sh/nodepool": "gpus"}}})


def report_drift(cluster, pod):
    message = f"Not all pods would schedule, {NAMESPACE}/{pod} => incompatible requirements"
    event = {"metadata": {"namespace": "default", "name": "drift"}, "message": message}
    cluster.api.put(kinds.EVENT, event | {"reason": "DisruptionBlocked", "lastTimestamp": cluster.api.stamp()})


def is_guarded(cluster, node):
    return "karpenter.sh/do-not-disrupt" in cluster.api.get(kinds.NODE, "", node)["metadata"].get("annotations", {})


@pytest.mark.parametrize("placement", [{"spareNodes": 0}, {"everywhere": True}])
def test_a_node_that_karpenter_would_replace_gets_a_successor_with_the_engine(placement):
    cluster = Cluster()
    add_karpenter_node(cluster, "old")
    (pod,) = cluster.serve(placement=placement).serving()
    report_drift(cluster, f"{pod}-of-another")
    cluster.run(130)
    assert cluster.status().placeholders == 0
    report_drift(cluster, pod)
    cluster.run(130)
    assert cluster.status().placeholders == 1

    add_karpenter_node(cluster, "new")
    cluster.run(60)
    assert cluster.holding() == {"old", "new"}
    assert cluster.status().placeholders == 0
    assert not is_guarded(cluster, "old")
    assert is_guarded(cluster, "new")
    cluster.remove_node("old")
    cluster.run(10)
    assert len(cluster.serving()) == 1
    assert not is_guarded(cluster, "new")
    assert cluster.status().placeholders == 0


def test_room_is_made_for_every_model_on_the_node_until_karpenter_stops_asking():
    cluster = Cluster()
    add_karpenter_node(cluster, "old", [A100, A100])
    (pod,) = cluster.serve("other").serve().serving()
    report_drift(cluster, pod)
    add_karpenter_node(cluster, "new")
    cluster.run(130)
    assert cluster.status().placeholders == 1
    cluster.run(900)
    assert cluster.status().placeholders == 0
    assert not is_guarded(cluster, "new")


@pytest.mark.parametrize("gpus", [[L4], []])
def test_placeholders_name_a_node_only_while_nothing_else_keeps_them_off_it(gpus):
    cluster = Cluster(alike(1))
    cluster.edit(acceleratorSelector={"products": ["H100"]})
    cluster.run(10)
    cluster.add_node("wrong", gpus)
    cluster.api.change(kinds.POD, cluster.pods(role="placeholder")[0], {"spec": {"nodeName": "wrong"}})
    cluster.run(1000)
    assert cluster.status().history.misplaced.nodes == ["wrong"]
    assert ("matchFields" in str(cluster.api.all(kinds.DEPLOYMENT))) == (not gpus)
    cluster.remove_node("wrong")
    cluster.run(20)
    assert cluster.status().placeholders == 1
    assert "matchFields" not in str(cluster.api.all(kinds.DEPLOYMENT))
