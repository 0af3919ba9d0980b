"""`precision` and `tuning` on two GPU classes, from the manifest to the pods."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from e2e.cluster.shell import wait_until
from e2e.harness.fleet import connect
from e2e.models import tiny
from e2e.simulation import gpus
from enginefleet.kube.client import ApiError

SMALL, LARGE = "l4-sm89", "a100-sxm4-40gb-sm80"


def slow(gpu, milliseconds=30):
    """A pass then takes longer than the simulation's own work on it."""
    return gpu.but(pass_milliseconds=milliseconds)


def validation(lab, **limits):
    tiny.save_classifier_samples(lab.web.directory / "classifier.npz")
    return {"samplesUri": f"http://models.test:{lab.web.port}/classifier.npz", **limits}


def records(status):
    return {record.name: record for record in status.tuning or []}


def is_settled(status, classes):
    is_stable = status.state == "Ready" and not status.history.roll
    return is_stable and [record.is_settled for record in status.tuning or []] == [True] * classes


def precisions(lab):
    return {plan["precision"] for pod in lab.pods("model") for plan in lab.mounted_plans(pod)}


@contextmanager
def steady_answers(lab):
    """Fails if a request does, or if an answer has another top class than the float model's."""
    inputs, stop = tiny.classifier_samples(8), Event()
    expected = ReferenceEvaluator(tiny.classifier()).run(None, inputs)[0].argmax(1)

    def send(address):
        with connect(address, "grpc", "model") as infer:
            while not stop.wait(0.2):
                np.testing.assert_array_equal(infer(inputs).as_numpy("logits").argmax(1), expected)

    with lab.address("model", "grpc") as address, ThreadPoolExecutor(1) as pool:
        lab.await_route(address)
        sending = pool.submit(send, address)
        try:
            yield
        finally:
            stop.set()
        sending.result()


def test_the_ordinary_engine_serves_until_a_faster_one_has_been_found(lab):
    lab.hardware(one=[slow(gpus.l4()), slow(gpus.l4())])
    lab.serve(
        "model",
        tiny.classifier(),
        build={"precision": "auto"},
        tuning={"enabled": True, "maxLatencyMs": 400, "timeoutSeconds": 90},
        validation=validation(lab, **tiny.CLASSIFIER_VALIDATION),
        router={"replicas": 1},
    )
    ordinary = lab.wait_ready("model")
    assert precisions(lab) == {"default"}
    with steady_answers(lab):
        tuned = lab.wait("model", lambda status: is_settled(status, 1), 300)
    print(table := lab.cli("status", "model", "--tuning"))

    record = records(tuned)[SMALL]
    assert (record.state, precisions(lab)) == ("Tuned", {record.setting.precision})
    assert f"{record.setting}" in table
    assert tuned.interface.accepted_shapes == ordinary.interface.accepted_shapes
    assert [engine.origin for engine in lab.engines("one", tuned.serving_revision)] == ["Cache"]
    assert (
        tuned.gpu_classes[0].speed.curve[-1].in_flight == record.setting.max_batch_size * record.setting.instance_count
    )


@pytest.mark.long
def test_each_class_has_its_own_result_which_restarts_and_new_nodes_reuse(lab):
    small, large = [slow(gpus.l4()), slow(gpus.l4())], [slow(gpus.a100(), 15), slow(gpus.a100(), 15)]
    lab.hardware(one=small, two=large)
    lab.serve(
        "model",
        tiny.classifier(),
        build={"precision": "auto", "maxBatchSize": 32},
        validation=validation(lab, **tiny.CLASSIFIER_VALIDATION),
    )
    tuned = lab.wait("model", lambda status: is_settled(status, 2), 600)
    print(lab.cli("status", "model", "--tuning"))
    tried = {each.name: {trial.setting.precision for trial in each.progress.trials} for each in tuned.tuning}
    assert tried == {SMALL: {None, "fp16", "int8", "fp8"}, LARGE: {None, "fp16", "int8"}}
    assert records(tuned)[LARGE].setting.precision == "int8"
    assert precisions(lab) == {records(tuned)[lab.gpu_class_of(pod)].setting.precision for pod in lab.pods("model")}

    for pod in (*lab.system_pods("operator"), *lab.system_pods("agent")):
        lab.kill(pod)
    lab.hardware(one=small, two=large, three=[slow(gpus.l4())])
    lab.edit("model", placement={"everywhere": True}, replicas=2)
    wait_until(
        "the new node's engine", lambda: [e.state for e in lab.engines("three", tuned.serving_revision)] == ["Ready"]
    )
    assert lab.wait_ready("model").tuning == tuned.tuning
    assert lab.engines("three", tuned.serving_revision)[0].origin == "Peer"

    with steady_answers(lab):
        lab.edit("model", build={"precision": None})
        lab.wait("model", lambda status: is_settled(status, 0), 240)
    assert precisions(lab) == {"default"}


@pytest.mark.long
def test_a_search_gives_its_gpu_to_a_pod_and_goes_on_afterwards(lab):
    lab.hardware(one=[slow(gpus.l4()), slow(gpus.l4())])
    lab.serve("model", tiny.classifier(), tuning={"maxLatencyMs": 400, "timeoutSeconds": 90})
    lab.wait("model", lambda status: status.tuning and status.tuning[0].progress.trials)
    lab.edit("model", replicas=2)
    full = lab.wait("model", lambda status: status.available_replicas == 2 and status.tuning[0].state == "Waiting")
    assert (full.last_failure_info, lab.processes("one", "enginefleet.engine.onnx.load")) == (None, [])

    lab.edit("model", replicas=1)
    (before,), (after,) = full.tuning, lab.wait("model", lambda status: is_settled(status, 1), 300).tuning
    assert after.state == "Tuned"
    assert after.progress.trials[0].requests_per_second == before.progress.trials[0].requests_per_second


@pytest.mark.long
def test_int8_is_calibrated_once_and_refused_until_validation_allows_its_loss(lab):
    lab.hardware(one=[gpus.l4()], two=[gpus.a100()])
    with pytest.raises(ApiError, match="needs real inputs"):
        lab.serve("model", tiny.classifier(), build={"precision": "int8"})

    strict = validation(lab, maxRelativeError=0.002)
    lab.serve("model", tiny.classifier(), replicas=2, build={"precision": "int8"}, validation=strict)
    assert "cosine" in lab.wait_failure("model", "AccuracyLoss").message

    lab.edit("model", validation={"maxRelativeError": 0.03})
    status = lab.wait_ready("model", 180)
    assert precisions(lab) == {"int8"}
    assert all(0.002 < entry.relative_error < 0.03 for entry in status.gpu_classes)
    assert len({stored.calibration.key for stored in status.history.calibrations}) == 2
    with steady_answers(lab):
        lab.edit("model", replicas=1)
        lab.wait_ready("model")

    lab.edit("model", build={"precision": "fp8"}, validation={"maxRelativeError": 0.1}, rollout={"allowDowntime": True})
    status = lab.wait("model", lambda status: is_settled(status, 0), 180)
    assert ({entry.name: entry.state for entry in status.gpu_classes}, precisions(lab)) == (
        {SMALL: "Ready", LARGE: "Skipped"},
        {"fp8"},
    )
