"""What `enginefleet explain` finds, and how it prints that."""

import re
from dataclasses import replace

import pytest

from enginefleet.api.model import InferenceModel
from enginefleet.cli.commands.explain import build_report
from enginefleet.cli.explain.nodes import explain_node, release_for, wanted_releases
from enginefleet.cli.explain.report import print_report
from enginefleet.cli.explain.tenant_view import REMEDIES
from enginefleet.cli.model_summary import RepositoryModelRow
from enginefleet.controller.decide.status.build_logs import choose_log
from enginefleet.controller.views import Role
from enginefleet.kube import kinds
from tests.unit.controller.decide.placement.test_language_models import llm_world
from tests.unit.controller.toy.cluster import Cluster
from tests.unit.controller.world import A100, L4, PERMANENT, TOO_OLD, TWO_RUNTIMES, V100, World, serving


def explained(world):
    node, gpu_node = world.nodes["n"], world.gpu_nodes.get("n")
    release = release_for(wanted_releases(world.model, world.gpu_nodes.values()), node, gpu_node)
    pods = list(world.snapshot().fleet.pods.get("n", {}).values())
    found = explain_node(release, node, gpu_node, pods)
    assert all(problem.remedy for problem in found.problems)
    return found.summary, [problem.reason for problem in found.problems]


def hold_but(world, **fields):
    world.report("n")
    world.nodes["n"] = replace(world.nodes["n"], **fields)


def crash(world):
    world.report("n")
    world.add_pod("n", ready=False, complaints=("enginefleet: EngineCorrupt: the plan cannot be read",))


@pytest.mark.parametrize(
    ("happen", "words", "reasons"),
    [
        (lambda w: None, "a100-sm80 waits for its turn", []),
        (lambda w: w.edit(nodeSelector={"pool": "x"}), "nodeSelector asks for pool=x", []),
        (lambda w: w.edit(acceleratorSelector={"products": ["L4"]}), "selects none of: NVIDIA A100", []),
        (lambda w: w.agents_down.add("n"), "the agent's pod n is not ready", []),
        (lambda w: w.change_agent("n", gpus=[]), "the agent finds no GPU", []),
        (lambda w: w.change_agent("n", gpus=[L4, TOO_OLD]), "is skipped", ["UnusableGPUOnNode", "UnsupportedSM"]),
        (lambda w: w.report("n", "Building", message="timing"), "a100-sm80 is building (timing)", []),
        (lambda w: w.fail("n", PERMANENT), "a100-sm80 has failed", ["AccuracyLoss"]),
        (lambda w: hold_but(w, schedulable=False), "cordoned", []),
        (lambda w: hold_but(w, allocatable={}), "offers no nvidia.com/gpu", []),
        (hold_but, "no replica was placed here", []),
        (crash, "a Triton pod cannot start", ["EngineCorrupt"]),
    ],
)
def test_why_a_node_does_not_serve(happen, words, reasons):
    world = World({"n": [A100]})
    happen(world)
    summary, found = explained(world)
    assert words in summary
    assert found == reasons


def test_a_node_that_serves_the_old_revision_and_fails_the_new():
    world = serving({"n": [A100]}, ["n"])
    assert explained(world) == ("serving, with 1 pod", [])
    world.edit(build={"precision": "fp16"})
    world.fail("n", PERMANENT)
    assert explained(world) == ("serving, with 1 pod, but a100-sm80 has failed", ["AccuracyLoss"])


@pytest.mark.parametrize(
    ("card", "limits", "words", "reasons"),
    [
        (A100.replace(memory_pools=False), {}, "is skipped", ["MemoryPoolsUnsupported"]),
        (A100.replace(memory_mib=8192), {}, "is skipped", ["ModelDoesNotFit"]),
        (A100.replace(sm=75), {"dtype": "float16"}, "is skipped", ["UnsupportedSM"]),
        (A100, {"tensorParallelism": 2}, "is skipped", ["TooFewGPUs"]),
        (A100, {"maxSeqLen": 8193}, "no revision to build", []),
    ],
)
def test_a_language_model_that_no_node_was_given(card, limits, words, reasons):
    summary, found = explained(llm_world({"n": [card]}, **limits))
    assert words in summary
    assert found == reasons


def test_a_node_of_a_fallback_runtime_is_judged_by_that_runtime():
    cluster = Cluster({"new": [A100], "old": [V100]}, TWO_RUNTIMES).serve(replicas=1, fallbackRuntimes=["old"])
    model, fleet = (
        InferenceModel.model_validate(cluster.api.get(kinds.INFERENCE_MODEL, "team", "m")),
        cluster.cache.index.fleet,
    )
    node, gpu_node = fleet.nodes["old"], fleet.gpu_nodes["old"]
    release = release_for(wanted_releases(model, fleet.gpu_nodes.values()), node, gpu_node)
    assert "holds the engine, but no replica" in explain_node(release, node, gpu_node, []).summary
    assert "when the model wakes" in explain_node(release, node, gpu_node, [], asleep=True).summary
    assert "autoscaling needs no pod here" in explain_node(release, node, gpu_node, [], autoscaled=True).summary
    assert choose_log(model, fleet.gpu_nodes.values(), "old", None).engine.revision == release.revision.name


def test_no_remedy_sends_the_reader_back_to_explain():
    assert [reason for reason, remedy in REMEDIES.items() if "enginefleet explain" in remedy] == []


def printed(world, capsys, *, sees_nodes):
    model = world.model.replace(status=world.status)
    releases, fleet = wanted_releases(model, world.gpu_nodes.values()), world.snapshot().fleet
    pods = {name: list(fleet.pods.get(name, {}).values()) for name in world.nodes}
    nodes = {
        name: explain_node(releases[0], node, world.gpu_nodes[name], pods[name]) for name, node in world.nodes.items()
    }
    servers = [pod for here in pods.values() for pod in here if pod.role == Role.SERVER]
    print_report(build_report(model, servers, nodes if sees_nodes else None, None))
    return " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize("sees_nodes", [True, False])
def test_a_failure_of_several_classes_is_printed_once(capsys, sees_nodes):
    world = World({"a": [A100], "l": [L4]})
    for node in world.nodes:
        world.fail(node, PERMANENT)
    text = printed(world, capsys, sees_nodes=sees_nodes)
    assert text.count(PERMANENT.message) == 1
    assert text.count(PERMANENT.remedy) == 1
    assert text.count("Full log") == 2
    assert text.startswith("team/m is Failed: a100-sm80: AccuracyLoss")
    assert "l4-sm89 has failed" in text.partition("AccuracyLoss, as above")[0].partition("Remedy")[2]


@pytest.mark.parametrize("sees_nodes", [True, False])
def test_what_triton_repeats_is_printed_once(capsys, sees_nodes):
    world, error = World({"n": [A100]}), "ModuleNotFoundError: No module named 'warp'"
    world.report("n")
    log = (
        f"Failed to initialize Python stub: {error}",
        f"E0102 03:04:05.6 1 model_lifecycle.cc:1] \"failed to load 'm' version 1: Internal: {error}\"",
        "| n | 1 | UNAVAILABLE: Internal: ModuleNotFoundError: No module named 'other' |",
    )
    world.add_pod("n", ready=False, complaints=log)
    text = printed(world, capsys, sees_nodes=sees_nodes)
    assert text.count(error) == 1
    assert text.count("'other'") == 1
    assert text.count("Remedy") == 1


def test_failures_of_one_reason_keep_their_own_messages(capsys):
    world = World({"a": [A100], "l": [L4]})
    world.fail("a", PERMANENT)
    world.fail("l", PERMANENT.replace(message="the error is 0.7"))
    text = printed(world, capsys, sees_nodes=True)
    assert text.count(PERMANENT.message) == 1
    assert text.count("the error is 0.7") == 1
    assert text.count(PERMANENT.remedy) == 1


def test_an_engine_that_waits_does_not_repeat_its_problem(capsys):
    world = World({"n": [A100]})
    world.report("n", "Waiting", message=PERMANENT.message, problem=PERMANENT)
    assert printed(world, capsys, sees_nodes=True).count(PERMANENT.message) == 1


def test_a_repositorys_models_are_listed_before_a_failure(capsys):
    world = World({"n": [A100]})
    world.fail("n", PERMANENT)
    account = build_report(world.model.replace(status=world.status), [], None, None)
    print_report(
        account.replace(models=[RepositoryModelRow(name="net", backend="python", versions="1", tensors="", note="")])
    )
    assert re.search("Model net: python; version 1.*AccuracyLoss: ", capsys.readouterr().out, re.DOTALL)
