"""A fake API server, which keeps objects as JSON and has the methods of `Kube`."""

import copy
import json
from collections import defaultdict
from datetime import UTC, datetime
from functools import reduce
from itertools import count
from operator import getitem

from enginefleet.api.names import MODEL_LABEL
from enginefleet.kube import kinds
from enginefleet.kube.client import ApiError

_POD_INDEXES = {
    "namespace": lambda pod: pod["metadata"].get("namespace"),
    "model": lambda pod: pod["metadata"].get("labels", {}).get(MODEL_LABEL),
    "owner": lambda pod: next((owner.get("uid") for owner in pod["metadata"].get("ownerReferences", [])), None),
    "node": lambda pod: pod.get("spec", {}).get("nodeName") or "",
    "address": lambda pod: pod.get("status", {}).get("podIP"),
}


def merged(target, patch):
    if not isinstance(patch, dict):
        return patch
    result = dict(target) if isinstance(target, dict) else {}
    for key, value in patch.items():
        if value is None:
            result.pop(key, None)
        else:
            result[key] = merged(result.get(key), value)
    return result


def selects(selector, labels):
    """Whether the labels match a selector of terms like `key` and `key in (value)`."""
    terms = (term.partition(" in ") for term in filter(None, (selector or "").split(",")))
    return all(labels.get(key) == values[1:-1] if values else key in labels for key, _, values in terms)


class Api:
    def __init__(self):
        self.now = datetime(2026, 1, 1, tzinfo=UTC).timestamp()
        self.alarms, self.drain_seconds = set(), 4
        self.objects, self._pods = defaultdict(dict), defaultdict(dict)
        self.version, self._uids = 0, count()
        self.watch = lambda kind, raw, deleted: None
        self.admit = lambda kind, body: None

    def stamp(self, after=0):
        return datetime.fromtimestamp(int(self.now + after), UTC).isoformat()

    def has_passed(self, seconds, since):
        """Whether the time has passed. If not, the cluster's clock will stop at that moment."""
        moment = datetime.fromisoformat(since).timestamp() + seconds
        self.alarms |= {moment} if moment > self.now else set()
        return moment <= self.now

    def all(self, kind):
        return list(self.objects[kind].values())

    def pods_by(self, index, value):
        """Returns the pods that have this value in one of `_POD_INDEXES`."""
        return list(self._pods[index, value].values())

    def put(self, kind, raw):
        """Stores a new version of the object. Stored objects are never changed in place."""
        metadata = raw["metadata"]
        key = metadata.get("namespace", ""), metadata["name"]
        if raw != (old := self.objects[kind].get(key)):
            self.version += 1
            born = {"uid": f"uid-{next(self._uids)}", "creationTimestamp": self.stamp()} if old is None else {}
            raw = raw | {"metadata": born | metadata | {"resourceVersion": str(self.version)}}
            self.objects[kind][key] = raw
            self._index(kind, key, old, raw)
            self.watch(kind, raw, False)
        return raw

    def change(self, kind, raw, patch):
        return self.put(
            kind, merged(self.get(kind, raw["metadata"].get("namespace", ""), raw["metadata"]["name"]), patch)
        )

    def remove(self, kind, raw):
        key = raw["metadata"].get("namespace", ""), raw["metadata"]["name"]
        raw = self.objects[kind].pop(key)
        self._index(kind, key, raw, None)
        self.version += 1
        self.watch(kind, merged(raw, {"metadata": {"resourceVersion": str(self.version)}}), True)

    def get(self, kind, namespace, name):
        return self.objects[kind].get((namespace, name))

    def list(self, kind, namespace="", label_selector=None, field_selector="", resource_version=None):
        fields = dict(term.split("=") for term in field_selector.split(",") if "odeName=" in term)
        return [
            raw
            for raw in (self.pods_by("namespace", namespace) if namespace and kind == kinds.POD else self.all(kind))
            if namespace in ("", raw["metadata"].get("namespace"))
            and selects(label_selector, raw["metadata"].get("labels", {}))
            and all(raw[path.split(".")[0]].get(path.split(".")[1], "") == node for path, node in fields.items())
            and not ("status.phase" in field_selector and raw["status"]["phase"] == "Failed")
        ]

    def pages(self, kind, **selectors):
        yield {"metadata": {"resourceVersion": str(self.version)}, "items": self.list(kind, **selectors)}

    def create(self, kind, body):
        self.admit(kind, body)
        name = body["metadata"].get("name") or f"{body['metadata']['generateName']}{self.version:05}"
        status = {"status": {"phase": "Pending"}} if kind == kinds.POD else {}
        return self.put(kind, merged(json.loads(json.dumps(body)), {"metadata": {"name": name}} | status))

    def apply(self, kind, body, _manager):
        self.admit(kind, body)
        body = json.loads(json.dumps(body))
        if not (old := self.get(kind, body["metadata"].get("namespace", ""), body["metadata"]["name"])):
            return self.put(kind, body)
        if kind == kinds.DEPLOYMENT and old["spec"]["selector"] != body["spec"]["selector"]:
            raise ApiError(422, "spec.selector: field is immutable")
        paused = {"paused": True} if old["spec"].get("paused") else {}
        return self.put(kind, old | {"metadata": old["metadata"] | body["metadata"], "spec": body["spec"] | paused})

    def merge(self, kind, namespace, name, patch, _subresource=""):
        if not (old := self.get(kind, namespace, name)):
            raise ApiError(404, f"{name} not found")
        if kind == kinds.POD and old["spec"].get("nodeName") and patch.get("status", {}).get("nominatedNodeName"):
            raise ApiError(422, "status.nominatedNodeName: Forbidden: may not be set on pods that are already bound")
        if kind == kinds.POD and "spec" in patch:
            gates, earlier = (spec.get("schedulingGates", []) for spec in (patch["spec"], old["spec"]))
            if any(gate not in earlier for gate in gates) or ("affinity" in patch["spec"] and not earlier):
                raise ApiError(422, "spec: Forbidden: only a pod with a gate may change, and it may gain no gate")
        return self.put(kind, merged(old, patch))

    def patch(self, kind, namespace, name, operations):
        """Supports only `add`, below a field that exists."""
        if not (raw := copy.deepcopy(self.get(kind, namespace, name))):
            raise ApiError(404, f"{name} not found")
        for operation in operations:
            *parents, last = operation["path"].split("/")[1:]
            reduce(getitem, parents, raw)[last] = operation["value"]
        return self.put(kind, raw)

    def set_status(self, kind, metadata, value):
        return self.put(kind, self.get(kind, metadata.namespace, metadata.name) | {"status": value})

    def delete(self, kind, namespace, name, uid=None):
        raw = self.get(kind, namespace, name)
        if not raw or uid not in (None, raw["metadata"]["uid"]) or "deletionTimestamp" in raw["metadata"]:
            return
        drains = kind == kinds.POD and any(c["type"] == "Ready" for c in raw["status"].get("conditions", []))
        if drains or raw["metadata"].get("finalizers"):
            self.change(kind, raw, {"metadata": {"deletionTimestamp": self.stamp(self.drain_seconds)}})
        else:
            self.remove(kind, raw)

    def _index(self, kind, key, old, new):
        for index, value_of in _POD_INDEXES.items() if kind == kinds.POD else ():
            if old and not (new and value_of(new) == value_of(old)):
                del self._pods[index, value_of(old)][key]
            if new:
                self._pods[index, value_of(new)][key] = new
