"""What OpenShift, a service mesh, the GPU Operator and Karpenter would do to a model."""

from contextlib import contextmanager
from datetime import UTC, datetime

import pytest

from e2e.cluster.shell import CommandError, wait_until
from e2e.disruptions import platforms, policies
from e2e.harness.fleet import is_serving
from e2e.models import tiny
from e2e.simulation import gpus
from enginefleet.api import names
from enginefleet.kube import kinds

pytestmark = pytest.mark.long

CLIENT = "nvidia.com/gpu.deploy.client"


@contextmanager
def labelled(lab, node, key, value):
    lab.cluster.kubectl("label", "node", node, f"{key}={value}")
    try:
        yield
    finally:
        lab.cluster.kubectl("label", "node", node, f"{key}-")


def drain_gpu_pods(lab, node, *flags):
    """kubectl's drain is the library with which the GPU Operator clears a node."""
    selector = f"{names.ROLE_LABEL} in (server,holder,placeholder)"
    return lab.cluster.kubectl("drain", node, f"--pod-selector={selector}", "--timeout=60s", *flags)


def test_assigned_users_a_mesh_and_a_driver_upgrade(lab, reinstall):
    lab.hardware(one=[gpus.l4()])
    with platforms.openshift_with_a_mesh(lab) as admission:
        admission.has_native_sidecars = False
        lab.serve("double", tiny.times(2), service={"type": "NodePort"})
        assert "must be in the ranges" in lab.wait_failure("double", "PodRejected").message

        reinstall({"assignedUserIds": True, "serving": {"emptyDirs": False}})
        lab.wait_failure("double", "SourceUnavailable")

        admission.has_native_sidecars = True
        lab.kill(*lab.pods("double", "source"))
        lab.wait_ready("double")
        (pod,) = lab.pods("double")
        user = platforms.ASSIGNED_IDS[0]
        assert lab.kubectl("exec", pod["metadata"]["name"], "--", "id", "-u").strip() == str(user)
        assert {found["spec"]["securityContext"]["runAsUser"] for found in lab.system_pods("operator")} == {user}
        assert pod["status"]["qosClass"] == "Burstable"
        assert lab.kube.get(kinds.SERVICE, lab.namespace, "double")["spec"]["ports"][0]["nodePort"]

        assert pod["metadata"]["name"] in drain_gpu_pods(lab, "one", "--dry-run=client")
        with labelled(lab, "one", CLIENT, "paused-for-driver-upgrade"):
            wait_until("the agent to leave", lambda: not lab.system_pods("agent", "one"))
            assert lab.infer("double", tiny.X).tolist() == [[2, 4, 6, 8]]
        wait_until("the agent to return", lambda: any(map(is_serving, lab.system_pods("agent", "one"))))
        assert lab.pod_names("double") == {pod["metadata"]["name"]}


def test_a_node_that_karpenter_would_replace_gets_a_successor(lab):
    lab.hardware(one=[gpus.l4()])
    lab.serve("double", tiny.times(2))
    ready_label = names.READY_LABEL_PREFIX + lab.wait("double", lambda s: s.serving_revision).serving_revision
    (pod,) = lab.pods("double")
    with pytest.raises(CommandError, match="local storage"):
        drain_gpu_pods(lab, "one", "--dry-run=client")

    def is_guarded():
        return "karpenter.sh/do-not-disrupt" in lab.kube.get(kinds.NODE, "", "two")["metadata"]["annotations"]

    blocked = kinds.EVENT.manifest(
        {"namespace": "default", "name": "drift"},
        involvedObject={"kind": "Node", "name": "one"},
        reason="DisruptionBlocked",
        message=f"Not all pods would schedule, {lab.namespace}/{pod['metadata']['name']} => incompatible requirements",
        lastTimestamp=datetime.now(UTC).isoformat(timespec="seconds"),
    )
    pool = ("karpenter.sh/nodepool", "gpus")
    with policies.applied(lab, blocked), labelled(lab, "two", *pool), labelled(lab, "one", *pool):
        wait_until("a placeholder", lambda: lab.system_pods("placeholder"))
        real, idle = (found["spec"]["containers"][0]["resources"] for found in (pod, *lab.system_pods("placeholder")))
        assert idle["requests"] == real["requests"]

        lab.hardware(one=[gpus.l4()], two=[gpus.l4()])
        wait_until("the new node", lambda: ready_label in lab.labels("two") and not lab.system_pods("placeholder"))
        assert is_guarded()
        try:
            drain_gpu_pods(lab, "one", "--delete-emptydir-data")
            wait_until(
                "the move", lambda: [p["spec"]["nodeName"] for p in lab.pods("double") if is_serving(p)] == ["two"]
            )
        finally:
            lab.cluster.kubectl("uncordon", "one")
        wait_until("the guard to be lifted", lambda: not is_guarded())
    assert lab.infer("double", tiny.X).tolist() == [[2, 4, 6, 8]]
