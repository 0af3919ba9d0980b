"""Chooses the CPU and memory that a Triton pod requests where neither its spec nor its namespace gives any."""

from collections.abc import Iterator, Sequence
from itertools import islice

from enginefleet.api.model_status import History, Release
from enginefleet.api.revision import Revision
from enginefleet.api.source.fetch import PinnedSource
from enginefleet.api.spec.pod import Resources
from enginefleet.controller.decide.common.workload import Workload
from enginefleet.controller.decide.placement.scheduling import why_not_schedulable
from enginefleet.controller.fleet import Fleet
from enginefleet.controller.lookups import LimitsOf, QuotasOf
from enginefleet.controller.views.policy import Limit, Quota
from enginefleet.formats import FORMATS
from enginefleet.kube.quantity import Amounts, format_quantity

_MIB = 1000 << 20  # amounts are in thousandths
_STEPS = {"cpu": 10, "memory": 16 * _MIB}
_PODS_ON_SHARED_GPU = 8  # with DRA, which has no number of slices
_NODES_SAMPLED = 16  # of each class; a pool's nodes are mostly alike


def with_requests(
    release: Release, source: PinnedSource | None, history: History, workload: Workload, fleet: Fleet
) -> Release | None:
    """Returns the release with its requests, or None while the namespace's limits and quotas are not known.

    The requests are fixed once the release is deployed, since a new quota or node must not restart its pods.
    """
    if known := next((known for known in history.releases if known.id == release.id), None):
        return known
    if _named(release) >= _STEPS.keys():
        return release
    limits = workload.context.look_up(LimitsOf(workload.model.namespace))
    quotas = workload.context.look_up(QuotasOf(workload.model.namespace))
    if limits is None or quotas is None:
        return None
    wanted = {
        name: min([amount, *_node_shares(name, release, fleet), *_quota_shares(name, quotas, workload)])
        for name, amount in estimate(release.revision, source.size_bytes if source else 0).items()
    }
    return requesting(release, wanted, limits, quotas)


def requesting(release: Release, wanted: Amounts, limits: Sequence[Limit], quotas: Sequence[Quota]) -> Release:
    """Returns the release with requests near `wanted`, where neither its spec nor the namespace sets them."""
    named = _named(release)
    named |= {name for limit in limits if limit.applies_to == "Container" for name in limit.default_request}
    if not named & _STEPS.keys() and _admits_only_best_effort(quotas):
        return release
    requests = {
        name: format_quantity(max(most - most % _STEPS[name], _STEPS[name], _least(name, limits)))
        for name, most in wanted.items()
        if name not in named
    }
    return release.replace(requests=requests)


def _named(release: Release) -> set[str]:
    """Returns the resources that the spec names. A limit counts, since Kubernetes makes it the request too."""
    own = release.pod.resources or Resources()
    return {*(own.requests or {}), *(own.limits or {})}


def estimate(revision: Revision, source_bytes: int) -> Amounts:
    needed = FORMATS[revision.format].pod_requests(revision, source_bytes)
    return {"cpu": needed.millicores, "memory": 1000 * needed.memory_bytes}


def _node_shares(name: str, release: Release, fleet: Fleet) -> Iterator[int]:
    """Yields half of a pod's per-GPU share of each node, so that every GPU is left with room for a pod."""
    revision, runtimes = release.revision, {part.revision.runtime_name for part in release.parts}
    for (runtime, _), pool in fleet.pools.items():
        if runtime in runtimes and revision.gpus.admits(pool.sample.product, pool.sample.sm):
            for node in (fleet.nodes[found] for found in islice(pool.walk(0), _NODES_SAMPLED)):
                gpus = node.devices(release.gpu_resource) or len(fleet.agents(node.name)[runtime].gpus)
                gpus *= _PODS_ON_SHARED_GPU if release.dra and release.sharing else 1
                if name in node.allocatable and not why_not_schedulable(release.pod, node):
                    yield node.allocatable[name] * revision.gpus_per_pod // gpus // 2


def _quota_shares(name: str, quotas: Sequence[Quota], workload: Workload) -> Iterator[int]:
    """Yields each quota's amount for one pod, out of all the replicas and the extra pod of a rollout."""
    ours = sum(pod.demands.requests.get(name, 0) for pod in workload.running)
    rooms = (quota.room[key] for quota in quotas if (key := f"requests.{name}") in quota.room)
    return ((room + ours) // (workload.model.spec.most_replicas + 1) for room in rooms)


def _least(name: str, limits: Sequence[Limit]) -> int:
    return max((limit.least.get(name, 0) for limit in limits if limit.applies_to == "Pod"), default=0)


def _admits_only_best_effort(quotas: Sequence[Quota]) -> bool:
    """Whether a quota ignores a pod with no requests, but refuses one that has requests and no limits."""
    return any(quota.skips_best_effort and {"limits.cpu", "limits.memory"} & quota.room.keys() for quota in quotas)
