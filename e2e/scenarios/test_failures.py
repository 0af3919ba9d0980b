"""Failures that really happen, as status, events and a real Prometheus tell of them."""

import os
import shlex

import pytest
from tritonclient.utils import InferenceServerException

from e2e.cluster.shell import wait_until
from e2e.harness.fleet import is_ready, reason_of
from e2e.models import tiny
from e2e.simulation import gpus
from e2e.simulation.gpus import Fixture
from tests import onnx_models
from tests.chart import dashboard


def _answers(lab, inputs):
    """None while the old pod, which is draining, still gets the request."""
    try:
        return lab.infer("healthy", inputs).tolist()
    except InferenceServerException:
        return None


def stalls_with(reason):
    return lambda status: status.condition("Stalled") and reason_of(status) == reason


def test_an_unknown_operator_and_a_renamed_input_stall_alert_and_clear(lab, monitor):
    lab.hardware(one=[gpus.l4(), gpus.l4(), gpus.l4()])
    lab.serve("healthy", tiny.times(2))
    lab.serve("broken", tiny.unknown_operator())

    status = lab.wait("broken", stalls_with("UnsupportedOperator"))
    assert "Frobnicate" in " ".join(status.last_failure_info.evidence)
    # An event follows the status that it tells of.
    wait_until("the event", lambda: "UnsupportedOperator" in [event["reason"] for event in lab.events("broken")], 10)
    assert "Remedy: This TensorRT cannot import" in lab.cli("explain", "broken", "--node=one")
    assert "[TRT] [E]" in lab.cli("logs", "broken")
    monitor.await_alert("EngineBuildFailed", model="broken", namespace=lab.namespace, reason="UnsupportedOperator")

    lab.wait_ready("healthy")
    unanswered = set(dashboard.queries())

    def all_panels_have_data():
        lab.infer("healthy", tiny.X)
        unanswered.difference_update([query for query in unanswered if monitor.query(query)])
        return not unanswered

    wait_until("data for every panel of the dashboard", all_panels_have_data, 30)
    assert [engine.attempts for engine in lab.engines("one", status.target_revision)] == [1]

    pods = lab.pod_names("healthy")
    lab.edit("healthy", storageUri=lab.host(tiny.times(5, input_name="features")))
    lab.edit("broken", storageUri=lab.host(tiny.times(3)))
    change = lab.wait("healthy", stalls_with("InterfaceChanged")).interface_change
    assert change.losses == ["the input x is gone", "the input features is now required"]
    assert all(change.approve_command in lab.cli(command, "healthy") for command in ("status", "explain"))
    monitor.await_alert("InterfaceChangeHeld", model="healthy", namespace=lab.namespace)
    assert not monitor.firing("EngineBuildFailed", model="healthy")
    assert lab.pod_names("healthy") == pods
    assert lab.infer("healthy", tiny.X).tolist() == [[2, 4, 6, 8]]
    lab.cluster.kubectl(*shlex.split(change.approve_command)[1:])

    assert lab.wait_ready("broken").last_failure_info is None
    monitor.await_clear("EngineBuildFailed", model="broken")
    monitor.await_clear("InterfaceChangeHeld", model="healthy")
    lab.wait("healthy", lambda status: status.state == "Ready" and status.serving_revision == change.revision)
    renamed = {"features": tiny.X["x"]}
    wait_until("the new pod's answer", lambda: _answers(lab, renamed) == [[5, 10, 15, 20]], 20)


@pytest.mark.long
def test_a_damaged_plan_is_refused_alerts_and_is_built_again(lab, monitor):
    lab.hardware(one=[gpus.a100()], two=[gpus.l4()])
    lab.serve("double", tiny.times(2), replicas=2)
    revision = lab.wait_ready("double").serving_revision

    # Rot in both copies, which leaves size and time as they were. The repair hangs until the alert has been seen.
    lab.change_gpus("two", build_seconds=8)
    for plan in [
        *lab.cache("two", "engines").rglob("*.plan"),
        *lab.cache("two", "revisions", revision).rglob("*.plan"),
    ]:
        before = plan.stat()
        plan.write_bytes(bytes(before.st_size))
        os.utime(plan, ns=(before.st_atime_ns, before.st_mtime_ns))
    (victim,) = (pod for pod in lab.pods("double") if pod["spec"]["nodeName"] == "two")
    lab.kill(victim)

    status = lab.wait("double", lambda s: reason_of(s) == "EngineCorrupt")
    assert status.state == "Degraded"
    assert status.last_failure_info.gpu_class == "l4-sm89"
    assert lab.infer("double", tiny.X).tolist() == [[2, 4, 6, 8]]
    monitor.await_alert("ModelLoadFailed", model="double", gpu_class="l4-sm89", reason="EngineCorrupt")
    assert "EngineCorrupt" in [event["reason"] for event in lab.events("double")]

    assert lab.wait_ready("double").last_failure_info is None
    monitor.await_clear("ModelLoadFailed", model="double")


def test_wrong_answers_block_only_their_class_until_a_forced_retry(lab, monitor):
    lab.hardware(one=[gpus.a100()], two=[gpus.l4().but(inference_error=0.2)])
    lab.serve("double", tiny.times(2))

    status = lab.wait("double", lambda s: is_ready(s) and reason_of(s) == "AccuracyLoss")
    assert "relative error 0.2" in status.last_failure_info.message
    assert [(c.name, c.state) for c in status.gpu_classes] == [("a100-sxm4-40gb-sm80", "Ready"), ("l4-sm89", "Failed")]
    assert not any(key.startswith("ready.") for key in lab.labels("two"))
    monitor.await_alert("EngineAccuracyLoss", model="double", gpu_class="l4-sm89")

    lab.change_gpus("two", inference_error=0)
    lab.kubectl("annotate", "imodel/double", "enginefleet.dev/retry=1")
    lab.wait("double", lambda s: s.state == "Ready" and s.engines == "2/2")


@pytest.mark.long
def test_a_models_own_faults_stall_it(lab):
    lab.hardware(one=[gpus.l4()])
    pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 9\n"
    lab.serve("pointer", lab.host(pointer))
    lab.serve("missing", lab.host(b"") + ".absent")
    lab.serve("misprofiled", tiny.scored(), build={"profiles": [{"z": {"min": [1], "opt": [1], "max": [1]}}]})
    lab.serve(
        "overflow", onnx_models.overflowing(), build={"precision": "fp16"}, validation=onnx_models.OVERFLOWING_SAMPLES
    )

    lab.wait("pointer", stalls_with("GitLFSPointer"))
    lab.wait("missing", stalls_with("SourceNotFound"))
    assert '"max": [8, 128]' in lab.wait("misprofiled", stalls_with("InvalidProfile")).last_failure_info.message
    overflow = lab.wait("overflow", stalls_with("AccuracyLoss"))
    assert "NaN or Inf" in overflow.last_failure_info.message
    assert [engine.revision for engine in lab.engines("one")] == [overflow.target_revision]  # no GPU for the others
    assert not lab.pods("pointer", "source")


@pytest.mark.long
def test_a_hung_build_is_killed_and_an_outdated_one_is_cancelled(lab):
    lab.hardware(one=[gpus.l4().but(build_fault="hang")])
    lab.serve("double", tiny.times(2), build={"timeoutSeconds": 4})
    failure = lab.wait("double", lambda s: reason_of(s) == "BuildTimeout").last_failure_info
    assert failure.transient

    lab.edit("double", build={"timeoutSeconds": 3600})
    log = next(lab.cache("one", "logs").rglob("*.log"))
    lab.wait("double", lambda s: s.gpu_classes[0].state == "Building")
    wait_until("the retry to reach the compiler", lambda: "[TRT]" in log.read_text())
    lab.change_gpus("one", build_fault=None)  # too late for the build that hangs
    lab.edit("double", build={"maxBatchSize": 4})
    assert lab.wait_ready("double", timeout=60).interface.max_batch_size == 4


@pytest.mark.long
def test_labels_follow_the_driver_and_the_cards(lab, monitor):
    card = gpus.l4()
    lab.hardware(one=[card])
    lab.serve("double", tiny.times(2), replicas=0)
    ready = f"ready.enginefleet.dev/{lab.wait_ready('double').serving_revision}"

    lab.hardware(one=Fixture((card,), driver_version="535.104.05", cuda_driver_version=12020))
    assert lab.agent("one").gpus[0].problem.reason == "DriverTooOld"
    wait_until("the label to go", lambda: ready not in lab.labels("one"))
    monitor.await_alert("GPUUnusable", node="one", reason="DriverTooOld")

    lab.hardware(one=[gpus.a100()])
    wait_until("an engine for the new card", lambda: ready in lab.labels("one"))
    assert lab.labels("one")["enginefleet.dev/sm"] == "80"
    assert "enginefleet.dev/sm-89" not in lab.labels("one")

    lab.change_gpus("one", lost=True)
    wait_until("the lost card's labels to go", lambda: not lab.labels("one"))
    assert "GPULost" in lab.kubectl("get", "gpunode/one")
