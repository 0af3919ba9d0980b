"""The differences that the operator works out by itself."""

import pytest

from enginefleet.api.spec.repository import RepositoryModel
from enginefleet.controller.decide.placement.comparison import compare
from enginefleet.controller.decide.placement.state import Placement
from tests.unit.controller.decide.placement.test_agreement import answers
from tests.unit.controller.decide.placement.test_language_models import A100, H100, llm_world
from tests.unit.controller.world import World

RETRAINED = {"name": "m-2", "source_digest": "other"}


def language_model(found, gpus=(A100,), revision=None, **llm):
    world = llm_world({"node": gpus}, **llm)
    world.report("node", **found)
    (placement,) = world.plan.placements
    release = placement.release.replace(revision=placement.release.revision.replace(**revision or {}))
    return Placement(release, placement.nodes)


def difference(canary, baseline):
    return compare(World().model, canary, baseline)


@pytest.mark.parametrize("gpu", [A100, H100], ids=["same class", "another"])
def test_language_models_differ_by_the_share_of_their_answers_that_do(gpu):
    found = difference(language_model(answers(12), [gpu], RETRAINED), language_model(answers()))
    assert found.summary == "relative error 0.25, on generated inputs (12 of 48 answers begin differently)"


@pytest.mark.parametrize(
    ("canary", "words"),
    [
        (lambda: language_model(answers(), revision=RETRAINED, maxInputLen=100), "maxInputLen"),
        (lambda: language_model({}, revision=RETRAINED), "no node reports the answers"),
        (lambda: language_model({"answer_hashes": "00"}, revision=RETRAINED), "different prompts"),
        (lambda: World().plan.placements[0], "the other is not"),
    ],
)
def test_answers_to_other_prompts_are_not_compared(canary, words):
    found = difference(canary(), language_model(answers()))
    assert words in found.not_compared
    assert found.relative_error is None


def test_a_new_chat_template_never_reads_as_no_difference():
    old = language_model(answers())
    new = language_model(answers(), revision=RETRAINED | {"model_digest": old.release.revision.weights_digest})
    assert difference(new, old).summary.startswith("not compared: the chat template changed")


def test_a_python_models_new_environment_never_reads_as_no_difference():
    def repository(backend, **spec):
        release = World(**spec).plan.placements[0].release
        members = [RepositoryModel(name="first", backend=backend, graphs={"1": "g"} if backend != "python" else None)]
        return Placement(release.replace(revision=release.revision.replace(members=members)), {})

    env = [{"name": "THRESHOLD", "value": "0.9"}]
    assert "the env or runtime of first" in difference(repository("python", env=env), repository("python")).not_compared
    assert difference(repository("onnxruntime", env=env), repository("onnxruntime")).relative_error == 0
    assert difference(repository("python", podLabels={"a": "b"}), repository("python")).relative_error == 0
