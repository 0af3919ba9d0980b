"""Works out how many more Triton pods a namespace's quotas admit."""

from enginefleet.controller.decide.common.workload import Workload
from enginefleet.controller.lookups import QuotasOf


def pods_within_quota(own: Workload, most: int) -> int:
    """Returns how many pods may be added to the scheduled ones, up to `most`. Pending pods have their share already."""
    if not own.live:
        return most
    names = " ".join(pod.name for pod in own.running)
    quotas = own.context.look_up(QuotasOf(own.model.namespace, after=names)) or []
    charges = own.live[0].demands.charges
    counts = (
        max(room // charges[name], 0) + len(own.pending)
        for quota in quotas
        if not quota.is_scoped or f" {quota.name}," in (own.refusal or "")
        for name, room in quota.room.items()
        if charges.get(name)
    )
    return min([most, *counts])
