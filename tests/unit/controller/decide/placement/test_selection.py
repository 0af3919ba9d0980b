"""Which nodes hold a release, and that a model's cost does not grow with the fleet."""

import pytest

from enginefleet.controller.decide.placement import selection
from enginefleet.controller.snapshot import ModelKey
from enginefleet.kube import kinds
from tests.unit.controller.toy.cluster import Cluster, fate
from tests.unit.controller.world import A100, L4, TOO_OLD, alike


def mixed(count):
    return {f"{letter}{index:02}": [gpu] for letter, gpu in (("a", A100), ("l", L4)) for index in range(count)}


def nodes_with_pods(cluster, name="m"):
    return {pod["spec"]["nodeName"] for pod in cluster.pods(name)}


@pytest.mark.parametrize(("placement", "spares"), [({}, 2), ({"spareNodes": 1}, 1), ({"spareNodes": 0}, 0)])
def test_the_nodes_with_pods_hold_a_revision_and_some_spares_of_each_class(placement, spares):
    cluster = Cluster(mixed(8)).serve(replicas=5, placement=placement)
    assert sorted(node[0] for node in cluster.holding() - nodes_with_pods(cluster)) == ["a"] * spares + ["l"] * spares
    cluster.edit(replicas=1)
    cluster.run(10)
    assert len(cluster.holding()) == 1 + 2 * spares


def test_everywhere_takes_in_nodes_that_join():
    cluster = Cluster(mixed(4)).serve(placement={"everywhere": True})
    cluster.add_node("late", [A100])
    cluster.run(10)
    assert len(cluster.holding()) == 9


def test_a_class_that_joins_is_built_ahead_of_need():
    cluster = Cluster(alike(4)).serve()
    cluster.add_node("late", [L4])
    cluster.run(10)
    assert "late" in cluster.holding()


def test_spares_are_chosen_for_free_gpus_and_then_kept():
    cluster = Cluster(alike(9))
    rivals = [cluster.add_rival() for _ in range(6)]
    cluster.run(1)
    held = cluster.serve().holding()
    assert held == {"n006", "n007", "n008"}
    for rival in rivals:
        cluster.api.remove(kinds.POD, rival)
    cluster.restart_operator()
    cluster.run(100)
    assert cluster.holding() == held


def test_pods_that_cannot_be_placed_widen_the_set_at_once():
    cluster = Cluster(alike(10)).serve()
    cluster.edit(replicas=9)
    cluster.until(lambda: len(cluster.serving()) == 9, 12)


def test_the_set_widens_past_nodes_whose_free_gpus_are_of_no_use():
    cluster = Cluster()
    for index in range(8):
        cluster.add_node(f"n{index}", [A100], memory="64Gi" if index == 5 else "1Gi")
    cluster.edit(resources={"requests": {"memory": "2Gi"}}, placement={"spareNodes": 0})
    cluster.until(cluster.serving, 60)


def test_a_preferred_class_is_filled_first_however_few_spares_it_has():
    cluster = Cluster(mixed(6))
    cluster.edit(replicas=5, acceleratorSelector={"preferredClasses": ["l4-sm89"]})
    cluster.run(4)
    assert sum(node[0] == "l" for node in cluster.cache.index.plans[ModelKey("team", "m")].requirements) == 5


def test_neither_an_edit_nor_another_models_pods_cost_more_in_a_larger_fleet(monkeypatch):
    def cost(count):
        cluster = Cluster(mixed(count) | {f"old{index}": [TOO_OLD] for index in range(count)})
        cluster.serve("other", "theirs")
        cluster.serve()
        examined, examine = set(), selection.eligible_node
        with monkeypatch.context() as patch:
            patch.setattr(
                selection,
                "eligible_node",
                lambda fleet, name, *rest: examined.add(name) or examine(fleet, name, *rest),
            )
            cluster.reconciles.clear()
            cluster.edit(**fate("fine"))
            cluster.run(60)
        return len(examined), cluster.reconciles[ModelKey("theirs", "other")]

    (few, _), (many, others) = cost(6), cost(30)
    assert many <= few + 2
    assert others == 0


def test_nothing_is_planned_at_rest():
    cluster = Cluster(mixed(3)).serve()
    cluster.reconciles.clear()
    cluster.run(3600)
    assert cluster.reconciles == {}
