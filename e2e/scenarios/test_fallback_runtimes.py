"""A V100 on an old TensorRT and a Blackwell on a new one, behind one Service."""

from e2e.cluster.shell import wait_until
from e2e.harness.changes import harmless_env
from e2e.harness.fleet import runtime_values
from e2e.harness.routers import await_pods, total
from e2e.harness.watches import keeps_serving
from e2e.models import tiny
from e2e.simulation import gpus
from e2e.simulation.bases import OLD_TENSORRT_VERSION, TENSORRT_VERSION


def test_each_gpu_is_served_by_the_first_runtime_that_can(lab, reinstall):
    lab.hardware(one=[gpus.v100()], two=[gpus.rtx_5090()])
    reinstall({"runtimes": {"old": runtime_values(lab.supplies.old, OLD_TENSORRT_VERSION)}})
    lab.serve("model", tiny.times(2), replicas=2, fallbackRuntimes=["old"])
    status = lab.wait_ready("model")

    assert {entry.compute_capability: entry.runtime for entry in status.gpu_classes} == {
        "7.0": "old",
        "12.0": "default",
    }
    plans = {pod["spec"]["nodeName"]: [p["version"] for p in lab.mounted_plans(pod)] for pod in lab.pods("model")}
    assert plans == {"one": [OLD_TENSORRT_VERSION], "two": [TENSORRT_VERSION]}
    assert lab.infer("model", tiny.X).tolist() == [[2, 4, 6, 8]]
    routers = await_pods(lab, "router", 2)
    wait_until("each router to reach both pods", lambda: [total(router, "pods") for router in routers] == [2, 2], 10)

    old = lab.pod_names("model")
    with keeps_serving(lab, "model", at_least=1):
        lab.edit("model", env=harmless_env())
        lab.wait_ready("model")
    assert not old & lab.pod_names("model")
