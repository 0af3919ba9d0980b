"""The operator's Prometheus metrics, built from the current plans at each scrape so that no series goes stale.

Labels hold only the names of models, releases, GPU classes, nodes and runtimes, and reasons from a fixed list.
"""

from collections import Counter
from collections.abc import Iterable, Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from enginefleet.api.capacity import Usage
from enginefleet.api.gpunode import EngineState
from enginefleet.api.names import RUNTIME_LABEL
from enginefleet.api.phases import is_asleep
from enginefleet.api.problem import Stage
from enginefleet.api.tuning import TUNING_FAILED, TuningState
from enginefleet.api.waits import WaitReason
from enginefleet.controller.cache.cluster import ClusterCache
from enginefleet.controller.cache.index import Index
from enginefleet.controller.cache.plan_record import PlanRecord
from enginefleet.controller.decide.rollout.deploy import HELD
from enginefleet.controller.views import Role
from enginefleet.diagnosis import Reason

_MODEL = ("namespace", "model")
_CLASS = (*_MODEL, "gpu_class")
_WAITS, _REASONS = frozenset(WaitReason), frozenset(Reason)
# Each is exported for a whole model, and for its pods on each GPU class.
_USAGE = {
    "capacity_requests_per_second": "What the ready pods can answer, within the latency target if there is one.",
    "load_requests_per_second": "What the pods got lately.",
    "latency_p99_seconds": "The time within which the pods answered 99% of those requests.",
    "cost_per_second": "The price of the pods' GPUs.",
    "cost_per_request": "What one request costs at that load.",
}
GAUGES = {
    "model_ready": (_MODEL, "1 while the model's Ready condition is true."),
    "model_replicas_desired": (_MODEL, "Replicas that the spec asks for, or that autoscaling chose."),
    "model_replicas_available": (_MODEL, "Triton pods that answer."),
    "model_replicas_missing": ((*_MODEL, "reason"), "Replicas that must be there and do not answer."),
    "model_rollout_blocked": ((*_MODEL, "reason"), "1 while old pods serve, and a change finds no GPU or node."),
    "model_wait_overdue": ((*_MODEL, "reason"), "1 while a wait has lasted longer than is normal."),
    "model_restarted": ((*_MODEL, "reason"), "1 for an hour after a server has crashed and come back."),
    "model_tuning_failed": ((*_MODEL, "gpu_class", "reason"), "1 while the class's search has failed."),
    "model_failure": ((*_CLASS, "stage", "reason"), "1 for each current failure."),
    "model_canary_difference": (
        (*_MODEL, "release"),
        "The smallest maxCanaryDifference that a running or withdrawn canary is within, or +Inf if there is none.",
    ),
    "model_latency_target_seconds": (_MODEL, "The target of autoscaling."),
    "model_slowdown_ratio": (_MODEL, "How many times as long real requests take as those that verification timed."),
    "model_priced": (_MODEL, "1 if costs are in the currency of the prices, and 0 if in GPU hours."),
    "model_last_scaling_timestamp_seconds": ((*_MODEL, "reason"), "When the latest scaling step was decided."),
    **{f"model_{name}": (_MODEL, text) for name, text in _USAGE.items()},
    **{f"class_{name}": (_CLASS, text) for name, text in _USAGE.items()},
    "class_pods": (_CLASS, "The model's ready pods on a GPU class."),
    "engine_copies": ((*_CLASS, "state"), "Nodes of a class: available, failed and total."),
    "engine_build_seconds": (_CLASS, "How long compiling took."),
    "engine_relative_error": (_CLASS, "The measured relative L2 error."),
    "engine_latency_seconds": (_CLASS, "The median latency during verification."),
    "engine_pending_since_timestamp_seconds": ((*_CLASS, "reason"), "When the longest wait for an engine began."),
    "gpus": (("gpu_class", "runtime"), "GPUs that agents have found."),
    "gpu_unusable": (("node", "runtime", "reason"), "GPUs, or whole nodes, that fail their checks."),
    "agent_up": (("node", "runtime"), "1 while the agent's pod is ready and the agent has reported."),
}

Sample = tuple[str, tuple[str, ...], float]


class Metrics(Collector):
    def __init__(self, cache: ClusterCache) -> None:
        self._cache = cache
        self.is_leader = False
        self.reconciled_at = 0.0
        self.errors = 0

    def collect(self) -> Iterable[Metric]:
        yield GaugeMetricFamily("enginefleet_leader", "1 on the replica that acts.", self.is_leader)
        yield GaugeMetricFamily(
            "enginefleet_last_reconcile_timestamp_seconds",
            "When the work queue was last seen to keep up.",
            self.reconciled_at,
        )
        yield CounterMetricFamily("enginefleet_reconcile_errors", "Failed writes and reconciles.", self.errors)
        families = {
            name: GaugeMetricFamily(f"enginefleet_{name}", text, labels=labels)
            for name, (labels, text) in GAUGES.items()
        }
        with self._cache.lock:
            samples = samples_of(self._cache.index) if self.is_leader else []
        for name, labels, value in samples:
            families[name].add_metric(labels, value)
        yield from families.values()


def samples_of(index: Index) -> list[Sample]:
    return [
        *_fleet_samples(index),
        *(
            s
            for plan in index.plans.values()
            for s in (*_model_samples(plan), *_class_samples(plan), *_capacity_samples(plan))
        ),
    ]


def _model_samples(plan: PlanRecord) -> Iterator[Sample]:
    model, status = (plan.model.namespace, plan.model.name), plan.status
    ready = status.conditions[0]
    yield "model_ready", model, ready.status == "True"
    yield "model_replicas_desired", model, plan.wanted_replicas
    yield "model_replicas_available", model, status.available_replicas
    # Pods that autoscaling wants beyond its minimum, and cannot have, are reported by a failure of stage Scale alone.
    missing = plan.model.spec.least_replicas - status.available_replicas
    is_stuck = ready.reason == HELD or any(failure.stage == Stage.SCHEDULE for failure in plan.failures)
    if missing > 0 and not is_asleep(status.history):
        yield "model_replicas_missing", (*model, _reason_label(ready.reason, plan)), missing
    if ready.status != "True" and is_stuck and missing <= 0:
        yield "model_rollout_blocked", (*model, _reason_label(ready.reason, plan)), 1
    else:
        yield from (("model_wait_overdue", (*model, f.reason), 1) for f in plan.failures if f.reason in _WAITS)
    yield from (("model_restarted", (*model, w.reason), 1) for w in status.warnings or [] if w.reason in _REASONS)
    failed_searches = (record.name for record in status.tuning or [] if record.state is TuningState.FAILED)
    yield from (("model_tuning_failed", (*model, name, TUNING_FAILED), 1) for name in failed_searches)
    difference = status.history.canary_difference
    is_undecided = difference and difference.release == status.target_release != status.serving_release
    if difference and is_undecided and difference.smallest_limit is not None:
        yield "model_canary_difference", (*model, difference.release), difference.smallest_limit
    failures = (failure for failure in plan.failures if failure.reason not in _WAITS)
    for labels in sorted({(f.gpu_class or "", f.stage.value, _known(f.reason)) for f in failures}):
        yield "model_failure", (*model, *labels), 1


def _class_samples(plan: PlanRecord) -> Iterator[Sample]:
    for entry in plan.status.gpu_classes:
        labels = (plan.model.namespace, plan.model.name, entry.name)
        for state, count in entry.copies:
            yield "engine_copies", (*labels, state), count
        latency = entry.latency_milliseconds and entry.latency_milliseconds / 1000
        measured = {
            "build_seconds": entry.build_seconds,
            "relative_error": entry.relative_error,
            "latency_seconds": latency,
        }
        yield from ((f"engine_{name}", labels, value) for name, value in measured.items() if value is not None)
        if (began := plan.pending_since.get(entry.name)) and entry.state != EngineState.FAILED:
            reason = _reason_label(entry.reason or entry.state, plan)
            yield "engine_pending_since_timestamp_seconds", (*labels, reason), began.timestamp()


def _capacity_samples(plan: PlanRecord) -> Iterator[Sample]:
    model = (plan.model.namespace, plan.model.name)
    if autoscaling := plan.model.spec.autoscaling:
        yield "model_latency_target_seconds", model, autoscaling.target_latency_ms / 1000
    if not (capacity := plan.status.capacity):
        return
    yield "model_slowdown_ratio", model, capacity.slowdown
    yield "model_priced", model, capacity.priced
    if step := capacity.last_step:
        yield "model_last_scaling_timestamp_seconds", (*model, step.reason), step.time.timestamp()
    yield from _usage_samples("model", model, capacity)
    for entry in capacity.classes:
        yield "class_pods", (*model, entry.name), entry.pods
        yield from _usage_samples("class", (*model, entry.name), entry)


def _usage_samples(prefix: str, labels: tuple[str, ...], usage: Usage) -> Iterator[Sample]:
    for name, value, divisor in (
        ("capacity_requests_per_second", usage.capacity_per_second, 1),
        ("load_requests_per_second", usage.requests_per_second, 1),
        ("latency_p99_seconds", usage.p99_ms, 1000),
        ("cost_per_second", usage.cost_per_hour, 3600),
        ("cost_per_request", usage.cost_per_million_requests, 1_000_000),
    ):
        if value is not None:
            yield f"{prefix}_{name}", labels, value / divisor


def _fleet_samples(index: Index) -> Iterator[Sample]:
    fleet = index.fleet
    found: Counter[tuple[str, ...]] = Counter()
    unusable: Counter[tuple[str, ...]] = Counter()
    reported = set()
    for node in fleet.gpu_nodes.values():
        for runtime in node.agents.keys() & index.settings.runtimes.keys():
            agent = node.agents[runtime]
            reported.add((node.name, runtime))
            found.update((gpu.gpu_class, runtime) for gpu in agent.gpus)
            problems = [*agent.problems, *(gpu.problem for gpu in agent.gpus if gpu.problem)]
            unusable.update((node.name, runtime, _known(problem.reason)) for problem in problems)
    yield from (("gpus", labels, count) for labels, count in found.items())
    yield from (("gpu_unusable", labels, count) for labels, count in unusable.items())
    scheduled = {
        (node, pod.metadata.labels.get(RUNTIME_LABEL, ""))
        for node in fleet.pods
        for pod in fleet.pods_on(node, Role.AGENT)
    }
    for key in scheduled | reported:
        yield "agent_up", key, key in reported and key[1] in fleet.agents_up(key[0])


def _reason_label(reason: str, plan: PlanRecord) -> str:
    """Limits a failure's reason to the known ones, since an agent of another version may have written it."""
    return _known(reason) if any(failure.reason == reason for failure in plan.failures) else reason


def _known(reason: str) -> str:
    return reason if reason in _REASONS or reason in _WAITS else Reason.UNKNOWN.value
