"""After a rollback, the remedy names each annotation once, and for what it does."""

from enginefleet.api.names import REFETCH_ANNOTATION, RETRY_ANNOTATION
from tests.unit.controller.toy.cluster import Cluster, fate
from tests.unit.controller.world import alike


def test_changed_files_need_a_refetch_and_only_the_same_files_a_retry():
    cluster = Cluster(alike(2)).serve(rollout={"progressDeadlineSeconds": 60})
    cluster.edit(**fate("crash"))
    cluster.until(lambda: cluster.status().history.failed_rollout)
    sentences = cluster.status().history.failed_rollout.problem.remedy.split(". ")
    (refetch,), (retry,) = ([s for s in sentences if name in s] for name in (REFETCH_ANNOTATION, RETRY_ANNOTATION))
    assert "change the files" in refetch
    assert "same spec and files" in retry
