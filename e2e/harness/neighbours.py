"""Models of several tenants on shared GPUs, and what they go through in scenarios and benchmarks."""

from collections.abc import Sequence
from contextlib import ExitStack

import yaml

from e2e.clients.load import Tally, steady_load
from e2e.harness.changes import BAD_ENV
from e2e.harness.fleet import CHART, is_ready
from e2e.harness.lab import Lab
from e2e.models import tiny
from e2e.simulation import gpus
from e2e.simulation.gpus import Fixture, Gpu

MECHANISMS = ("time-slicing", "dra")
SHARING = {"enabled": True}
_PRESETS = {"time-slicing": "time-slicing.yaml", "dra": "dra-sharing.yaml"}
_TENANTS, _MODELS_EACH = 3, 4
# A node has the machine's two cores.
_LITTLE_CPU = {"resources": {"requests": {"cpu": "50m"}}, "router": {"resources": {"requests": {"cpu": "10m"}}}}
_GPU_MIB = 8192  # one is too small for twelve models and a successor's verification


def share_gpus(lab: Lab, mechanism: str, **nodes: Sequence[Gpu]) -> None:
    """Set the nodes and the chart up as the manual says."""
    # The scheduler of Kubernetes 1.34 measures every share against the first GPU of its ResourceSlice.
    claims = {"dra": "memory", "slice_per_gpu": True}
    offer = claims if mechanism == "dra" else {"resource": "nvidia.com/gpu.shared", "replicas": 16}
    lab.hardware(**{name: Fixture(tuple(cards), **offer) for name, cards in nodes.items()})
    lab.install(yaml.safe_load((CHART / "presets" / _PRESETS[mechanism]).read_text()))


def twelve_on_two_gpus(lab: Lab, mechanism: str) -> dict[str, dict[str, Tally]]:
    """An edit, a failing edit and a wake, each in another namespace. Returns what each model's clients saw."""
    share_gpus(lab, mechanism, one=[gpus.l4().but(memory_mib=_GPU_MIB) for _ in range(2)])
    with ExitStack() as stack:
        tenants = [stack.enter_context(lab.other_tenant()) for _ in range(_TENANTS)]
        models = {f"m{index}": tenants[index % _TENANTS] for index in range(_TENANTS * _MODELS_EACH)}
        for factor, (name, tenant) in enumerate(models.items(), 1):
            sleep = {"sleepAfterSeconds": 20} if name == "m2" else {}
            tenant.serve(name, tiny.times(factor), sharing=SHARING, **_LITTLE_CPU, **sleep)
        for name, tenant in models.items():
            tenant.wait(name, lambda status: is_ready(status) and not status.history.roll, 600)
        edited, broken, sleeper = tenants
        others = {name: tenant.pod_names(name) for name, tenant in models.items() if name not in ("m0", "m2")}
        tallies = {
            name: stack.enter_context(steady_load(tenant, name, every_seconds=0.5))
            for name, tenant in models.items()
            if name != "m2"
        }

        first = edited.model("m0").status.serving_revision
        edited.edit("m0", storageUri=lab.host(tiny.times(100)))
        edited.wait("m0", lambda status: is_ready(status) and status.serving_revision != first, 300)

        broken.edit("m1", env=BAD_ENV, rollout={"progressDeadlineSeconds": 20})
        broken.wait("m1", lambda status: status.history.failed_rollout and status.replicas == 1, 300)

        sleeper.wait("m2", lambda status: status.state == "Sleeping" and not status.replicas)
        assert sleeper.infer("m2", tiny.X).tolist() == [[3, 6, 9, 12]]

        assert {name: models[name].pod_names(name) for name in others} == others
        for gpu in broken.model("m1").status.shared_gpus:
            assert {*gpu.models} <= {name for name, tenant in models.items() if tenant is broken}
            assert gpu.other_models
        print(lab.kubectl("get", "gpunodes", "-o=wide"), broken.cli("status", "m1"), sep="\n")
    return tallies
