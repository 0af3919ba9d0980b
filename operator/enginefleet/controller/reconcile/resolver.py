"""Resolves a plan's lookups, from the API server or from the model's source pod or routers."""

import logging
from collections.abc import Callable
from typing import Any

from enginefleet.controller.lookups import (
    BlockedDisruptions,
    ClusterQueueOf,
    CountersAt,
    LimitsOf,
    Lookup,
    LookupResults,
    PodsMatching,
    PodsNominatedFor,
    PodsOn,
    PoliciesOf,
    ProgressAt,
    QuotasOf,
    ScaledByHpa,
    WarningsOf,
)
from enginefleet.controller.reconcile import router_client
from enginefleet.controller.views import OwnedObject, Pod
from enginefleet.controller.views.policy import ClusterQueue, Limit, Quota
from enginefleet.controller.views.raw import parse_time
from enginefleet.kube import kinds
from enginefleet.kube.client import ApiError, Kube
from enginefleet.transfer.progress import read_progress

logger = logging.getLogger(__name__)

_DISRUPTION_BLOCKED = "reason=DisruptionBlocked,involvedObject.kind=Node"
_NOT_ENDED = "status.phase!=Failed,status.phase!=Succeeded"


class LookupResolver:
    """Resolves one model's lookups, and caches each result for as long as its lookup allows."""

    def __init__(self, kube: Kube, clock: Callable[[], float]) -> None:
        self._kube, self._clock = kube, clock
        self._known: dict[Lookup[Any], tuple[float, object]] = {}

    def fresh(self) -> LookupResults:
        self._known = {lookup: entry for lookup, entry in self._known.items() if entry[0] > self._clock()}
        return {lookup: result for lookup, (_, result) in self._known.items()}

    def resolve(self, lookup: Lookup[Any]) -> object:
        """Returns the result, or None if the lookup fails, so that the rest of the plan still goes ahead."""
        try:
            result = self._look_up(lookup)
        except Exception as error:
            if isinstance(error, ApiError) and error.retry_after:
                raise  # a retry will soon succeed, and a plan without the result may differ
            logger.warning("cannot look up %s: %r", lookup, error)
            result = None
        self._known[lookup] = (self._clock() + lookup.fresh_seconds, result)
        return result

    def _look_up(self, lookup: Lookup[Any]) -> object:
        match lookup:
            case ProgressAt(ip):
                return read_progress(ip)
            case CountersAt(ip):
                return router_client.read(ip)
        return self._ask_api_server(lookup)

    def _ask_api_server(self, lookup: Lookup[Any]) -> object:
        listed = self._kube.list
        match lookup:
            case WarningsOf(namespace, uid):
                events = listed(kinds.EVENT, namespace, field_selector=f"involvedObject.uid={uid},type=Warning")
                return [f"{event.get('reason', '')}: {event.get('message', '')}" for event in events]
            case BlockedDisruptions():
                # The events of objects that have no namespace are kept in `default`.
                events = listed(kinds.EVENT, "default", field_selector=_DISRUPTION_BLOCKED)
                return [(e.get("message", ""), at) for e in events if (at := parse_time(e.get("lastTimestamp")))]
            case PodsOn(node):
                return self._pods("", field_selector=f"spec.nodeName={node},{_NOT_ENDED}")
            case PodsNominatedFor(node):
                return self._pods("", field_selector=f"spec.nodeName=,status.nominatedNodeName={node}")
            case PodsMatching(namespace, selector):
                return self._pods(namespace, label_selector=selector, field_selector=_NOT_ENDED)
            case QuotasOf(namespace):
                return [*map(Quota.parse, listed(kinds.QUOTA, namespace))]
            case ScaledByHpa(namespace, model):
                targets = {
                    hpa["metadata"]["name"]: hpa["spec"]["scaleTargetRef"] for hpa in listed(kinds.HPA, namespace)
                }
                wanted = {"kind": kinds.INFERENCE_MODEL.name, "name": model}
                return sorted(name for name, target in targets.items() if wanted.items() <= target.items())
            case PoliciesOf(namespace):
                return [*map(OwnedObject.parse, listed(kinds.NETWORK_POLICY, namespace, resource_version="0"))]
            case LimitsOf(namespace):
                ranges = listed(kinds.LIMIT_RANGE, namespace)
                return [Limit.parse(entry) for found in ranges for entry in found["spec"].get("limits") or []]
            case ClusterQueueOf(namespace, name):
                local = self._kube.get(kinds.LOCAL_QUEUE, namespace, name)
                queue = local and self._kube.get(kinds.CLUSTER_QUEUE, "", local["spec"]["clusterQueue"])
                return ClusterQueue.parse(queue) if queue else None
        raise NotImplementedError(lookup)

    def _pods(self, namespace: str, **selectors: str) -> list[Pod]:
        """Lists pods from the API server's watch cache, since etcd would read every pod of the cluster to find them."""
        return [Pod.parse(raw) for raw in self._kube.list(kinds.POD, namespace, resource_version="0", **selectors)]
