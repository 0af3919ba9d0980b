"""Which weights an edit leads to, while the files at the origin are overwritten or removed."""

import json

import pytest

from enginefleet.api.model import InferenceModel
from enginefleet.api.names import REFETCH_ANNOTATION
from enginefleet.controller.decide.source.pins import recall_pins
from enginefleet.kube import kinds
from enginefleet.kube.client import ApiError
from tests.unit.controller.toy.cluster import Cluster
from tests.unit.controller.toy.origin import digest_of
from tests.unit.controller.world import L4, alike
from tests.unit.test_stored import STORED

URI, OTHER_URI = "https://models.test/m.onnx", "https://models.test/other.onnx"
SAMPLES_URI, OTHER_SAMPLES_URI = "https://models.test/s.npz", "https://models.test/other.npz"
OLD, NEW = digest_of("old"), digest_of("new")
SAMPLES = {"validation": {"samplesUri": SAMPLES_URI}}
ROUTER = {"router": {"enabled": True, "replicas": 1}}
QUICK = {"rollout": {"minReadySeconds": 1}}
REFETCH = {REFETCH_ANNOTATION: "1"}


class PinningCluster(Cluster):
    def serve(self, **spec):
        """Lets the operator see the edit first, since the status is `Ready` until then."""
        self.edit(**spec)
        self.run(1)
        return super().serve()

    def serve_old(self, graph=None, **spec):
        self.origin.put(URI, "old", graph)
        self.serve(**QUICK | spec).origin.downloads.clear()
        return self


@pytest.fixture
def cluster():
    cluster = PinningCluster(alike(2))
    cluster.origin.put(SAMPLES_URI, "samples")
    cluster.origin.put(OTHER_URI, "new")
    return cluster


def good(cluster):
    return cluster.status().history.last_good.revision


def events(cluster, reason):
    return [event["message"] for event in cluster.api.all(kinds.EVENT) if event["reason"] == reason]


def stop_agents(cluster):
    for node in ("n000", "n001"):
        cluster.api.remove(kinds.POD, cluster.api.get(kinds.POD, "system", f"agent-{node}"))


def await_canary(cluster):
    cluster.until(lambda: cluster.status().state == "Canary")
    cluster.origin.downloads.clear()


def as_stored_by_0_2_0(cluster, **source):
    """Rewrites a pin as 0.2.0 stored it, with one hash for the spec, and one digest for the model and its samples."""
    raw = cluster.api.get(kinds.INFERENCE_MODEL, "team", "m")
    source = {"request": InferenceModel.model_validate(raw).source_request, "digest": OLD} | source
    cluster.api.merge(kinds.INFERENCE_MODEL, "team", "m", {"status": {"source": source}})


def upgrade(cluster, files, source, **spec):
    """Gives a model that no node holds yet a pin of 0.2.0."""
    cluster.origin.put(URI, *files)
    cluster.edit(**QUICK | spec)
    as_stored_by_0_2_0(cluster, **source)
    return cluster


@pytest.mark.parametrize("fate", ["overwritten", "gone"])
def test_no_edit_but_of_the_uri_reads_the_model_again(cluster, fate):
    cluster.serve_old()
    first = good(cluster).name
    cluster.origin.put(URI, "new") if fate == "overwritten" else cluster.origin.remove(URI)
    edits = [SAMPLES, {"sha256": OLD}, {"digest": OLD.upper()}, {"validation": {"samplesUri": OTHER_SAMPLES_URI}}]
    for edit in [*edits, {"sha256": None}, {"digest": None}, {"validation": None}]:
        cluster.serve(**edit)
        assert cluster.status().source.digest == OLD
        assert good(cluster).source_digest == OLD
        assert good(cluster).name == cluster.status().target_revision
    assert cluster.origin.downloads == [SAMPLES_URI, OTHER_SAMPLES_URI]
    assert good(cluster).name == first
    assert len(events(cluster, "SamplesPinned")) == 2
    assert events(cluster, "WeightsChanged") == []


def test_a_new_node_gets_the_model_and_new_samples_though_the_origin_is_gone(cluster):
    cluster.serve_old()
    cluster.origin.remove(URI)
    cluster.serve(**SAMPLES)
    cluster.origin.remove(SAMPLES_URI)
    cluster.add_node("late", [L4])
    cluster.serve(replicas=3)
    assert len(cluster.serving()) == 3
    assert cluster.origin.downloads == [SAMPLES_URI]


def test_a_new_model_keeps_the_pinned_samples_and_has_events_with_both_digests(cluster):
    cluster.serve_old(**SAMPLES)
    cluster.origin.put(SAMPLES_URI, "other samples")
    cluster.serve(storageUri=OTHER_URI)
    assert good(cluster).source_digest == NEW
    assert good(cluster).samples_digest == digest_of("samples")
    assert cluster.origin.downloads == [OTHER_URI]
    for message in (*events(cluster, "WeightsChanged"), events(cluster, "RollingOut")[-1]):
        assert OLD in message
        assert NEW in message
    assert len(events(cluster, "WeightsChanged")) == 1


def test_an_event_waits_for_an_api_server_that_fails(cluster):
    cluster.serve_old()
    admit = cluster.api.admit

    def refuse(kind, body):
        if kind == kinds.EVENT:
            raise ApiError(429, "too many requests")
        admit(kind, body)

    cluster.api.admit = refuse
    cluster.serve(storageUri=OTHER_URI)
    cluster.api.admit = admit
    cluster.run(20)
    assert len(events(cluster, "WeightsChanged")) == 1


@pytest.mark.parametrize(
    ("spec", "canary", "field"),
    [
        ({}, {"annotations": REFETCH}, "digest"),
        (SAMPLES, {"annotations": REFETCH}, "sha256"),
        (SAMPLES, {"storageUri": OTHER_URI}, "digest"),
    ],
)
def test_the_digest_that_serves_ends_a_canary_with_no_download(cluster, spec, canary, field):
    cluster.serve_old(**ROUTER, **spec)
    revision, pods = good(cluster).name, cluster.serving()
    cluster.origin.put(URI, "new")
    cluster.origin.put(SAMPLES_URI, "other samples")
    cluster.edit(canaryTrafficPercent=10, **canary)
    await_canary(cluster)
    cluster.serve(**{field: OLD})
    assert cluster.status().target_revision == revision
    assert cluster.serving() == pods
    assert cluster.origin.downloads == []
    cluster.serve(**{field: None})
    assert cluster.status().target_revision == revision
    assert cluster.origin.downloads == []


def test_the_digest_that_serves_ends_a_refetch_that_fails(cluster):
    cluster.serve_old(**SAMPLES)
    cluster.origin.remove(URI)
    cluster.edit(annotations=REFETCH)
    cluster.until(lambda: cluster.reason() == "SourceNotFound")
    cluster.serve(digest=OLD)
    assert cluster.reason() is None
    assert cluster.origin.downloads == [URI]


def test_the_digest_of_the_previous_good_revision_needs_no_download(cluster):
    cluster.serve_old(**SAMPLES)
    revision = good(cluster).name
    cluster.origin.put(URI, "new")
    cluster.serve(annotations=REFETCH).origin.downloads.clear()
    cluster.add_node("late", [L4])
    cluster.serve(digest=OLD, replicas=3)
    assert good(cluster).name == revision
    assert cluster.origin.downloads == []
    assert events(cluster, "WeightsChanged")[-1] == f"the pinned digest changes from {NEW} to {OLD}"


@pytest.mark.parametrize(
    ("change", "undo"),
    [
        ({"storageUri": OTHER_URI}, {"storageUri": URI}),
        ({"digest": NEW}, {"digest": None}),
        ({"annotations": REFETCH}, {"annotations": {REFETCH_ANNOTATION: None}}),
    ],
)
def test_a_revert_goes_back_to_the_pin_that_serves(cluster, change, undo):
    cluster.serve_old(**ROUTER, **SAMPLES)
    revision, pods = good(cluster).name, cluster.serving()
    cluster.origin.put(URI, "new")
    cluster.edit(canaryTrafficPercent=10, **change)
    await_canary(cluster)
    cluster.restart_operator()
    cluster.serve(canaryTrafficPercent=None, **undo)
    assert cluster.status().target_revision == revision
    assert cluster.serving() == pods
    assert cluster.origin.downloads == []


def test_a_uri_that_no_release_uses_any_more_is_read_again(cluster):
    cluster.serve_old().serve(storageUri=OTHER_URI)
    third = cluster.origin.put(URI, "third")
    assert good(cluster.serve(storageUri=URI)).source_digest == third


def test_taking_the_refetch_annotation_away_asks_for_nothing(cluster):
    cluster.serve_old()
    cluster.origin.put(URI, "new")
    cluster.serve(annotations=REFETCH).origin.put(URI, "third")
    assert good(cluster.serve(annotations={REFETCH_ANNOTATION: None})).source_digest == NEW


def test_a_checksum_that_was_left_behind_keeps_its_files_with_a_warning(cluster):
    cluster.serve_old(digest=OLD).serve(storageUri=OTHER_URI)
    assert good(cluster).source_digest == OLD
    assert cluster.origin.downloads == []
    assert OLD in events(cluster, "SourceNotRead")[0]


def test_a_checksum_that_fits_nothing_is_refused(cluster):
    cluster.serve_old()
    cluster.edit(digest=OLD, sha256=NEW)
    cluster.until(lambda: cluster.reason() == "ChecksumMismatch")


@pytest.mark.parametrize("is_restored", [False, True])
def test_a_fetch_that_runs_again_offers_only_the_pinned_bytes(cluster, is_restored):
    cluster.origin.put(URI, "old")
    stop_agents(cluster)
    cluster.edit()
    cluster.until(lambda: cluster.status().source)
    cluster.origin.put(URI, "new")
    cluster.origin.fetch_again(*cluster.pods(role="source"))
    cluster.origin.put(URI, "old" if is_restored else "new")

    def check_offers():
        assert NEW not in json.dumps([node.get("spec") for node in cluster.api.all(kinds.GPU_NODE)])

    cluster.after_each_change = check_offers
    cluster.run(1)
    cluster.start_agent("n000")
    cluster.run(30)
    assert cluster.reason() == (None if is_restored else "SourceChanged")
    assert cluster.status().source.digest == OLD
    assert len(cluster.serving()) == is_restored


def test_a_failed_download_stops_being_a_failure_once_a_peer_can_give_the_files(cluster):
    cluster.serve_old()
    cluster.origin.remove(URI)
    stop_agents(cluster)
    cluster.add_node("late", [L4])
    cluster.edit(replicas=3)
    cluster.until(lambda: cluster.reason() == "SourceNotFound")
    for node in ("n000", "n001"):
        cluster.start_agent(node)
    assert len(cluster.serve().serving()) == 3
    assert cluster.reason() is None


@pytest.mark.parametrize("is_new", [True, False])
def test_sha256_beside_external_weights_is_refused_with_the_digest_to_use(cluster, is_new):
    if not is_new:
        cluster.serve_old("graph")
    cluster.origin.put(URI, "old" if is_new else "new", "graph")
    cluster.edit(sha256=digest_of("graph"))
    cluster.run(120)
    assert cluster.reason() == "UnpinnedFiles"
    assert cluster.pods(role="source") == []
    assert len(cluster.serving()) == (0 if is_new else 1)
    assert len(cluster.origin.downloads) == (1 if is_new else 0)
    assert cluster.status().last_failure_info.message.endswith(f"set digest: {OLD}")
    assert good(cluster.serve(digest=OLD)).source_digest == OLD


def test_such_a_spec_that_was_pinned_before_the_upgrade_is_built_and_warned_of_until_it_is_fetched_anew(cluster):
    upgrade(cluster, ("old", "graph"), {}, sha256=digest_of("graph")).serve()
    cluster.origin.put(URI, "new", "graph")
    cluster.serve(**SAMPLES)
    assert good(cluster).source_digest == OLD
    assert cluster.status().warnings[0].reason == "UnpinnedFiles"
    cluster.edit(annotations=REFETCH)
    cluster.until(lambda: cluster.reason() == "UnpinnedFiles")
    assert cluster.status().source.digest == OLD


def test_a_stored_pin_holds_through_an_edit_that_came_with_the_upgrade(cluster):
    upgrade(cluster, ("new",), {})
    cluster.edit(**SAMPLES)
    cluster.until(lambda: cluster.reason() == "SourceChanged")
    assert cluster.status().source.digest == OLD


def test_files_that_were_pinned_with_their_samples_are_fetched_separately_once_no_node_has_them(cluster):
    upgrade(cluster, ("old",), {"digest": digest_of("both"), "modelDigest": OLD}, **SAMPLES).serve()
    assert good(cluster).source_digest == OLD
    assert events(cluster, "WeightsChanged") == []


def test_files_that_were_pinned_with_their_samples_serve_from_the_nodes(cluster):
    both = digest_of("both")
    upgrade(cluster, ("both",), {"digest": both}, **SAMPLES).serve()
    cluster.api.merge(kinds.INFERENCE_MODEL, "team", "m", {"status": {"source": {"origin": None, "samples": None}}})
    as_stored_by_0_2_0(cluster, digest=both, modelDigest=OLD)
    cluster.origin.remove(URI)
    cluster.origin.remove(SAMPLES_URI)
    cluster.origin.downloads.clear()
    cluster.serve(digest=OLD)
    assert good(cluster).source_digest == both
    assert good(cluster).samples_digest is None
    cluster.serve(validation={"samplesUri": OTHER_SAMPLES_URI})
    assert good(cluster).source_digest == both
    assert good(cluster).weights_digest == OLD
    assert good(cluster).samples_digest
    assert cluster.origin.downloads == [OTHER_SAMPLES_URI]


@pytest.mark.parametrize(
    "stored", sorted(STORED.glob("*/*/inferencemodel.json")), ids=lambda path: str(path.parent.relative_to(STORED))
)
def test_stored_pins_hold_through_edits_that_ask_for_no_other_files(stored):
    model = InferenceModel.model_validate_json(stored.read_text())
    digest = model.status.source.digest
    edits = [
        {},
        {"digest": digest},
        {"sha256": digest},
        {"protocol": "openai" if model.spec.model_format.name == "tensorrt-llm" else "triton"},
    ]
    for edit in edits:
        assert recall_pins(model.replace(spec=model.spec.replace(**edit))).model.digest == digest
    assert recall_pins(model.replace(spec=model.spec.replace(storage_uri=OTHER_URI))).model is None
