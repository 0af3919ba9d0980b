"""Sets up one cluster and one model, and runs each contender on them."""

import asyncio
import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from e2e.bench.autoscale import contenders, gpu_usage, traces
from e2e.bench.autoscale.contenders import MODEL
from e2e.bench.autoscale.hardware import CLASS_OF_NODE, CLASSES, TARGET_SECONDS, peak_rate
from e2e.bench.autoscale.results import Run, best_hpa
from e2e.bench.replica_start import replica_start_seconds
from e2e.clients import open_loop
from e2e.cluster.provider import get_cluster
from e2e.cluster.shell import wait_until
from e2e.harness.lab import Lab, open_lab
from e2e.harness.routers import await_pods, await_steady_speeds, total
from e2e.models import tiny

_WARM_UP_SECONDS = 30
_STEPS, _STEP_FACTOR, _STEP_SECONDS = 3, 4, 20


def measure(trace: Sequence[float] | None = None) -> dict[str, float]:
    """A trace has the requests in each second. Without one, the benchmark makes its own, and also measures a step."""
    rates = rates_of(trace)
    print(f"Five runs of up to {_WARM_UP_SECONDS + len(rates)} s each, with a peak of {peak_rate():.1f} a second")
    with open_fleet() as lab:
        ours = run_ours(lab, rates)
        steps = {} if trace else measure_steps(lab)
        target, theirs = best_hpa(lambda target, needed: run_hpa(lab, rates, target, needed), ours.on_time)
    return steps | {
        "autoscale_largest_rise": traces.largest_rise(rates) / peak_rate(),
        "autoscale_on_time": ours.on_time,
        "autoscale_cost": ours.cost,
        "autoscale_least_cost": ours.least_cost,
        "autoscale_cost_ratio": ours.cost / ours.least_cost,
        "autoscale_hpa_target": target,
        "autoscale_hpa_on_time": theirs.on_time,
        "autoscale_hpa_cost": theirs.cost,
        "autoscale_hpa_cost_ratio": ours.cost / theirs.cost,
    }


def rates_of(trace: Sequence[float] | None = None) -> list[float]:
    return traces.shrunk(trace or traces.smooth_hour(), peak_rate())


@contextmanager
def open_fleet(*, keep: bool = False) -> Iterator[Lab]:
    """Gives a lab in which every node holds the model. With `keep`, the cluster stays up for the next call."""
    with open_lab(get_cluster("autoscale"), keep=keep, nodes=list(CLASS_OF_NODE)) as lab:
        lab.hardware(**{node: gpu.cards() for node, gpu in CLASS_OF_NODE.items()})
        prices = {gpu.name: gpu.price for gpu in CLASSES}
        lab.install({"gpuPrices": prices, "agent": {"checkIntervalSeconds": 30}})  # the chart's default
        lab.new_namespace()
        lab.serve_as_is(
            MODEL,
            tiny.times(2),
            triton={"dynamicBatching": {"enabled": False}},
            rollout={"drainSeconds": 3, "minReadySeconds": 2},
        )
        lab.wait(MODEL, lambda status: status.engines == f"{len(CLASSES)}/{len(CLASSES)}", 300)
        await_steady_speeds(lab, MODEL)
        status = lab.wait(MODEL, lambda status: status.history.last_good)
        speeds = {found.name: (found.speed.requests_per_second, found.speed.shape) for found in status.gpu_classes}
        assert speeds.keys() == prices.keys(), speeds
        print(f"Verification measured these requests a second, at these shapes: {speeds}", flush=True)
        yield lab


def run_ours(lab: Lab, rates: Sequence[float]) -> Run:
    run = _run(lab, contenders.enginefleet(lab), rates, rates[0])
    print(f"enginefleet: {run.summary()}\n{run.timeline()}", flush=True)
    return run


def run_hpa(lab: Lab, rates: Sequence[float], target: float, needed: float = 0) -> Run:
    """Gives up once the share on time can no longer reach `needed`."""
    run = _run(lab, contenders.hpa(lab, target), rates, rates[0], needed=needed)
    print(f"HPA at {target:.2f} in flight: {run.summary()}\n{run.timeline(3 * traces.MINUTE)}", flush=True)
    return run


def measure_steps(lab: Lab) -> dict[str, float]:
    peak, recoveries = peak_rate(), []
    for seed in range(_STEPS):
        run = _run(lab, contenders.enginefleet(lab), [peak] * _STEP_SECONDS, peak / _STEP_FACTOR, seed=seed)
        recoveries.append(run.last_late_moment)
        print(f"Step: the last miss was due after {recoveries[-1]:.1f} s\n{run.timeline(1)}", flush=True)
    _start_afresh(lab)
    recovery, start = statistics.median(recoveries), replica_start_seconds(lab, MODEL)
    figures = {"autoscale_step_s": recovery, "autoscale_replica_s": start, "autoscale_step_ratio": recovery / start}
    print(figures, flush=True)
    return figures


def _run(
    lab: Lab,
    contender: AbstractContextManager[None],
    rates: Sequence[float],
    warm_up_rate: float,
    *,
    needed: float = 0,
    seed: int = 0,
) -> Run:
    moments = list(traces.arrivals([*[warm_up_rate] * _WARM_UP_SECONDS, *rates], -_WARM_UP_SECONDS, seed))
    planned = sum(moment >= 0 for moment in moments)
    _start_afresh(lab)
    with lab.address(MODEL, "http") as address, gpu_usage.watching(lab.cluster) as usage, contender:
        start = time.monotonic() + _WARM_UP_SECONDS
        calls = asyncio.run(open_loop.send(address, start, moments, TARGET_SECONDS, (1 - needed) * planned))
        if len(calls) == planned:
            time.sleep(max(start + len(rates) - time.monotonic(), 0))  # an idle end of the trace costs too
    return Run(rates, start, planned, calls, usage)


def _start_afresh(lab: Lab) -> None:
    """Leaves one new pod where the scheduler puts it, so that no run inherits another's choice of GPUs."""
    lab.edit(MODEL, replicas=0)
    await_pods(lab, "server", 0)
    lab.edit(MODEL, replicas=1)
    await_pods(lab, "server", 1)
    routers = await_pods(lab, "router", 2)
    lab.wait_ready(MODEL)
    wait_until("the routers to reach the pod", lambda: all(total(router, "pods") == 1 for router in routers))
