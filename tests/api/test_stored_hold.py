"""The changelog's step for models in which the API server stored 0.2.0's `holdOnInterfaceChange: false`."""

import json
import os
import re
import subprocess

import pytest

from e2e.cluster import toolchain
from e2e.cluster.control_plane import api_server
from e2e.cluster.shell import REPOSITORY, run, wait_until
from enginefleet.api.model import InferenceModel
from enginefleet.kube import kinds

pytestmark = pytest.mark.long
RELEASES = {"0.1.0": "31f67c6", "0.2.0": "448ae02"}
ROLLOUT = {"rollout": {"drainSeconds": 30}}


@pytest.mark.parametrize("is_run_before_the_upgrade", [True, False])
def test_the_upgrade_step_turns_the_hold_on_wherever_the_old_default_was_stored(is_run_before_the_upgrade):
    blocks = re.findall(r"```sh\n(.*?)```", (REPOSITORY / "CHANGELOG.md").read_text(), re.DOTALL)
    (step,) = (block for block in blocks if "holdOnInterfaceChange" in block)
    with api_server() as kubeconfig:
        binary = toolchain.binary("kubectl")

        def kubectl(*arguments, **more):
            return run(binary, f"--kubeconfig={kubeconfig}", f"--cache-dir={kubeconfig.parent}/c", *arguments, **more)

        def apply(name, *flags, **spec):
            model = kinds.INFERENCE_MODEL.manifest({"name": name}, spec={"storageUri": "s3://b/m.onnx"} | spec)
            return json.loads(kubectl("apply", *flags, "-f=-", "-o=json", input=json.dumps(model)))["spec"]

        def install(crd, default):
            kubectl("apply", "--server-side", "--force-conflicts", "-f=-", input=crd)
            probe = lambda: apply("probe", "--dry-run=server", **ROLLOUT)["rollout"]  # noqa: E731
            wait_until("the CRD", lambda: probe().get("holdOnInterfaceChange") is default)

        def released(version):
            return run("git", "-C", REPOSITORY, "show", f"{RELEASES[version]}:crds/inferencemodels.yaml")

        def not_held():
            models = map(InferenceModel.model_validate, json.loads(kubectl("get", "imodel", "-o=json"))["items"])
            return {model.name for model in models if not model.spec.rollout.hold_on_interface_change}

        def run_step():
            environment = {"PATH": f"{binary.parent}:{os.environ['PATH']}", "HOME": str(kubeconfig.parent)}
            subprocess.run(["sh", "-ec", step], env=environment | {"KUBECONFIG": str(kubeconfig)}, check=True)

        install(released("0.1.0"), None)
        for name in ("old", "old-with-new-status"):
            apply(name, **ROLLOUT)
        install(released("0.2.0"), False)
        kubectl("patch", "imodel/old-with-new-status", "--subresource=status", "--type=merge", '-p={"status":{}}')
        apply("plain")
        apply("applied", **ROLLOUT)
        apply("applied-server-side", "--server-side", **ROLLOUT)

        if is_run_before_the_upgrade:
            run_step()
        install((REPOSITORY / "crds/inferencemodels.yaml").read_text(), True)
        if not is_run_before_the_upgrade:
            assert not_held() == {"old-with-new-status", "applied", "applied-server-side"}
            run_step()
        assert not_held() == set()

        # The next sync of the same manifests meets no conflict, and does not bring the old value back.
        apply("applied", **ROLLOUT)
        apply("applied-server-side", "--server-side", **ROLLOUT)
        assert not_held() == set()
