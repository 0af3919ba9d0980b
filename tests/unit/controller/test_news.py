"""Which changes may wait, to be dealt with together with others."""

import pytest

from enginefleet.kube import kinds
from tests.unit.controller.toy.cluster import NAMESPACE, Cluster
from tests.unit.controller.world import alike


def status(cluster, **fields):
    cluster.api.merge(kinds.INFERENCE_MODEL, NAMESPACE, "m", {"status": fields}, "/status")


def report(cluster, state):
    raw = next(iter(cluster.api.all(kinds.GPU_NODE)))
    (engine,) = raw["status"]["runtimes"]["default"]["engines"]
    patch = {"status": {"runtimes": {"default": {"engines": [engine | {"state": state}]}}}}
    cluster.api.merge(kinds.GPU_NODE, "", raw["metadata"]["name"], patch, "/status")


@pytest.mark.parametrize(
    ("change", "can_wait"),
    [
        (lambda cluster: status(cluster, engines="7/9"), [True]),
        (lambda cluster: status(cluster, history={"previousRevision": "m-other"}), [False]),
        (lambda cluster: cluster.edit(replicas=2), [False]),
        (lambda cluster: [report(cluster, state) for state in ("Fetching", "Verifying", "Ready")], [False, True, True]),
    ],
    ids=["its own counts", "a decision", "an edit", "an engine that is lost and comes back"],
)
def test_only_progress_can_wait(change, can_wait):
    cluster, news = Cluster(alike(3)).serve(placement={"everywhere": True}), []
    cluster.cache.on_change = news.append
    change(cluster)
    assert [touched.is_progress for touched in news if touched.models] == can_wait


def with_a_stale_summary(is_spreading):
    """Returns the cluster, and a function that runs it until the summary is mended and gives the seconds in all."""
    cluster = Cluster(alike(40)).serve(placement={"everywhere": True})
    cluster.run(10)
    cluster.agents.step = lambda: None
    if is_spreading:
        report(cluster, "Fetching")
    name, began = list(cluster.api.all(kinds.GPU_NODE))[-1]["metadata"]["name"], cluster.api.now
    cluster.settle()
    cluster.api.merge(kinds.GPU_NODE, "", name, {"status": {"summary": {"engines": "0/0"}}}, "/status")

    def seconds_to_mend():
        cluster.until(lambda: cluster.api.get(kinds.GPU_NODE, "", name)["status"]["summary"]["engines"] == "1/1")
        return cluster.api.now - began

    return cluster, seconds_to_mend


@pytest.mark.parametrize(("is_spreading", "seconds"), [(False, 1), (True, 9)])
def test_a_summary_gives_way_to_a_model_that_is_spreading(is_spreading, seconds):
    _, seconds_to_mend = with_a_stale_summary(is_spreading)
    assert seconds_to_mend() == seconds


def test_a_summary_waits_no_longer_than_the_spreading_lasts():
    cluster, seconds_to_mend = with_a_stale_summary(is_spreading=True)
    cluster.run(3)
    report(cluster, "Ready")
    assert seconds_to_mend() <= 4
