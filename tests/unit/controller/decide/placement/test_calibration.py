"""`precision: int8` in the toy cluster."""

from enginefleet.api.names import RETRY_ANNOTATION
from enginefleet.kube import kinds
from tests.unit.controller.toy.agents import WRONG_ANSWERS
from tests.unit.controller.toy.cluster import Cluster
from tests.unit.controller.world import A100, L4

INT8 = {"build": {"precision": "int8"}, "validation": {"samplesUri": "https://models.test/samples.npz"}}


def test_one_node_calibrates_for_all_classes_and_for_those_that_come_later():
    cluster = Cluster({"a": [A100], "b": [A100], "c": [A100]})
    cluster.edit(replicas=2, **INT8)
    cluster.until(lambda: (waiting := cluster.status().waiting) and waiting.reason == "WaitingForCalibration", 4)
    assert not cluster.agents.compiled
    cluster.serve()
    cluster.restart_operator()
    cluster.add_node("d", [L4])
    cluster.until(lambda: "d" in cluster.holding())
    assert (len(cluster.agents.tuning.calibrated), cluster.status().tuning) == (1, None)


def test_another_node_takes_over_from_one_that_goes():
    cluster = Cluster({"a": [A100], "b": [L4]})
    cluster.edit(**INT8)
    cluster.until(lambda: cluster.agents.tuning.calibrated)
    cluster.remove_node(cluster.agents.tuning.calibrated[0])
    assert sorted(cluster.serve().agents.tuning.calibrated) == ["a", "b"]


def test_new_limits_or_samples_calibrate_again_and_other_edits_do_not():
    cluster = Cluster({"a": [L4, L4]}).serve(**INT8)
    cluster.serve(triton={"instanceCount": 2}, build={"optimizationLevel": 5})
    assert len(cluster.agents.tuning.calibrated) == 1
    cluster.edit(validation={"minCosine": 0.9})
    cluster.run(120)
    cluster.origin.put("https://models.test/others.npz", "others")
    cluster.edit(validation={"samplesUri": "https://models.test/others.npz"})
    cluster.run(120)
    assert (len(cluster.agents.tuning.calibrated), cluster.status().state) == (3, "Ready")


def test_a_refused_precision_fails_the_build_and_the_old_release_serves_on():
    cluster = Cluster({"a": [L4, L4]}).serve()
    cluster.agents.tuning.recipe = {"problem": WRONG_ANSWERS}
    cluster.edit(**INT8)
    cluster.run(600)
    assert (cluster.reason(), cluster.fewest_serving["m"], cluster.agents.tuning.calibrated) == (
        "AccuracyLoss",
        1,
        ["a"],
    )
    cluster.agents.tuning.recipe = {"ranges": [2.0]}
    cluster.edit(annotations={RETRY_ANNOTATION: "1"})
    cluster.run(60)
    assert cluster.agents.tuning.calibrated == ["a", "a"]


def test_a_canarys_comparison_gets_the_recipes_of_both_releases():
    cluster = Cluster({"a": [L4, L4]}).serve(**INT8)
    cluster.agents.difference, cluster.agents.tuning.recipe = None, {"ranges": [2.0]}
    cluster.edit(canaryTrafficPercent=10, validation={"minCosine": 0.9})
    cluster.until(lambda: cluster.agents.compared)
    (job,) = (job for job in cluster.api.get(kinds.GPU_NODE, "", "a")["spec"]["revisions"] if "comparison" in job)
    recipes = [side["calibration"]["recipes"]["int8"]["ranges"] for side in (job, job["comparison"])]
    assert recipes == [[2.0], [1.5]]
