"""A change that would break clients is held until it is approved."""

import json
import shlex

import pytest
from rich.console import Console

from e2e.cluster.shell import REPOSITORY
from enginefleet.api import revision
from enginefleet.api.model import InferenceModel
from enginefleet.api.names import APPROVE_ANNOTATION
from enginefleet.cli.commands import explain, status
from enginefleet.cli.explain.report import print_report
from enginefleet.controller.decide.rollout import target
from enginefleet.kube import kinds
from tests.unit.controller.toy import agents
from tests.unit.controller.toy.cluster import NAMESPACE, Cluster, fate
from tests.unit.controller.world import A100, alike

HELD = ("model_failure", "InterfaceChanged")
LOSS = "the input x no longer takes the shape [8, 4]"


def warnings(cluster):
    return [event["reason"] for event in cluster.api.all(kinds.EVENT) if event["type"] == "Warning"]


def narrow(cluster, batch=4, seconds=100, **spec):
    cluster.edit(build={"maxBatchSize": batch}, **spec)
    cluster.run(seconds)
    return cluster.status().interface_change


def approve(cluster):
    """Approves the change with the command in the status."""
    *command, annotation, overwrite = shlex.split(cluster.status().interface_change.approve_command)
    assert [*command, overwrite] == ["kubectl", "annotate", "imodel/m", "-n", NAMESPACE, "--overwrite"]
    patch = {"metadata": {"annotations": dict([annotation.split("=")])}}
    cluster.api.merge(kinds.INFERENCE_MODEL, NAMESPACE, "m", patch)
    cluster.run(200)


def is_held(cluster):
    found = cluster.status()
    is_deployed = found.history.deployed.revision.name == found.target_revision
    assert is_deployed != (HELD in cluster.alerts()) == bool(found.condition("Stalled"))
    return not is_deployed


def test_a_change_is_held_by_default_and_rolls_out_once_it_is_approved():
    cluster = Cluster(alike(2)).serve()
    pods, change = cluster.serving(), narrow(cluster)
    assert is_held(cluster)
    assert cluster.serving() == pods
    assert len(cluster.deployments()) == 1
    assert change.losses == [LOSS]
    assert cluster.alerts() == {HELD}
    assert warnings(cluster) == ["InterfaceChanged"]
    failure = cluster.status().last_failure_info
    assert LOSS in failure.message
    assert f"`{change.approve_command}`" in failure.remedy

    approve(cluster)
    assert cluster.status().state == "Ready"
    assert cluster.serving() & pods == set()
    assert cluster.alerts() == set()
    assert cluster.status().interface_change == change.replace(approve_command=None)
    assert warnings(cluster) == ["InterfaceChanged"]
    assert [event["reason"] for event in cluster.api.all(kinds.EVENT)].count("InterfaceChangeApproved") == 1


def test_status_and_explain_print_the_command_on_one_line(capsys):
    cluster = Cluster(alike(2)).serve()
    command = narrow(cluster).approve_command
    model = InferenceModel.model_validate(cluster.api.get(kinds.INFERENCE_MODEL, NAMESPACE, "m"))
    Console(width=80).print(status.render([model]), crop=False)
    assert command in capsys.readouterr().out
    print_report(explain.build_report(model, [], None, None))
    assert command in (explained := capsys.readouterr().out)
    assert LOSS in explained


def test_without_the_hold_a_loss_rolls_out_with_one_warning_that_stays_until_the_next_revision():
    cluster = Cluster(alike(2)).serve(rollout={"holdOnInterfaceChange": False}).serve(build={"maxBatchSize": 4})
    assert cluster.status().interface_change.losses == [LOSS]
    assert warnings(cluster) == ["InterfaceChanged"]
    assert cluster.reason() is None
    assert cluster.serve(build={"maxBatchSize": 16}).status().interface_change is None


def test_an_approval_is_for_one_change_alone():
    cluster = Cluster(alike(2)).serve()
    first = narrow(cluster, 4).approval
    narrow(cluster, 2, annotations={APPROVE_ANNOTATION: first})
    assert is_held(cluster)
    narrow(cluster, 4)
    assert not is_held(cluster)

    # The annotation stays while the loss is undone, and then made again.
    for _ in range(3):
        narrow(cluster, 8)
        assert not is_held(cluster)
        narrow(cluster, 4)
        assert is_held(cluster)
        approve(cluster)
        assert not is_held(cluster)


def test_an_approval_from_staging_can_be_committed_with_the_change():
    staging, production = Cluster(alike(2)).serve(), Cluster(alike(3)).serve("other").serve(namespace="production")
    approval = narrow(staging).approval
    narrow(production, namespace="production", annotations={APPROVE_ANNOTATION: approval})
    assert not is_held(production)
    assert warnings(production) == ["InterfaceChanged"]


def test_a_held_model_scales_and_forgets_the_change_when_it_is_reverted():
    cluster = Cluster(alike(3)).serve()
    narrow(cluster, replicas=2)
    pods = cluster.serving()
    assert is_held(cluster)
    assert len(pods) == 2
    assert narrow(cluster, None) is None
    assert cluster.status().state == "Ready"
    assert cluster.serving() == pods
    assert cluster.alerts() == set()


def test_no_command_is_offered_while_the_next_edit_is_fetched():
    cluster = Cluster(alike(2)).serve()
    narrow(cluster)
    cluster.origin.seconds["https://models.test/slow.onnx"] = 600
    assert narrow(cluster, storageUri="https://models.test/slow.onnx") is None


@pytest.mark.long
def test_going_back_is_held_only_once_the_wider_release_has_replaced_the_other():
    cluster = Cluster(alike(4)).serve(replicas=3)
    narrow(cluster, 16, seconds=50)
    assert len(cluster.deployments()) == 2
    narrow(cluster, None, seconds=300, **fate("fine"))
    assert cluster.status().state == "Ready"
    assert warnings(cluster) == []
    narrow(cluster, 16, seconds=300)
    narrow(cluster, None)
    assert is_held(cluster)


def test_a_held_canary_gets_no_pod_and_no_share(monkeypatch):
    cluster = Cluster(alike(3)).serve(replicas=2, router={"enabled": True})
    pods = cluster.serving()
    narrow(cluster, canaryTrafficPercent=20)
    assert is_held(cluster)
    assert cluster.status().canary is None
    assert {pod["metadata"]["name"] for pod in cluster.pods()} == pods
    approve(cluster)
    assert cluster.status().state == "Canary"
    assert cluster.status().canary.traffic_percent == 20


def test_a_sleeping_model_is_held_and_wakes_as_it_was(monkeypatch):
    cluster = Cluster(alike(2)).serve(router={"enabled": True}, sleepAfterSeconds=60)
    served = cluster.status().serving_revision
    cluster.until(lambda: cluster.status().state == "Sleeping" and not cluster.pods())
    narrow(cluster)
    assert is_held(cluster)
    assert cluster.pods() == []
    cluster.request()
    cluster.until(cluster.serving)
    assert [pod["metadata"]["labels"]["enginefleet.dev/revision"] for pod in cluster.pods()] == [served]


@pytest.mark.parametrize("first", [0, 1])
def test_a_model_at_zero_replicas_is_held_and_stays_so_as_it_scales_up(first):
    cluster = Cluster(alike(2))
    narrow(cluster, None, replicas=first)
    narrow(cluster, None, replicas=0)
    narrow(cluster)
    assert is_held(cluster)
    narrow(cluster, replicas=1)
    assert is_held(cluster)
    assert len(cluster.serving()) == 1


def test_a_first_release_that_only_ever_failed_has_no_clients():
    cluster = Cluster(alike(2))
    narrow(cluster, None, **fate("crash"))
    narrow(cluster, **fate("fine"))
    assert cluster.status().state == "Ready"


def stored_interface(path):
    stored = json.loads((REPOSITORY / "tests/stored" / path / "inferencemodel.json").read_text())
    return stored["status"]["interface"]


def with_models(**fields):
    interface = stored_interface("0.2.0/triton")
    return interface | {"models": [model | {"acceptedShapes": []} | fields for model in interface["models"]]}


@pytest.mark.parametrize(
    ("before", "after", "held"),
    [
        (stored_interface("0.1.0/onnx"), stored_interface("0.2.0/onnx") | {"maxBatchSize": 0}, False),
        (stored_interface("0.1.0/tensorrt-llm"), stored_interface("0.2.0/tensorrt-llm"), False),
        # 0.2.0 recorded neither the batch that Triton fills in, nor that a model is stateful.
        (with_models(maxBatchSize=0), with_models(maxBatchSize=4), False),
        (with_models(), with_models(maxBatchSize=1, sequenceIdleSeconds=1), False),
        (stored_interface("0.2.0/onnx"), stored_interface("0.2.0/onnx") | {"outputs": []}, True),
    ],
)
def test_the_rebuild_of_an_upgrade_is_held_only_if_it_breaks_clients(monkeypatch, before, after, held):
    old = revision.CONVERTER_VERSION
    monkeypatch.setattr(agents, "_interface", lambda built: before if built["conversion"] == old else after)
    cluster = Cluster(alike(2)).serve()
    for module in (revision, target):
        monkeypatch.setattr(module, "CONVERTER_VERSION", old + 1)
    cluster.restart_operator()
    cluster.run(200)
    assert is_held(cluster) == held
    assert cluster.status().history.deployed.revision.is_outdated == held


def test_a_preferred_class_that_does_not_exist_is_warned_of_with_those_that_do():
    cluster = Cluster(alike(1)).serve(acceleratorSelector={"preferredClasses": ["h100"]})
    assert A100.gpu_class in cluster.status().warnings[0].message
    assert warnings(cluster) == ["UnknownPreferredClass"]
