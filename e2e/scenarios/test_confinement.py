"""What a build and a tenant's root pod can reach on a node, with the agent privileged and not."""

import json
from pathlib import Path

import pytest

from e2e.cluster.shell import wait_until
from e2e.models import tiny
from e2e.simulation import gpus

pytestmark = pytest.mark.long


@pytest.mark.parametrize("privileged", [True, False])
def test_a_build_has_only_loopback_and_no_privilege(lab, reinstall, privileged):
    reinstall({"agent": {"gpuAccess": {"privileged": privileged}}})
    lab.hardware(one=[gpus.l4().but(build_seconds=4)])
    lab.serve("double", tiny.times(2), replicas=0)
    for step in ("build", "verify"):
        wait_until(f"the {step} child", lambda step=step: lab.processes("one", f"enginefleet.engine.onnx.{step}"))
        child = Path(f"/proc/{lab.processes('one', f'enginefleet.engine.onnx.{step}')[0].pid}")
        assert (child / "net/route").read_text().splitlines()[1:] == []
        assert {"NoNewPrivs:\t1", f"CapPrm:\t{0:016}"} <= set((child / "status").read_text().splitlines())
    lab.wait("double", lambda status: any(entry.state == "Ready" for entry in status.gpu_classes))


def test_a_root_pods_writes_are_undone_from_the_cache(lab):
    lab.hardware(one=[gpus.l4()])
    lab.serve("double", tiny.times(2))
    revision = lab.wait_ready("double").serving_revision
    plan = next(lab.cache("one", "revisions", revision).rglob("model.plan"))
    before = plan.read_bytes()

    lab.kubectl("label", "namespace", lab.namespace, "--overwrite", "pod-security.kubernetes.io/enforce=baseline")
    script = "cd /engines/engines/* && echo x >repository/double/1/model.plan && echo {} >manifest.json"
    container = {"name": "root", "image": lab.images.triton, "command": ["sh", "-c", script]}
    spec = {
        "nodeName": "one",
        "containers": [container | {"volumeMounts": [{"name": "engines", "mountPath": "/engines"}]}],
        "volumes": [{"name": "engines", "persistentVolumeClaim": {"claimName": revision}}],
    }
    lab.kubectl("run", "root", "--image=unused", "--restart=Never", f"--overrides={json.dumps({'spec': spec})}")
    lab.kubectl("wait", "pod/root", "--for=jsonpath={.status.phase}=Succeeded", "--timeout=60s")
    lab.kubectl("delete", "pod/root")

    wait_until("the repair", lambda: lab.engines("one", revision)[0].origin == "Cache")
    assert plan.read_bytes() == before
    lab.wait_ready("double")
    assert lab.infer("double", tiny.X).tolist() == [[2, 4, 6, 8]]
