"""An agent builds from the bytes that the revision names, whatever it is offered or has cached."""

import json

from enginefleet.agent.cache.artifacts import Artifact
from enginefleet.transfer.tree import file_digests
from tests.unit.agent.builders import assignment
from tests.unit.agent.test_reconciler import node  # noqa: F401


def test_an_offer_of_other_bytes_is_not_taken(node):  # noqa: F811
    pinned, other = node.offer("pinned"), node.offer("other", 11)
    model = assignment(sources=[pinned])
    node.assign(model.replace(sources=[other]))
    assert node.until("Waiting").reason == "WaitingForSource"
    assert node.requests == []
    node.assign(model.replace(sources=[other, pinned]))
    node.until("Ready")
    assert node.requests == ["/pinned"]


def test_other_bytes_that_were_cached_under_the_revisions_key_are_dropped(node):  # noqa: F811
    model = assignment(sources=[node.offer("pinned")])
    key, files = model.revision.source_key("team"), node.directory / "offered/other"
    node.offer("other", 11)
    node.cache.sources.add(key, Artifact(files, file_digests(files)), model.owner)
    node.assign(model.replace(sources=[]))
    assert node.until("Waiting").reason == "WaitingForSource"
    assert node.report().sources == []
    node.assign(model)
    node.until("Ready")
    assert node.cache.sources.get(key).digest == model.revision.source_digest


def test_new_samples_are_copied_alone_and_given_to_the_verification(node):  # noqa: F811
    model, samples = assignment(sources=[node.offer("model")]), node.offer("samples", 11)
    node.assign(model)
    node.until("Ready")
    node.subprocesses(build="exit 1", verify='echo "$task"; exit 1')
    revision = model.revision.replace(name="m-2", samples_digest=samples.digest)
    node.assign(model.replace(revision=revision, sources=[samples]))
    assert node.until("Failed").problem.stage == "Verify"
    assert node.requests == ["/model", "/samples"]
    log = node.cache.log(model.owner, "m-2", "l4-sm89").read_text()
    (task,) = (json.loads(line) for line in log.splitlines() if line.startswith("{"))
    assert task["samples"] == str(node.cache.sources.get(revision.samples_key("team")).files)
