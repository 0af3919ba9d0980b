"""Public incidents, made impossible or self-explaining. The fifth, a batch beyond its profile, is in test_minilm."""

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from e2e.cluster.shell import wait_until
from e2e.models import tiny
from e2e.simulation import gpus


def test_one_triton_never_starts_on_two_kinds_of_gpu(lab):
    lab.hardware(one=[gpus.rtx_3090(), gpus.rtx_4090()])
    # Around the device plugin, as the reporter's `docker run --gpus all` did.
    everything = [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}]
    lab.serve("double", tiny.times(2), env=everything, runtimeClassName="nvidia")

    failure = lab.wait("double", lambda s: s.last_failure_info).last_failure_info
    assert failure.reason == "MixedGPUs"
    assert failure.stage == "Load"
    assert "RTX 3090 (SM 86) and NVIDIA GeForce RTX 4090 (SM 89)" in failure.message

    lab.edit("double", env=None, replicas=2)
    lab.wait_ready("double")
    assert sorted(map(lab.gpu_class_of, lab.pods("double"))) == ["rtx-3090-sm86", "rtx-4090-sm89"]


def test_no_pod_lands_where_it_could_be_given_an_sm_52_card(lab):
    lab.hardware(one=[gpus.quadro_m4000(), gpus.rtx_4090()], two=[gpus.l4()])
    lab.serve("double", tiny.times(2), replicas=2)

    status = lab.wait("double", lambda s: s.available_replicas == 1 and s.last_failure_info)
    assert {entry.name: (entry.state, entry.reason) for entry in status.gpu_classes} == {
        "l4-sm89": ("Ready", None),
        "quadro-m4000-sm52": ("Skipped", "UnsupportedSM"),
        "rtx-4090-sm89": ("Skipped", "UnusableGPUOnNode"),
    }
    assert {pod["spec"].get("nodeName") for pod in lab.pods("double")} == {"two", None}
    assert "compute capability 5.2, too old" in lab.cli("explain", "double", "--node=one")
    assert not lab.engines("one")


def test_a_vgpu_without_memory_pools_says_so_and_still_serves_onnx(lab):
    lab.hardware(one=[gpus.a100_vgpu()])
    (gpu,) = lab.agent("one").gpus
    assert gpu.vgpu is True
    assert gpu.memory_pools is False
    assert gpu.problem is None
    assert gpu.limitation.reason == "MemoryPoolsUnsupported"
    assert "pciPassthru0.cfg.enable_uvm=1" in gpu.limitation.remedy

    lab.serve("double", tiny.times(2))
    lab.wait_ready("double")
    assert lab.infer("double", tiny.X).tolist() == [[2, 4, 6, 8]]


def test_a_cuda_fault_is_named_and_retried_on_the_other_gpu(lab):
    cards = [gpus.l4().but(build_fault="illegal-access") for _ in range(2)]
    lab.hardware(one=cards)
    (agent,) = lab.system_pods("agent", "one")
    lab.serve("double", tiny.times(2))

    failure = lab.wait("double", lambda s: s.last_failure_info).last_failure_info
    assert failure.reason == "IllegalMemoryAccess"
    assert failure.transient is True
    log = lab.cli("logs", "double")
    assert "Could not find any implementation" in log
    assert "Could not find any implementation" not in failure.message

    # Only the card that has not been tried is mended.
    lab.cluster.set_gpus("one", [card if card.uuid in log else card.but(build_fault=None) for card in cards])
    wait_until("the retry", lambda: lab.model("double").status.available_replicas, 60)
    assert lab.system_pods("agent", "one")[0]["status"]["containerStatuses"] == agent["status"]["containerStatuses"]


def test_a_pod_mends_a_sticky_cuda_error_and_one_that_only_fails_is_reported(lab, monitor):
    lab.hardware(one=[gpus.l4()])
    lab.serve("copy", tiny.failing_on(-77), router={"enabled": False})
    lab.wait_ready("copy")
    (pod,) = lab.pod_names("copy")

    def is_reported():
        with pytest.raises(InferenceServerException):
            lab.infer("copy", {"x": np.full((1, 4), -77, np.float32)})
        return monitor.firing("ModelAnswersOnlyErrors", namespace=lab.namespace, model="copy", pod=pod)

    wait_until("the alert", is_reported, 60)

    lab.change_gpus("one", sticky_error="an illegal memory access was encountered")
    with pytest.raises(InferenceServerException):
        lab.infer("copy", tiny.X)
    lab.change_gpus("one", sticky_error=None)

    (warning,) = lab.wait("copy", lambda s: s.warnings and s.state == "Ready").warnings
    assert warning.reason == "IllegalMemoryAccess"
    assert "elapsed failed: an illegal memory" in warning.message
    assert lab.infer("copy", tiny.X).tolist() == [[1, 2, 3, 4]]
    assert lab.pod_names("copy") == {pod}
    assert f"the pod {pod} on one restarted" in " ".join(lab.cli("explain", "copy").split())
    monitor.await_alert("ServerRestarted", namespace=lab.namespace, reason="IllegalMemoryAccess")
