"""Simulates nodes with their kubelets and agents, as far as the API server can see them."""

import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from e2e.bench import scale_kubelet as kubelet
from e2e.bench.scale_agent import SHAPES, InstantAgent
from e2e.bench.scale_stage import NAMESPACE, Api, GoneError, for_each
from enginefleet.api.names import MODEL_LABEL, READY_LABEL_PREFIX, REVISION_LABEL, ROLE_LABEL
from enginefleet.api.schema import Json
from enginefleet.kube.kinds import GPU_NODE, INFERENCE_MODEL, NODE, POD, Kind

_THREADS = 8


def model_manifest(name: str, replicas: int = 3, **fields: object) -> Json:
    spec = {
        "storageUri": f"https://models.test/{name}.onnx",
        "replicas": replicas,
        "build": {"precision": "fp16", "profiles": [{"*": SHAPES}]},
        "rollout": {"minReadySeconds": 1, "drainSeconds": 3},
    }
    return INFERENCE_MODEL.manifest({"namespace": NAMESPACE, "name": name}, spec=spec | fields)


class Fleet:
    def __init__(self, api: Api, nodes: int) -> None:
        self._api, self._joined = api, kubelet.now()
        self.agents = {agent.node: agent for agent in map(InstantAgent, range(nodes))}
        self.ready_labels: dict[str, set[str]] = {node: set() for node in self.agents}
        self._uids: dict[str, str] = {}
        self._specs: dict[str, Json] = {}
        self._sent: dict[str, Json] = {}
        self._pods: dict[str, dict[str, str]] = {}  # labels by UID
        self._stopping: set[str] = set()
        self._unready_models: set[str] = set()
        self._unsummarised = set(self.agents)
        # All that one node does goes through one inbox, and so happens in order.
        self._inboxes = [queue.SimpleQueue[Callable[[], None]]() for _ in range(_THREADS)]
        self._failure: Exception | None = None
        for_each(self._join, self.agents)

    def start(self) -> None:
        for inbox in self._inboxes:
            self._in_background(self._work, inbox)
        self._in_background(self._follow, GPU_NODE, "", self._on_gpu_node)
        self._in_background(self._follow, NODE, "", self._on_node)
        self._in_background(self._follow, POD, f"{ROLE_LABEL},{ROLE_LABEL}!=agent", self._on_pod)
        self._in_background(self._follow, INFERENCE_MODEL, "", self._on_model)

    def is_labelled(self, revisions: int) -> bool:
        self._check()
        return all(len(labels) == revisions for labels in self.ready_labels.values())

    def is_settled(self) -> bool:
        """Whether every model is ready, no pod is stopping, and every node's summary counts its engines."""
        self._check()
        return not (self._unready_models or self._stopping or self._unsummarised)

    def revisions_served(self, model: str) -> list[str]:
        """Returns the revision of each of the model's Triton pods."""
        pods = [labels for labels in self._pods.copy().values() if labels[ROLE_LABEL] == "server"]
        return [labels[REVISION_LABEL] for labels in pods if labels[MODEL_LABEL] == model]

    def send_heartbeats(self, seconds: float) -> None:
        """Sends one status update from every node, spread over this time. A kubelet sends one in five minutes."""
        started = time.monotonic()
        for index, node in enumerate(self.agents, 1):
            self._api.merge(NODE, "", node, {"status": kubelet.heartbeat(self._joined)}, "/status")
            time.sleep(max(started + seconds * index / len(self.agents) - time.monotonic(), 0))

    def _join(self, node: str) -> None:
        self._api.create(NODE, kubelet.node_manifest(self.agents[node], self._joined))
        self._set_running(self._api.create(POD, kubelet.agent_pod(node)), ready=True)
        self._uids[node] = self._api.create(GPU_NODE, GPU_NODE.manifest({"name": node}))["metadata"]["uid"]
        self._sent[node] = self.agents[node].report({})
        self._api.merge(GPU_NODE, "", node, {"status": {"runtimes": {"default": self._sent[node]}}}, "/status")

    def _report(self, node: str) -> None:
        report = self.agents[node].report(self._specs.get(node, {}))
        if report != self._sent[node]:
            same_object = {"op": "test", "path": "/metadata/uid", "value": self._uids[node]}
            entry = {"op": "add", "path": "/status/runtimes/default", "value": report}
            self._api.edit_status(GPU_NODE, node, [same_object, entry])
            self._sent[node] = report

    def _start_pod(self, pod: Json) -> None:
        agent, metadata = self.agents[pod["spec"]["nodeName"]], pod["metadata"]
        if gpus := kubelet.serving_gpus(pod):
            assert agent.holds(metadata["labels"][REVISION_LABEL]), f"{metadata['name']} has no engine on {agent.node}"
            agent.serving_gpus[metadata["uid"]] = gpus
            self._report(agent.node)
            self._set_running(pod, ready=False)
        self._set_running(pod, ready=True)

    def _remove_pod(self, pod: Json) -> None:
        agent, metadata = self.agents[pod["spec"]["nodeName"]], pod["metadata"]
        with suppress(GoneError):
            self._api.delete(POD, metadata["namespace"], metadata["name"], {"gracePeriodSeconds": 0})
        agent.serving_gpus.pop(metadata["uid"], None)
        self._report(agent.node)
        del self._pods[metadata["uid"]]
        self._stopping.remove(metadata["uid"])

    def _set_running(self, pod: Json, *, ready: bool) -> None:
        status = kubelet.running(pod, self.agents[pod["spec"]["nodeName"]].address, ready=ready)
        with suppress(GoneError):
            self._api.merge(POD, pod["metadata"]["namespace"], pod["metadata"]["name"], {"status": status}, "/status")

    def _on_gpu_node(self, raw: Json) -> None:
        node, spec, status = raw["metadata"]["name"], raw.get("spec", {}), raw.get("status", {})
        if node not in self.agents:
            return
        if spec != self._specs.get(node):
            self._specs[node] = spec
            self._on(node, partial(self._report, node))
        assigned = len(spec.get("revisions", []))
        _mark(self._unsummarised, node, status.get("summary", {}).get("engines") != f"{assigned}/{assigned}")

    def _on_node(self, raw: Json) -> None:
        if (node := raw["metadata"]["name"]) in self.agents:
            self.ready_labels[node] = {key for key in raw["metadata"]["labels"] if key.startswith(READY_LABEL_PREFIX)}

    def _on_pod(self, raw: Json) -> None:
        node, metadata = raw["spec"].get("nodeName"), raw["metadata"]
        uid, is_deleted = metadata["uid"], "deletionTimestamp" in metadata
        if node and not is_deleted and uid not in self._pods:
            self._pods[uid] = metadata["labels"]
            self._on(node, partial(self._start_pod, raw))
        elif node and is_deleted and metadata["deletionGracePeriodSeconds"] and uid not in self._stopping:
            self._pods[uid] = metadata["labels"]
            self._stopping.add(uid)
            threading.Timer(kubelet.drain_seconds(raw), self._on, (node, partial(self._remove_pod, raw))).start()

    def _on_model(self, raw: Json) -> None:
        status, metadata = raw.get("status", {}), raw["metadata"]
        is_ready = (status.get("state"), status.get("observedGeneration")) == ("Ready", metadata["generation"])
        _mark(self._unready_models, metadata["name"], not is_ready)

    def _on(self, node: str, step: Callable[[], None]) -> None:
        self._inboxes[hash(node) % _THREADS].put(step)

    def _work(self, inbox: queue.SimpleQueue[Callable[[], None]]) -> None:
        while True:
            inbox.get()()

    def _follow(self, kind: Kind, selector: str, handle: Callable[[Json], None]) -> None:
        while True:  # the API server ends a watch that falls behind
            for event in self._api.watch(kind, selector):
                if event["type"] in ("ADDED", "MODIFIED"):
                    handle(event["object"])

    def _in_background(self, work: Callable[..., None], *arguments: object) -> None:
        def guarded() -> None:
            try:
                work(*arguments)
            except Exception as error:  # also how each thread ends, when the API server does
                self._failure = error

        threading.Thread(target=guarded, daemon=True).start()

    def _check(self) -> None:
        if self._failure:
            raise self._failure


def _mark(names: set[str], name: str, belongs: bool) -> None:
    (names.add if belongs else names.discard)(name)
