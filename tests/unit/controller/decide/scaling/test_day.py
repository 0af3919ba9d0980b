"""A day of traffic for 200 models on 500 GPUs, through the real reconciler.

It is coarse, since every plan is a real one. Traffic is fluid, so no request has a latency and no curve is corrected.
The clock steps by two hours, and each model's load with it. Then five ticks of three seconds are played, in which the
operator reads a whole window of the new load, and pods start and stop. So this shows how the models share the fleet,
and not how quickly one of them reacts. All models decide in the same instant, and so compete for the same free GPUs.
"""

import math
import random
from collections import Counter

import pytest

from enginefleet.api.names import GPU_CLASS_LABEL, GPU_PRICE_LABEL, MODEL_LABEL
from enginefleet.controller.snapshot import ModelKey, NodeKey
from enginefleet.controller.views.router import RouterLoad
from enginefleet.kube import kinds
from tests.unit.controller.decide.scaling.fleet import GPUS, PASS_SECONDS, PRICES, STEPS
from tests.unit.controller.toy.cluster import Cluster
from tests.unit.controller.toy.kubernetes import is_ready
from tests.unit.controller.world import SETTINGS

MODELS = 200
TURNS, TURN_SECONDS, WINDOW, TARGET_SECONDS = 12, 7200, 120, 2
TICKS, TICK_SECONDS = 5, 3
NODES = [("t4", None, 15), ("l4", None, 15), ("a100", None, 10), ("a100", 1.5, 5), ("h100", None, 5)]
"""The GPU, its spot price, and how many nodes have ten of it."""


def held_by(passes):
    """Returns the rate that pods behind one queue answer on time for 99%, by Kingman's formula for heavy traffic."""
    return sum(1 / seconds for seconds in passes) - math.log(100) / (2 * (TARGET_SECONDS - max(passes, default=0)))


class FluidTraffic:
    """Each model's requests arrive evenly, at the rate that was last set."""

    def __init__(self):
        self.rates = Counter()

    def steady_rates(self, name, seconds):
        return [self.rates[name]] * seconds

    def report(self, router, routes):
        if not (asked := next((words for words in routes if words[0] == "load"), None)):
            return None
        arrivals = self.steady_rates(router["metadata"]["labels"][MODEL_LABEL], int(asked[1]))
        return RouterLoad(arrivals=arrivals, span_seconds=int(asked[2]))


def day_of(chance):
    """Returns one model's rate in each turn: a wave with a three- to sixfold swing, and now and then a burst."""
    peak, swing, noon = min(chance.lognormvariate(2.3, 0.9), 120), chance.uniform(3, 6), chance.gauss(14, 4)
    waves = (math.cos(2 * math.pi * (turn / TURNS - noon / 24)) for turn in range(TURNS))
    return [math.ceil(peak * swing ** ((wave - 1) / 2) * (3 if chance.random() < 0.02 else 1)) for wave in waves]


def least_cost(rates, fewest, gpus):
    """Returns a lower bound on the cost of an hour, by Lagrangian relaxation of the GPUs that the models share.

    Each model buys its cheapest whole pods as if it were alone, at prices that include a rent on each kind of GPU.
    Whatever the rents are, the bills less the rent of the whole fleet cannot exceed the cost of any real assignment.
    """
    rents, best = dict.fromkeys(gpus, 0.0), 0
    for attempt in range(60):
        # The cheapest pods for each speed, in requests a second. By `held_by`, a load needs at least one more.
        table = [(0, ())]
        for load in range(1, max(rates.values()) + 2):
            rests = ((kind, table[max(load - math.ceil(1 / PASS_SECONDS[kind[0]]), 0)]) for kind in gpus)
            kind, (bill, pods) = min(rests, key=lambda entry: entry[1][0] + entry[0][1] + rents[entry[0]])
            table.append((bill + kind[1] + rents[kind], (*pods, kind)))
        cheapest = min(gpus, key=lambda kind: kind[1] + rents[kind])
        bills = [
            max(table[rate + 1], (fewest[name] * (cheapest[1] + rents[cheapest]), (cheapest,) * fewest[name]))
            for name, rate in rates.items()
        ]
        best = max(best, sum(bill for bill, _ in bills) - sum(rents[kind] * gpus[kind] for kind in gpus))
        used = Counter(kind for _, pods in bills for kind in pods)
        for kind, count in gpus.items():
            rents[kind] = max(rents[kind] + math.copysign(kind[1], used[kind] - count) * 0.3 * 0.93**attempt, 0)
    return best


class BusyCluster(Cluster):
    """Its operator gets to each key only once in a tick, however often the key changes."""

    def tick(self):
        self.api.now += TICK_SECONDS
        self.kubernetes.step()
        self.agents.step()
        for kind in (ModelKey, NodeKey):
            for key in [key for key, at in self._due.items() if isinstance(key, kind) and at <= self.api.now]:
                self._reconcile(key)
        self.kubernetes.step()
        self.agents.step()
        self._observe()


class Day:
    def __init__(self, seed):
        chance = random.Random(seed)
        self.cluster = cluster = BusyCluster(settings=SETTINGS.replace(gpu_prices=PRICES))
        cluster.agents.pass_seconds |= PASS_SECONDS
        cluster.routers.traffic = self.traffic = FluidTraffic()
        self.gpus, self.prices = Counter(), {}
        for kind, spot_price, count in NODES:
            for index in range(count):
                node, labels = f"{kind}-{spot_price or 0}-{index}", {GPU_PRICE_LABEL: str(spot_price)}
                cluster.add_node(node, [GPUS[kind]] * 10, "512Gi", labels if spot_price else None)
                self.prices[node] = spot_price or PRICES[GPUS[kind].gpu_class]
                self.gpus[GPUS[kind].gpu_class, self.prices[node]] += 10
        self.loads = {f"m{index}": day_of(chance) for index in range(MODELS)}
        self.fewest = {name: chance.choice([1, 1, 1, 1, 2]) for name in self.loads}
        for name, fewest in self.fewest.items():
            options = {"minReplicas": fewest, "maxReplicas": 20, "targetLatencyMs": TARGET_SECONDS * 1000}
            options |= {"scaleDownAfterSeconds": WINDOW}
            cluster.edit(name, name, autoscaling=options, router={"replicas": 1}, rollout={"minReadySeconds": 3})

    def play(self, turn):
        """Returns the models that are left with too little capacity."""
        self.traffic.rates = Counter({name: load[turn] for name, load in self.loads.items()})
        self.cluster.api.now += TURN_SECONDS - TICKS * TICK_SECONDS
        for _ in range(TICKS):
            self.cluster.tick()
        return [name for name, rate in self.traffic.rates.items() if self.capacity(name) < rate]

    def capacity(self, name):
        pods = filter(is_ready, self.cluster.behind_service(name, name))
        classes = (pod["metadata"]["labels"].get(GPU_CLASS_LABEL) for pod in pods)
        return held_by([PASS_SECONDS[name] for name in classes if name])

    def cost(self):
        return sum(self.prices.get(pod["spec"].get("nodeName"), 0) for m in self.loads for pod in self.cluster.pods(m))

    def steps(self):
        events = (event for event in self.cluster.api.all(kinds.EVENT) if event["reason"] in STEPS)
        return Counter(event["involvedObject"]["name"] for event in events)


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_a_day_of_traffic_is_served_cheaply_and_calmly():
    day = Day(0)
    cluster = day.cluster
    for _ in range(3):
        day.play(-1)
    cluster.fewest_serving.clear()
    before, short, cost, bound = day.steps(), [], 0, 0
    for turn in range(TURNS):
        short += day.play(turn)
        cost, bound = cost + day.cost(), bound + least_cost(day.traffic.rates, day.fewest, day.gpus)
    held, steps = 1 - len(short) / (MODELS * TURNS), day.steps() - before
    print(f"{held:.4f} held, at {cost / bound:.3f} of the least cost, in {steps.total()} steps: {steps.most_common(1)}")

    # The last load then stays, so the moves must die out.
    later_steps = []
    while 0 not in later_steps and len(later_steps) < TURNS:
        before = day.steps()
        day.play(-1)
        later_steps.append((day.steps() - before).total())
    at_rest = day.cost() / least_cost(day.traffic.rates, day.fewest, day.gpus)
    print(f"then {later_steps} steps, to {at_rest:.3f} of the least cost")

    assert all(cluster.fewest_serving[name] >= fewest for name, fewest in day.fewest.items())
    assert cluster.metrics.errors == 0
    assert held >= 0.99
    # The bound has no headroom, and gives each GPU to the model that gains most. Real models take them as they come.
    assert 1 <= cost / bound <= 1.85
    assert 1 <= at_rest <= 1.2
    # A model that loses a GPU to another takes a further step.
    assert steps.total() <= MODELS * TURNS
    assert max(steps.values()) <= 3 * TURNS
    assert later_steps[-1] == 0
