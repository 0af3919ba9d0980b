"""The operator's cache of the cluster, fed by watches, by periodic lists and by the responses to its own writes."""

import logging
import threading
from collections.abc import Callable
from typing import Any

from enginefleet.api.names import ROLE_LABEL
from enginefleet.api.schema import Json
from enginefleet.controller.cache.index import Affected, Index
from enginefleet.controller.settings import Settings
from enginefleet.controller.views import GpuNodeView, Node, OwnedObject, Pod
from enginefleet.controller.views.model import parse_model
from enginefleet.kube import kinds
from enginefleet.kube.client import Kube
from enginefleet.kube.kinds import Kind

logger = logging.getLogger(__name__)

_PARSERS: dict[Kind, Callable[[Json], object]] = {
    kinds.INFERENCE_MODEL: parse_model,
    kinds.GPU_NODE: GpuNodeView.parse,
    kinds.NODE: Node.parse,
    kinds.POD: Pod.parse,
}
_OWNED_KINDS = (
    kinds.DEPLOYMENT,
    kinds.SERVICE,
    kinds.DISRUPTION_BUDGET,
    kinds.NETWORK_POLICY,
    kinds.VOLUME,
    kinds.CLAIM,
)


class ClusterCache:
    """Keeps the newest view of each object, and calls `on_change` with the keys that a change affects."""

    def __init__(self, settings: Settings, on_change: Callable[[Affected], None] = lambda _: None) -> None:
        owned_kinds = _OWNED_KINDS + ((kinds.CLAIM_TEMPLATE,) if settings.serving.dra.enabled else ())
        self.selectors: dict[Kind, str | None] = dict.fromkeys(_PARSERS)
        self.selectors |= dict.fromkeys((kinds.POD, *owned_kinds), ROLE_LABEL)
        self.index, self.on_change = Index(settings), on_change
        self.lock = threading.RLock()
        """Guards the index. It is never held during a plan or a request."""
        # Each entry is a resource version and a view. A deleted object stays as None until the next list, so
        # that a list that was already under way cannot bring it back.
        self._tables: dict[Kind, dict[tuple[str, str], tuple[int, Any]]] = {kind: {} for kind in self.selectors}

    def observe(self, kind: Kind, raw: Json, *, deleted: bool = False) -> None:
        metadata = raw["metadata"]
        key, version = (metadata.get("namespace", ""), metadata["name"]), int(metadata["resourceVersion"])
        if not (deleted or self._is_newer(kind, key, version)):
            return
        try:
            view = None if deleted else _PARSERS.get(kind, OwnedObject.parse)(raw)
        except Exception as error:  # one tenant's unreadable object must not stop the others
            logger.error("ignoring a change to %s %s, which cannot be read: %r", kind.name, "/".join(key), error)
            return
        with self.lock:
            if self._is_newer(kind, key, version + deleted):
                self._set(kind, key, version, view)

    def observe_own_write(self, kind: Kind, raw: Json) -> None:
        """Records the response to a write.

        If the watch has already delivered a later version, that may have undone the write and looked like no change
        at all, so the object is reconciled again.
        """
        self.observe(kind, raw)
        key = (raw["metadata"].get("namespace", ""), raw["metadata"]["name"])
        with self.lock:
            version, view = self._tables[kind].get(key, (0, None))
            if view and version > int(raw["metadata"]["resourceVersion"]):
                self.on_change(self.index.put((kind, *key), view, view))

    def relist(self, kube: Kube) -> None:
        """Lists every kind and drops what is gone, since an expired watch loses its deletions."""
        for kind, selector in self.selectors.items():
            seen, listed_at = set(), 0
            for page in kube.pages(kind, label_selector=selector):
                listed_at = int(page["metadata"]["resourceVersion"])
                for raw in page["items"]:
                    seen.add((raw["metadata"].get("namespace", ""), raw["metadata"]["name"]))
                    self.observe(kind, raw)
            with self.lock:
                table = self._tables[kind]
                for key in [key for key, row in table.items() if key not in seen and row[0] <= listed_at]:
                    self._set(kind, key, listed_at, None)
                    del table[key]

    def _is_newer(self, kind: Kind, key: tuple[str, str], version: int) -> bool:
        return version > self._tables[kind].get(key, (0, None))[0]

    def _set(self, kind: Kind, key: tuple[str, str], version: int, view: object) -> None:
        known = self._tables[kind].get(key, (0, None))[1]
        if view == known:
            self._tables[kind][key] = (version, known)
        else:
            self._tables[kind][key] = (version, view)
            self.on_change(self.index.put((kind, *key), known, view))
