"""A real API server accepts what the chart renders and the examples hold."""

from functools import partial

import pytest
import yaml

from e2e.cluster.control_plane import api_server, create_crds
from tests.chart.helm import NAMESPACE, PRESETS, ROOT, render, run

EXAMPLES = ROOT / "examples"
# The others configure other programs, and are no objects of the API.
MANIFESTS = sorted(
    path for path in EXAMPLES.rglob("*.yaml") if not path.name.endswith((".values.yaml", ".kubeadm.yaml"))
)
OTHER_BRANCHES = (
    "--set=serving.dra.enabled=true,agent.gpuAccess.privileged=false,monitoring.dashboard.enabled=true",
    "--set=engineStore.uri=s3://bucket/engines,engineStore.secretName=store,imagePullSecrets[0].name=pull",
    "--set=agent.priorityClassName=high,operator.priorityClassName=high,agent.nodeSelector=null,mps.enabled=true",
)


@pytest.fixture(scope="module")
def kubectl():
    with api_server() as kubeconfig:
        cache = kubeconfig.parent / "cache"
        call = partial(run, "kubectl", f"--kubeconfig={kubeconfig}", f"--cache-dir={cache}", f"--namespace={NAMESPACE}")
        call("create", "namespace", NAMESPACE)
        create_crds(kubeconfig)
        yield call


def assert_accepted(kubectl, manifests):
    told = kubectl("create", "--dry-run=server", "--validate=strict", "--filename=-", stdin=yaml.dump_all(manifests))
    assert told.count("created (server dry run)") == len(manifests) > 0


@pytest.mark.parametrize("preset", PRESETS, ids=lambda path: path.stem)
def test_preset(kubectl, preset):
    assert_accepted(kubectl, render(f"--values={preset}"))


def test_what_no_preset_turns_on(kubectl):
    assert_accepted(kubectl, render(*OTHER_BRANCHES))


@pytest.mark.parametrize("example", MANIFESTS, ids=lambda path: path.stem)
def test_example(kubectl, example):
    # The Gateway API has CRDs of its own, on which e2e/scenarios/test_gateway.py runs that example.
    manifests = [each for each in yaml.safe_load_all(example.read_text()) if "gateway." not in each["apiVersion"]]
    assert_accepted(kubectl, [each | {"metadata": each["metadata"] | {"namespace": NAMESPACE}} for each in manifests])


def test_the_autoscaler_targets_a_scale_subresource(kubectl):
    target = yaml.safe_load((EXAMPLES / "hpa.yaml").read_text())["spec"]["scaleTargetRef"]
    model = yaml.safe_load((EXAMPLES / "minilm.yaml").read_text())
    assert target == {"apiVersion": model["apiVersion"], "kind": model["kind"], "name": model["metadata"]["name"]}
    name = f"{target['kind']}/scaled"
    kubectl("create", "--filename=-", stdin=yaml.dump(model | {"metadata": {"name": "scaled"}}))
    kubectl("scale", name, "--replicas=7")
    assert kubectl("get", name, "--output=jsonpath={.spec.replicas}") == "7"
