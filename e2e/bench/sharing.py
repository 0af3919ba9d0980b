"""How many GPUs 200 small models use in the toy cluster, and what twelve lose while their neighbours change."""

import math
import random
from unittest import mock

from e2e.cluster.provider import get_cluster
from e2e.harness.lab import open_lab
from e2e.harness.neighbours import MECHANISMS, twelve_on_two_gpus
from enginefleet.controller.reconcile import router_client
from tests.unit.controller.toy.sharing import GPU, USABLE_MIB, SharingCluster

_MODELS, _TENANTS, _GPUS, _SECONDS = 200, 10, 60, 1800
# The mechanism, and the GPUs of each node
_FLEETS = {"sliced": ("time-slicing", 1), "sliced_by_four": ("time-slicing", 4), "dra_by_four": ("dra", 4)}


def models(seed: int = 0) -> list[tuple[int, float]]:
    """Returns each model's memory and load. Most are light, and one in ten keeps a good part of a GPU busy."""
    chance = random.Random(seed)

    def between(low: float, high: float) -> float:
        return low * (high / low) ** chance.random()

    ranges = chance.choices([(0.001, 0.05), (0.05, 0.3), (0.3, 0.75)], weights=[7, 2, 1], k=_MODELS)
    return [(round(between(600, 8000)), round(between(*span), 3)) for span in ranges]


def measure_fleet(mechanism: str, gpus_per_node: int, seed: int = 0) -> dict[str, float]:
    """Applies all models at once. A model's load shows only once it serves, as in a real cluster."""
    sizes = {f"m{index}": size for index, size in enumerate(models(seed))}
    cluster = SharingCluster(mechanism, {f"n{n:02}": [GPU] * gpus_per_node for n in range(_GPUS // gpus_per_node)})
    with mock.patch.object(router_client, "read", cluster.routers.read):
        for index, (name, (mib, load)) in enumerate(sizes.items()):
            cluster.add(name, mib, f"team-{index % _TENANTS}", load, router={"replicas": 1})
        cluster.run(_SECONDS)
    if missing := [name for name in sizes if not cluster.serving(name)]:
        raise RuntimeError(f"these models do not serve: {missing}")
    memory, load = (sum(each) for each in zip(*sizes.values(), strict=True))
    layout = cluster.layout().values()
    return {
        "gpus": len(layout),
        "gpu_ratio": len(layout) / math.ceil(max(memory / USABLE_MIB, load)),
        "highest_load": max(sum(sizes[name][1] for name in names) for names in layout),
        "moves": len(cluster.events("Moved")),
    }


def measure() -> dict[str, float]:
    return measure_packing() | measure_neighbours()


def measure_neighbours() -> dict[str, float]:
    tallies = []
    with open_lab(get_cluster("bench")) as lab:
        for mechanism in MECHANISMS:
            seen = twelve_on_two_gpus(lab, mechanism)
            tallies += [tally for clients in seen.values() for tally in clients.values()]
            lab.clear()
    return {
        "sharing_failed_requests": sum(len(tally.failures) for tally in tallies),
        "sharing_answered_requests": sum(tally.factors.total() for tally in tallies),
    }


def measure_packing() -> dict[str, float]:
    fleets = {name: measure_fleet(*fleet) for name, fleet in _FLEETS.items()}
    figures = {f"sharing_{name}_{key}": value for name, found in fleets.items() for key, value in found.items()}
    return figures | {"sharing_gpu_ratio": max(found["gpu_ratio"] for found in fleets.values())}
