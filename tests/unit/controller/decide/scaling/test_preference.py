from enginefleet.kube import kinds
from tests.unit.controller.decide.scaling.fleet import A100, GPUS, H100, L4, fleet
from tests.unit.controller.toy.cluster import fate


def preferring(cluster, *classes, **spec):
    cluster.serve(acceleratorSelector={"preferredClasses": list(classes)}, **spec).run(200)
    return cluster


def test_a_pod_returns_to_its_preferred_gpu_after_a_rollout():
    cluster = preferring(fleet(l4=1, a100=1), L4)
    before = cluster.serving()
    cluster.edit(**fate("fine"))
    cluster.run(200)
    assert cluster.classes_serving() == {L4: 1}
    assert not before & cluster.serving()
    assert cluster.fewest_serving["m"] == 1
    assert cluster.status().state == "Ready"


def test_a_scale_down_keeps_the_preferred_gpus():
    cluster = preferring(fleet(a100=2, h100=1, l4=1), L4, H100, replicas=4)
    before = cluster.serving()
    cluster.edit(replicas=2)
    cluster.run(1)
    assert cluster.classes_serving() == {L4: 1, H100: 1}
    assert cluster.serving() < before


def test_a_pod_moves_when_another_team_frees_a_preferred_gpu():
    cluster = fleet(l4=1, a100=1)
    rival = cluster.add_rival()
    cluster.settle()
    assert preferring(cluster, L4).classes_serving() == {A100: 1}
    cluster.api.remove(kinds.POD, cluster.api.get(kinds.POD, "rival", rival["metadata"]["name"]))
    cluster.run(60)
    assert cluster.classes_serving() == {L4: 1}
    assert cluster.events("Moved") == [f"a preferred GPU is free: from 1 on {A100} to 1 on {L4}"]


def test_a_pod_whose_preferred_node_is_lost_runs_elsewhere():
    cluster = preferring(fleet(a100=1, l4=1), L4)
    cluster.remove_node("l4")
    cluster.run(10)
    assert cluster.classes_serving() == {A100: 1}


def test_no_move_is_tried_without_quota_for_it():
    cluster = fleet(a100=1)
    cluster.set_quota(1)
    preferring(cluster, L4).add_node("l4", [GPUS["l4"]])
    cluster.run(100)
    assert not cluster.events("Moved")
    assert cluster.status().state == "Ready"
