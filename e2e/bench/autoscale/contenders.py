"""The two autoscalers. Each scales the model while its context is open."""

import json
from collections.abc import Iterator
from contextlib import contextmanager

from e2e.bench.autoscale import metrics_adapter
from e2e.bench.autoscale.hardware import GPU_COUNT, TARGET_SECONDS
from e2e.bench.autoscale.traces import SHRINK
from e2e.harness.fleet import Fleet
from enginefleet.kube import kinds

MODEL = "model"
_LIMITS = {"minReplicas": 1, "maxReplicas": GPU_COUNT}
_SCALE_DOWN_SECONDS = 120 // SHRINK
_HPA_PERIOD_SECONDS = 15 // SHRINK


@contextmanager
def enginefleet(fleet: Fleet) -> Iterator[None]:
    options = {"targetLatencyMs": round(1000 * TARGET_SECONDS), "scaleDownAfterSeconds": _SCALE_DOWN_SECONDS}
    fleet.edit(MODEL, autoscaling=_LIMITS | options)
    try:
        yield
    finally:
        fleet.edit(MODEL, autoscaling=None, replicas=0)


@contextmanager
def hpa(fleet: Fleet, in_flight_per_pod: float) -> Iterator[None]:
    """The policies are Kubernetes' defaults, with their periods shrunk."""
    by_percent = {"type": "Percent", "value": 100, "periodSeconds": _HPA_PERIOD_SECONDS}
    by_pods = {"type": "Pods", "value": 4, "periodSeconds": _HPA_PERIOD_SECONDS}
    target = {"type": "AverageValue", "averageValue": f"{round(1000 * in_flight_per_pod)}m"}
    spec = _LIMITS | {
        "scaleTargetRef": {"apiVersion": kinds.INFERENCE_MODEL.api_version, "kind": "InferenceModel", "name": MODEL},
        "metrics": [{"type": "External", "external": {"metric": {"name": metrics_adapter.METRIC}, "target": target}}],
        "behavior": {
            "scaleUp": {"stabilizationWindowSeconds": 0, "policies": [by_percent, by_pods]},
            "scaleDown": {"stabilizationWindowSeconds": _SCALE_DOWN_SECONDS, "policies": [by_percent]},
        },
    }
    kind = kinds.Kind("autoscaling/v2", "HorizontalPodAutoscaler", "horizontalpodautoscalers")
    with metrics_adapter.serving(fleet, fleet.pods(MODEL, "router")):
        fleet.kube.create(kind, kind.manifest({"namespace": fleet.namespace, "name": MODEL}, spec=spec))
        try:
            yield
            status = fleet.kube.get(kind, fleet.namespace, MODEL)["status"]
            is_active = {condition["type"]: condition["status"] for condition in status["conditions"]}["ScalingActive"]
            assert is_active == "True", f"the HPA does not work: {json.dumps(status)}"
        finally:
            fleet.kubectl("delete", kind.plural, MODEL)
