"""Requests that arrive at random, queue for a model's pods, and are counted as a router counts them."""

import math
import random
from collections import Counter, defaultdict

from enginefleet.api.names import GPU_CLASS_LABEL, MODEL_LABEL, ROLE_LABEL
from enginefleet.controller.views.router import ClassLoad, RouterLoad
from enginefleet.kube import kinds
from tests.unit.controller.toy.kubernetes import is_ready

QUEUE_SECONDS = 30


class _Model:
    def __init__(self):
        self.arrivals, self.waiting, self.free_at, self.tally, self.reported = Counter(), [], {}, Counter(), 0
        self.answers, self.pods = defaultdict(list), {}


class Traffic:
    """A pod answers one request at a time. A request goes to the pod that is free first."""

    def __init__(self, api):
        self.api, self.pass_seconds, self._random = api, {}, random.Random(0)
        self.size = lambda _random: 1
        """Returns how many times as long as the verified shape a request takes."""
        self._steady = defaultdict(lambda: [(-math.inf, 0)])
        self._models, self._counting_since = defaultdict(_Model), {}

    def keep_steady(self, name, rate):
        """From now on the model gets `rate` requests a second. They are only counted, which is far cheaper."""
        self._steady[name].insert(0, (self.api.now, rate))

    def steady_rates(self, name, seconds):
        """Returns the steady rate of each of the last seconds, the latest first."""
        rates = []
        for since, rate in self._steady[name]:
            rates += [rate] * int(min(self.api.now - since, seconds) - len(rates))
        return rates

    def tally(self, name):
        return self._models[name].tally

    def send(self, name, rate, pods):
        """Plays the second that begins now."""
        model, now, target = self._models[name], self.api.now, self._target_seconds(name)
        moment = now
        while rate and (moment := moment + self._random.expovariate(rate)) < now + 1:
            model.waiting.append(moment)
            model.arrivals[now] += 1
        model.tally["sent"] += model.arrivals[now]
        classes = {pod["metadata"]["name"]: pod["metadata"]["labels"].get(GPU_CLASS_LABEL) for pod in pods}
        classes = {pod: gpu_class for pod, gpu_class in classes.items() if gpu_class}
        model.pods[now] = Counter(classes.values())
        model.free_at = {pod: max(model.free_at.get(pod, now), now) for pod in classes}
        model.waiting = [arrived for arrived in model.waiting if arrived > now - QUEUE_SECONDS]
        while model.waiting and classes and model.free_at[pod := min(model.free_at, key=model.free_at.get)] < now + 1:
            arrived = model.waiting.pop(0)
            takes = self.pass_seconds[classes[pod]] * self.size(self._random)
            done = model.free_at[pod] = max(model.free_at[pod], arrived) + takes
            model.answers[int(done)].append((classes[pod], done - arrived))
            model.tally["on time"] += done - arrived <= target

    def has_risen(self, name):
        model = self._models[name]
        return model.waiting or model.arrivals[self.api.now] > 1.05 * model.reported + 3 * math.sqrt(model.reported + 1)

    def report(self, router, routes):
        """All clients are connected to the oldest router, and the others see no request."""
        metadata, now = router["metadata"], self.api.now
        if not (asked := next((words for words in routes if words[0] == "load"), None)):
            self._counting_since.pop(metadata["uid"], None)
            return None
        name, (window, span, target) = metadata["labels"][MODEL_LABEL], map(float, asked[1:4])
        seen = min(int(window), now - self._counting_since.setdefault(metadata["uid"], now))
        selector = f"{MODEL_LABEL} in ({name}),{ROLE_LABEL} in (router)"
        first = next(filter(is_ready, self.api.list(kinds.POD, metadata["namespace"], label_selector=selector)), None)
        has_clients = first and first["metadata"]["uid"] == metadata["uid"]
        model, steady = (self._models[name], self.steady_rates(name, seen)) if has_clients else (_Model(), [0] * seen)
        seconds = range(now - min(int(span), seen), now)
        pod_seconds = sum((model.pods.get(second, Counter()) for second in seconds), Counter())
        answers = [answer for second in seconds for answer in model.answers.get(second, ())]
        model.reported = sum(model.arrivals[now - age] for age in range(1, 5)) / 4
        return RouterLoad(
            arrivals=[model.arrivals.get(now - 1 - age, 0) + rate for age, rate in enumerate(steady)],
            span_seconds=span,
            queued=len(model.waiting),
            classes={
                gpu_class: _class_load([took for found, took in answers if found == gpu_class], pods, target)
                for gpu_class, pods in pod_seconds.items()
            },
        )

    def _target_seconds(self, name):
        (spec,) = (raw["spec"] for raw in self.api.all(kinds.INFERENCE_MODEL) if raw["metadata"]["name"] == name)
        return spec.get("autoscaling", {}).get("targetLatencyMs", math.inf) / 1000


def _class_load(latencies, pod_seconds, target):
    return ClassLoad(
        answered=len(latencies),
        timed=len(latencies),
        seconds=sum(latencies),
        fastest=min(latencies, default=None),
        late=sum(took > target for took in latencies),
        buckets=Counter(math.ceil(8 * math.log2(took * 1e6)) for took in latencies),
        pod_seconds=pod_seconds,
        in_flight_seconds=sum(latencies),
    )
