"""When a source pod runs, and what its failures lead to."""

import json
from dataclasses import replace

import pytest

from enginefleet.api.names import REFETCH_ANNOTATION, RETRY_ANNOTATION
from enginefleet.api.problem import Stage
from enginefleet.api.schema import Metadata
from enginefleet.api.source.fetch import FetchProgress
from enginefleet.api.termination import TerminationMessage
from enginefleet.controller.decide.model import plan_model
from enginefleet.controller.lookups import ProgressAt
from enginefleet.controller.views import Pod
from enginefleet.diagnosis import Reason
from tests.unit.controller.world import A100, DIGEST, L4, World, alike, serving


def run_source_pod(world, **fields):
    metadata = world.object("Pod")["metadata"]
    world.pods.append(
        Pod(
            Metadata(
                name=metadata["name"], namespace="team", labels=metadata["labels"], annotations=metadata["annotations"]
            ),
            **fields,
        )
    )
    world.step()


def fetch(world, digest, **fields):
    result = {"digest": digest, "version": "v7", "sizeBytes": 9, "certificate": "c"} | fields
    run_source_pod(world, ip="10.0.0.9", init_result=json.dumps(result))


def failing(reason):
    words = TerminationMessage(stage=Stage.FETCH, reason=reason, message="in words that no rule knows")
    return {"termination_message": words, "complaints": ("Error: exit code 1",)}


def request_of(world):
    return json.loads(world.object("Pod")["spec"]["initContainers"][0]["env"][-1]["value"])


def test_a_source_is_pinned_once_and_fetched_again_by_its_pin():
    world = World(alike(1), pinned=False)
    assert world.verdict == ("Fetching", "Reconciling", "Fetching")
    assert request_of(world)["digest"] is None
    fetch(world, DIGEST)
    assert [offer.url for offer in world.assignment("n000").sources] == ["https://10.0.0.9:8443/source"]
    world.report("n000")
    assert world.object("Pod") is None

    world.pods, world.nodes = [], {}
    world.add_node("fresh", world.agent("n000").gpus)
    world.step()
    assert request_of(world)["digest"] == DIGEST
    assert request_of(world)["version"] == "v7"


@pytest.mark.parametrize(("digest", "is_new"), [(DIGEST, False), ("f" * 64, True)])
def test_a_refetch_makes_a_revision_only_of_new_bytes(digest, is_new):
    world = serving(alike(1), ["n000"])
    before = world.status.serving_revision
    world.annotate(REFETCH_ANNOTATION, "1")
    assert request_of(world)["digest"] is None
    assert world.labelled(before) == ["n000"]
    fetch(world, digest)
    assert (world.status.target_revision != before) == is_new
    assert world.status.serving_revision == before


def test_a_broken_file_stalls_until_a_retry_and_scaling_is_none():
    world = World(alike(1), pinned=False)
    run_source_pod(world, **failing(Reason.GIT_LFS_POINTER))
    world.pods = []
    world.edit(replicas=5)
    assert world.verdict == ("Failed", "Stalled", "GitLFSPointer")
    assert world.object("Pod") is None
    world.annotate(RETRY_ANNOTATION, "1")
    assert world.verdict[0] == "Fetching"
    assert world.object("Pod")


def test_a_lost_download_leaves_the_retry_to_the_kubelet():
    world = World(alike(1), pinned=False)
    run_source_pod(world, **failing(Reason.SOURCE_UNAVAILABLE))
    assert world.verdict[1:] == ("Reconciling", "SourceUnavailable")
    assert world.object("Pod")


def test_a_profile_that_does_not_fit_is_found_before_any_gpu_is_used():
    world = World(alike(1), pinned=False, build={"profiles": [{"ids": {"min": [1], "opt": [1], "max": [1]}}]})
    fetch(world, DIGEST, inputs=[{"name": "ids", "datatype": "INT64", "shape": [-1, -1]}])
    assert world.verdict[:2] == ("Failed", "Stalled")
    assert world.orders() == {}
    assert "ids" in world.status.last_failure_info.message


@pytest.mark.parametrize("reason", [Reason.SOURCE_UNAVAILABLE, Reason.SOURCE_FORBIDDEN])
@pytest.mark.parametrize("mended", ["image", "source"])
def test_a_failing_fetch_gets_the_charts_corrected_settings(reason, mended):
    world = World(alike(1), pinned=False)
    run_source_pod(world, **failing(reason))
    better = {"image": "operator:2", "source": world.settings.source.replace(ca_bundle="PEM")}
    world.settings = world.settings.replace(**{mended: better[mended]})
    world.step()
    assert world.object("Pod") is None
    assert world.verdict[0] == "Fetching"
    world.pods = []
    world.step()
    assert world.object("Pod")


def test_the_source_pod_stays_until_the_nodes_that_copy_from_it_are_done():
    world = World({"quick": [A100], "slow": [L4]}, pinned=False)
    fetch(world, DIGEST)
    world.report("quick", "Building")
    assert world.object("Pod")
    world.report("slow", "Fetching")
    assert world.object("Pod")
    world.report("slow", "Building")
    assert world.object("Pod") is None


def test_a_download_that_runs_is_left_alone_and_shows_its_progress():
    world = World(alike(1), pinned=False)
    run_source_pod(world, node="n000", ip="10.0.0.9")
    world.settings = world.settings.replace(image="operator:2")
    answers = {ProgressAt("10.0.0.9"): FetchProgress(received_bytes=1500, expected_bytes=9000)}
    plan = plan_model(replace(snapshot := world.snapshot(), lookup_results=snapshot.lookup_results | answers))
    assert plan.status.waiting.message == "fetching the model: 1,500 of 9,000 bytes"
    assert "Pod" in [desired.kind.name for desired in plan.objects]
