"""Changes that scenarios and benchmarks make to a model."""

import secrets

from e2e.clients.load import Tally, steady_load
from e2e.harness.fleet import Json, is_ready, runtime_values
from e2e.harness.lab import Lab
from e2e.harness.routers import await_pods
from e2e.models import tiny
from e2e.simulation import gpus
from e2e.simulation.bases import NEXT_TENSORRT_VERSION

BAD_ENV = [{"name": "CUDA_VISIBLE_DEVICES", "value": "GPU-none"}]


def harmless_env() -> list[Json]:
    """New each time, so that pods are replaced and nothing is built."""
    return [{"name": "EDIT", "value": secrets.token_hex(4)}]


def change_everything(lab: Lab, *, with_default_waits: bool = False) -> dict[str, Tally]:
    """A model change, a failed change and a runtime upgrade, under load. Leaves the chart upgraded."""
    lab.hardware(one=[gpus.l4()], two=[gpus.l4()])
    (lab.serve_as_is if with_default_waits else lab.serve)("model", tiny.times(2), replicas=2)
    first = lab.wait_ready("model").serving_revision
    lab.infer("model", tiny.X)

    with steady_load(lab, "model") as tallies:
        good = lab.host(tiny.times(3))
        lab.edit("model", storageUri=good)
        second = _await_roll(lab, first)

        pods = lab.pod_names("model")
        lab.edit("model", storageUri=lab.host(tiny.unknown_operator()))
        held = lab.wait("model", lambda status: status.condition("Stalled"))
        assert held.state == "Degraded"
        assert held.serving_revision == second
        assert lab.pod_names("model") == pods
        lab.edit("model", storageUri=good)
        assert lab.wait_ready("model").serving_revision == second
        assert lab.pod_names("model") == pods

        lab.install({"runtimes": {"default": runtime_values(lab.upgraded, NEXT_TENSORRT_VERSION)}})
        _await_roll(lab, second)
        for pod in lab.pods("model"):
            assert pod["spec"]["containers"][0]["image"] == lab.upgraded.triton
            assert [plan["version"] for plan in lab.mounted_plans(pod)] == [NEXT_TENSORRT_VERSION]
        await_pods(lab, "server", 2)
    return tallies


def _await_roll(lab: Lab, old: str) -> str:
    def has_rolled_out(status) -> bool:
        for pod in lab.pods("model"):
            if node := pod["spec"].get("nodeName"):  # built first, rolled after
                assert lab.cache(node, "revisions", pod["metadata"]["labels"]["enginefleet.dev/revision"]).is_dir()
        return is_ready(status) and status.serving_revision != old and status.available_replicas == 2

    return lab.wait("model", has_rolled_out, 300).serving_revision
