"""Fits what the operator creates in a tenant's namespace to that namespace's limit ranges and quotas."""

import math
from collections.abc import Sequence

from enginefleet.api.spec.pod import Quantity, Resources
from enginefleet.controller.views.policy import Limit, Quota
from enginefleet.kube.quantity import amounts, format_quantity

_LIMITS_IF_REQUIRED = amounts({"cpu": "1", "memory": "2Gi"})
_MIN_PVC_SIZE = amounts({"storage": "1Mi"})["storage"]  # only for binding; a host path has no size


def fit_resources(asked: Resources, limits: Sequence[Limit], quotas: Sequence[Quota]) -> Resources:
    """Returns resources that the namespace admits.

    A limit is added only where a policy requires one, or would set a default that a download could exceed.
    """
    requests: dict[str, Quantity] = dict(asked.requests or {})
    ceilings: dict[str, Quantity] = dict(asked.limits or {})
    rules = [limit for limit in limits if limit.applies_to in ("Container", "Pod")]
    for name, generous in _LIMITS_IF_REQUIRED.items():
        least = max((rule.least.get(name, 0) for rule in rules), default=0)
        request, ceiling = max(amounts(requests).get(name, 0), least), amounts(ceilings).get(name)
        caps = [rule.most[name] for rule in rules if name in rule.most]
        caps += [max(room, request) for quota in quotas if (room := quota.room.get(f"limits.{name}")) is not None]
        ratios = [rule.ratio[name] for rule in rules if name in rule.ratio]
        unit = 1 if name == "cpu" else 1000  # no fractions of a byte
        if caps or ratios or any(name in rule.default for rule in rules):
            ceiling = max(min([ceiling or max(generous, request), *caps]), least)
            request = min(
                max([request, *(math.ceil(ceiling * 1000 / ratio / unit) * unit for ratio in ratios)]), ceiling
            )
            ceilings[name] = format_quantity(ceiling)
        if request and request != amounts(requests).get(name):
            requests[name] = format_quantity(request)
    return Resources(requests=requests or None, limits=ceilings or None)


def pvc_size(limits: Sequence[Limit]) -> str:
    least = (limit.least.get("storage", 0) for limit in limits if limit.applies_to == "PersistentVolumeClaim")
    return format_quantity(max([_MIN_PVC_SIZE, *least]))
