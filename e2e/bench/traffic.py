"""What clients see of rollouts and of overload, with default settings. docs/project/benchmarks.md has the method."""

import asyncio

from e2e.clients import overload
from e2e.cluster.provider import get_cluster
from e2e.harness.changes import change_everything
from e2e.harness.lab import Lab, open_lab
from e2e.models import tiny
from e2e.simulation import gpus

_PASS_MILLISECONDS, _TIMES_THE_CAPACITY, _SECONDS = 100, 3, 60


def measure() -> dict[str, float]:
    figures: dict[str, float] = {}
    with open_lab(get_cluster("bench")) as lab:
        for part in (_overload, _rollouts):
            lab.new_namespace()
            figures |= (found := part(lab))
            print(found, flush=True)
            lab.clear()
    return figures


def _overload(lab: Lab) -> dict[str, float]:
    lab.hardware(one=[gpus.l4().but(pass_milliseconds=_PASS_MILLISECONDS)])
    # Without batching, the pod's capacity is one request for each pass, whatever the load.
    lab.serve_as_is("model", tiny.times(2), triton={"dynamicBatching": {"enabled": False}})
    lab.wait_ready("model")
    (pod,) = lab.pods("model")
    burst = asyncio.run(overload.over_grpc(f"{pod['status']['podIP']}:8001", rate=1000, seconds=0.1))
    assert {outcome.status for outcome in burst} == {"200"}
    capacity = (len(burst) - 1) / (max(one.ended for one in burst) - min(one.ended for one in burst))

    figures = {"overload_capacity_rps": capacity}
    for protocol, load in {"http": overload.over_http, "grpc": overload.over_grpc}.items():
        with lab.address("model", protocol) as address:
            outcomes = asyncio.run(load(address, _TIMES_THE_CAPACITY * capacity, _SECONDS))
        answered = [outcome for outcome in outcomes if outcome.status == "200"]
        refused = [outcome for outcome in outcomes if outcome.status == "503"]
        figures |= {
            f"overload_{protocol}_share": sum(one.ended <= _SECONDS for one in answered) / _SECONDS / capacity,
            f"overload_{protocol}_refused": len(refused),
            f"overload_{protocol}_other_errors": len(outcomes) - len(answered) - len(refused),
            f"overload_{protocol}_longest_s": max(outcome.ended - outcome.began for outcome in outcomes),
        }
    return figures | {"overload_goodput_share": min(figures["overload_http_share"], figures["overload_grpc_share"])}


def _rollouts(lab: Lab) -> dict[str, float]:
    tallies = change_everything(lab, with_default_waits=True)
    figures = {"rollout_failed_requests": sum(len(tally.failures) for tally in tallies.values())}
    for client, tally in tallies.items():
        figures[f"rollout_{client}_failed"] = len(tally.failures)
        figures[f"rollout_{client}_answered"] = tally.factors.total()
    return figures
