"""A runtime for language models, and a private hub from which the examples get their checkpoints."""

import pytest
import yaml

from e2e.cluster.shell import REPOSITORY
from e2e.simulation.llm_bases import ENGINE_VERSION, tensorrt_version
from tests.servers.hub import HubServer

TOKEN = "hf_private"


def runtime(built, version):
    values = {
        "tritonImage": built.triton,
        "builderImage": built.builder,
        "tensorrtLlmVersion": version,
        "tensorrtVersion": tensorrt_version(version),
        "nodeSelector": {"kubernetes.io/hostname": "one"},
    }
    return {"runtimes": {"llm": {key: value for key, value in values.items() if value}}}


@pytest.fixture(scope="module")
def hub(shared_lab):
    with HubServer(shared_lab.cluster.host_address) as server:
        shared_lab.install(runtime(shared_lab.llm, ENGINE_VERSION))
        yield server
        shared_lab.install()


@pytest.fixture
def apply_example(lab, hub):
    """Applies examples/NAME.yaml, with this checkpoint as the private repository that it names."""

    def apply(name, checkpoint, more=None, **limits):
        spec = yaml.safe_load((REPOSITORY / f"examples/{name}.yaml").read_text())["spec"] | (more or {})
        hub.publish(spec["storageUri"].removeprefix("hf://"), checkpoint, token=TOKEN)
        variables = {"HF_ENDPOINT": f"http://hub.test:{hub.port}", "HF_TOKEN": TOKEN}
        lab.apply_secret(lab.namespace, "hub", variables)
        spec["build"]["llm"] |= limits
        spec |= {"secretName": "hub", "rollout": {"drainSeconds": 3, "minReadySeconds": 1}}
        lab.apply(name, **spec)

    return apply
