"""What the router gains and costs. docs/project/benchmarks.md has the method."""

import asyncio
import secrets
import statistics
import threading
import time
from collections.abc import Callable, Iterable

from e2e.bench.goodput import goodput
from e2e.bench.replica_start import replica_start_seconds
from e2e.clients.load import steady_load
from e2e.cluster.provider import get_cluster
from e2e.cluster.shell import wait_until
from e2e.harness.changes import harmless_env
from e2e.harness.fleet import Credentials, accepts, connect
from e2e.harness.lab import Lab, open_lab
from e2e.harness.routers import await_pods, await_steady_speeds, by_class
from e2e.models import tiny
from e2e.simulation import gpus
from enginefleet.api.names import GPU_CLASS_LABEL, ROLE_LABEL
from enginefleet.kube.kinds import NETWORK_POLICY

_PASS_MILLISECONDS = {"a100-sxm4-40gb-sm80": 80, "l4-sm89": 40, "rtx-3090-sm86": 20, "rtx-4090-sm89": 10}
_LIMIT_SECONDS = 10 * max(_PASS_MILLISECONDS.values()) / 1000
_PAIRS, _WAKES = 500, 3


def measure() -> dict[str, float]:
    figures: dict[str, float] = {}
    with open_lab(get_cluster("bench")) as lab:
        lab.install({"agent": {"checkIntervalSeconds": 30}})  # the chart's default
        for part in (_goodputs, _one_class):
            lab.new_namespace()
            figures |= (found := part(lab))
            print(found, flush=True)
            lab.clear()
    return figures


def _goodputs(lab: Lab) -> dict[str, float]:
    kinds = (gpus.a100(), gpus.l4(), gpus.rtx_3090(), gpus.rtx_4090())
    four = [gpu.but(pass_milliseconds=wait) for gpu, wait in zip(kinds, _PASS_MILLISECONDS.values(), strict=True)]
    lab.hardware(one=four[:1], two=four[1:2], three=four[2:])
    # Without batching, a pod's capacity is one request for each pass, whatever the load.
    lab.serve_as_is("model", tiny.times(2), replicas=4, triton={"dynamicBatching": {"enabled": False}})
    lab.wait_ready("model", 240)
    await_steady_speeds(lab, "model")
    time.sleep(2)  # for the last speed to reach the routers
    routers = await_pods(lab, "router", 2)
    known = dict.fromkeys(_PASS_MILLISECONDS, 1)
    wait_until("the routers to know each pod's class", lambda: all(by_class(one, "pods") == known for one in routers))
    pods = {pod["metadata"]["labels"][GPU_CLASS_LABEL]: pod["status"]["podIP"] for pod in lab.pods("model")}
    nominal = {name: 1000 / wait for name, wait in _PASS_MILLISECONDS.items()}
    total = sum(nominal.values())

    with lab.address("model", "http") as service:
        own = _goodputs_of((f"{pods[name]}:8000", 0.3 * rate, 1.1 * rate) for name, rate in nominal.items())
        (routed,) = _goodputs_of([(service, 0.3 * total, 1.1 * total)])
        lab.edit("model", router={"enabled": False})
        lab.wait_ready("model")
        time.sleep(2)  # for kube-proxy
        (plain,) = _goodputs_of([(service, 0.1 * total, 0.5 * total)])
    return {f"router_pod_{name}_rps": rate for name, rate in zip(nominal, own, strict=True)} | {
        "router_goodput_rps": routed,
        "router_plain_goodput_rps": plain,
        "router_goodput_share": routed / sum(own),
        "router_gain": routed / plain,
    }


def _goodputs_of(searches: Iterable[tuple[str, float, float]]) -> list[float]:
    async def side_by_side() -> list[float]:
        return await asyncio.gather(*(goodput(address, _LIMIT_SECONDS, low, high) for address, low, high in searches))

    rates = asyncio.run(side_by_side())
    assert all(rates), f"a search found no rate that passes: {rates}"
    return rates


def _one_class(lab: Lab) -> dict[str, float]:
    lab.hardware(one=[gpus.l4() for _ in range(3)])
    lab.serve_as_is("model", tiny.times(2))
    lab.wait("model", lambda status: status.history.last_good)
    return _added_latency(lab) | _failures(lab) | _wakes(lab)


def _added_latency(lab: Lab) -> dict[str, float]:
    token = secrets.token_hex(32)
    lab.apply_secret(lab.namespace, "tokens", {"bench": token})
    _set_tokens(lab, "tokens")
    # With tokens only the routers may reach a pod, so the baseline needs a policy of its own.
    clients = [{"from": [{"ipBlock": {"cidr": lab.cluster.client_range}}]}]
    spec = {"podSelector": {"matchLabels": {ROLE_LABEL: "server"}}, "ingress": clients}
    lab.kube.create(NETWORK_POLICY, NETWORK_POLICY.manifest({"namespace": lab.namespace, "name": "direct"}, spec=spec))
    (pod,), figures = lab.pods("model"), {}
    wait_until("the policy to admit the baseline", lambda: accepts(f"{pod['status']['podIP']}:8000"))
    for protocol, port in {"http": 8000, "grpc": 8001}.items():
        with (
            lab.address("model", protocol) as service,
            connect(service, protocol, "model", Credentials(token)) as routed,
            connect(f"{pod['status']['podIP']}:{port}", protocol, "model") as direct,
        ):
            pairs = [[_seconds(infer, tiny.X) for infer in (routed, direct)] for _ in range(_PAIRS)]
        through, straight = (1000 * statistics.median(side) for side in zip(*pairs, strict=True))
        figures |= {f"router_direct_{protocol}_ms": straight, f"router_added_{protocol}_ms": through - straight}
    lab.kubectl("delete", "networkpolicy", "direct")
    _set_tokens(lab, None)
    return figures | {"router_added_ms": max(figures["router_added_http_ms"], figures["router_added_grpc_ms"])}


def _set_tokens(lab: Lab, secret: str | None) -> None:
    old = await_pods(lab, "router", 2)
    lab.edit("model", access={"tokenSecretName": secret})
    await_pods(lab, "router", 2, but=old)
    lab.wait_ready("model")


def _failures(lab: Lab) -> dict[str, float]:
    pause = threading.Event()
    with steady_load(lab, "model", pause=pause) as tallies:

        def await_answers(factor: float) -> None:
            before = {protocol: tally.factors[factor] for protocol, tally in tallies.items()}
            wait_until(
                "answers", lambda: all(tallies[key].factors[factor] > count + 10 for key, count in before.items())
            )

        await_answers(2)
        old = lab.pods("model")
        lab.edit("model", env=harmless_env())
        await_pods(lab, "server", 1, but=old)

        old = lab.pods("model")
        lab.edit("model", storageUri=lab.host(tiny.times(3)), canaryTrafficPercent=30)
        await_answers(3)
        lab.edit("model", canaryTrafficPercent=None)
        await_pods(lab, "server", 1, but=old)
        lab.wait_ready("model")

        old = lab.pods("model", "router")
        lab.kubectl("rollout", "restart", "deployments", "--selector=enginefleet.dev/role=router")
        await_pods(lab, "router", 2, but=old)

        old = lab.pods("model", "router")
        lab.edit("model", sleepAfterSeconds=3)
        await_pods(lab, "router", 2, but=old)

        await_answers(3)
        pause.set()
        _await_sleep(lab)
        pause.clear()
        await_answers(3)
    for tally in tallies.values():
        print(*tally.failures, sep="\n")
    answered = {f"router_{protocol}_answered": tally.factors.total() for protocol, tally in tallies.items()}
    return answered | {"router_failed_requests": sum(len(tally.failures) for tally in tallies.values())}


def _wakes(lab: Lab) -> dict[str, float]:
    wakes = []
    with lab.address("model", "http") as service:
        for _ in range(_WAKES):
            _await_sleep(lab)
            with connect(service, "http", "model") as infer:
                wakes.append(_seconds(infer, tiny.X))
    lab.edit("model", sleepAfterSeconds=None)
    lab.wait_ready("model")
    await_pods(lab, "router", 2)
    wake, start = statistics.median(wakes), replica_start_seconds(lab, "model")
    return {"wake_s": wake, "wake_replica_s": start, "wake_ratio": wake / start}


def _await_sleep(lab: Lab) -> None:
    lab.wait("model", lambda status: status.state == "Sleeping")
    await_pods(lab, "server", 0)


def _seconds(work: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started
