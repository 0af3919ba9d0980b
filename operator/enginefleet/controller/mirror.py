"""The operator's copy of the cluster, fed by watches, by lists, and by the answers to its own writes."""

import logging
import threading
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from pydantic import ValidationError

from enginefleet.api.model import InferenceModel
from enginefleet.api.names import ROLE_LABEL
from enginefleet.api.schema import Json
from enginefleet.controller.settings import Settings
from enginefleet.controller.snapshot import Snapshot
from enginefleet.controller.views import Child, GpuNodeView, Node, Pod
from enginefleet.kube import kinds
from enginefleet.kube.client import Kube
from enginefleet.kube.kinds import Kind

logger = logging.getLogger(__name__)

_PARSERS: dict[Kind, Callable[[Json], object]] = {
    kinds.INFERENCE_MODEL: InferenceModel.model_validate,
    kinds.GPU_NODE: GpuNodeView.parse,
    kinds.NODE: Node.parse,
    kinds.POD: Pod.parse,
}
_CHILD_KINDS = (kinds.DEPLOYMENT, kinds.SERVICE, kinds.DISRUPTION_BUDGET, kinds.VOLUME, kinds.CLAIM)


class Mirror:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._child_kinds = _CHILD_KINDS + ((kinds.CLAIM_TEMPLATE,) if settings.serving.dra.enabled else ())
        self.selectors: dict[Kind, str | None] = dict.fromkeys(_PARSERS)
        self.selectors |= dict.fromkeys((kinds.POD, *self._child_kinds), ROLE_LABEL)
        # Each entry is a resource version and a view. A deleted object stays as None, so that a list
        # that was already under way cannot bring it back.
        self._tables: dict[Kind, dict[tuple[str, str], tuple[int, Any]]] = {kind: {} for kind in self.selectors}
        self._lock = threading.Lock()
        self.changed = threading.Event()

    def observe(self, kind: Kind, raw: Json, *, deleted: bool = False) -> None:
        metadata = raw["metadata"]
        key, version = (metadata.get("namespace", ""), metadata["name"]), int(metadata["resourceVersion"])
        if version <= self._tables[kind].get(key, (0, None))[0] and not deleted:
            return
        try:
            view = None if deleted else _PARSERS.get(kind, Child.parse)(raw)
        except ValidationError as error:
            logger.error("ignoring a change to %s %s, which cannot be read: %s", kind.name, "/".join(key), error)
            return
        with self._lock:
            known_version, known = self._tables[kind].get(key, (0, None))
            if version >= known_version:
                self._tables[kind][key] = (version, view)
                if view != known:
                    self.changed.set()

    def relist(self, kube: Kube) -> None:
        """A watch that expires drops its deletions, so only a list can prove that something is gone."""
        for kind, selector in self.selectors.items():
            seen, listed_at = set(), 0
            for page in kube.pages(kind, label_selector=selector):
                listed_at = int(page["metadata"]["resourceVersion"])
                for raw in page["items"]:
                    seen.add((raw["metadata"].get("namespace", ""), raw["metadata"]["name"]))
                    self.observe(kind, raw)
            with self._lock:
                table = self._tables[kind]
                self._tables[kind] = {key: row for key, row in table.items() if key in seen or row[0] > listed_at}

    def snapshot(self) -> Snapshot:
        with self._lock:
            rows = {kind: {key: row[1] for key, row in table.items() if row[1]} for kind, table in self._tables.items()}
        models: list[InferenceModel] = [model for _, model in sorted(rows[kinds.INFERENCE_MODEL].items())]
        return Snapshot(
            now=datetime.now(UTC).replace(microsecond=0),
            settings=self._settings,
            models=[model for model in models if not model.metadata.deletion_timestamp],
            nodes={name: node for (_, name), node in rows[kinds.NODE].items()},
            gpu_nodes={name: node for (_, name), node in sorted(rows[kinds.GPU_NODE].items())},
            pods=list(rows[kinds.POD].values()),
            children={(kind, *key): child for kind in self._child_kinds for key, child in rows[kind].items()},
        )
