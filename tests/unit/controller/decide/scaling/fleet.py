"""The benchmark's fleet in the toy cluster: two GPUs each at speeds 1, 2, 4 and 8."""

from tests.unit.controller.toy.cluster import Cluster
from tests.unit.controller.world import SETTINGS, gpu

GPUS = {
    "t4": gpu("Tesla T4", 75),
    "l4": gpu("NVIDIA L4", 89),
    "a100": gpu("NVIDIA A100", 80),
    "h100": gpu("NVIDIA H100", 90),
}
T4, L4, A100, H100 = (found.gpu_class for found in GPUS.values())
PASS_SECONDS = {T4: 0.2, L4: 0.1, A100: 0.05, H100: 0.025}
PRICES = {T4: 0.5, L4: 0.8, A100: 4, H100: 7}
WINDOW = 20
STEPS = ("ScaledUp", "ScaledDown", "Moved")


def fleet(prices=PRICES, settings=SETTINGS, **counts):
    counts = counts or dict.fromkeys(GPUS, 2)
    cluster = Cluster(
        {name: [GPUS[name]] * count for name, count in counts.items()}, settings.replace(gpu_prices=prices)
    )
    cluster.agents.pass_seconds |= PASS_SECONDS
    return cluster


def scaled(cluster=None, autoscaling=None, **spec):
    options = {"maxReplicas": 8, "targetLatencyMs": 2000, "scaleDownAfterSeconds": WINDOW} | (autoscaling or {})
    return (cluster or fleet()).serve(autoscaling=options, rollout={"minReadySeconds": 5, "drainSeconds": 3}, **spec)
