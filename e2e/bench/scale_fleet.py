"""Nodes, agents, kubelets and the Deployment controller, as far as they show at the API."""

import json
import queue
import threading
import time
from collections.abc import Callable
from datetime import UTC, datetime

from e2e.bench.scale_agent import GPUS_PER_NODE, INPUTS, SHAPES, InstantAgent
from e2e.bench.scale_stage import NAMESPACE, Api, for_each
from enginefleet.api.names import DEFAULT_GPU_RESOURCE, READY_LABEL_PREFIX, ROLE_LABEL, RUNTIME_LABEL, fingerprint
from enginefleet.api.schema import Json
from enginefleet.kube.kinds import DEPLOYMENT, GPU_NODE, INFERENCE_MODEL, NODE, POD, Kind

_AGENT_THREADS = 8
# About as many as a cloud provider and NVIDIA's feature discovery set.
_FOREIGN_LABELS = {f"feature.example.com/property-{index}": "true" for index in range(40)}


def model_manifest(name: str, replicas: int = 3) -> Json:
    build = {"precision": "fp16", "profiles": [{"*": SHAPES}]}
    spec = {"storageUri": f"https://models.test/{name}.onnx", "replicas": replicas, "build": build}
    return INFERENCE_MODEL.manifest({"namespace": NAMESPACE, "name": name}, spec=spec)


class Fleet:
    def __init__(self, api: Api, nodes: int) -> None:
        self._api = api
        self.agents = {agent.node: agent for agent in map(InstantAgent, range(nodes))}
        self.ready_labels: dict[str, set[str]] = {node: set() for node in self.agents}
        self._uids: dict[str, str] = {}
        self._specs: dict[str, Json] = {}
        self._sent: dict[str, Json] = {}
        self._inboxes = [queue.SimpleQueue[str]() for _ in range(_AGENT_THREADS)]
        self._deployed: set[str] = set()
        self._failure: Exception | None = None
        for_each(self._join, self.agents)

    def start(self) -> None:
        for inbox in self._inboxes:
            self._in_background(self._answer, inbox)
        self._in_background(self._follow, GPU_NODE, "", self._on_gpu_node)
        self._in_background(self._follow, NODE, "", self._on_node)
        self._in_background(self._follow, POD, f"{ROLE_LABEL}=source", self._on_source_pod)
        self._in_background(self._follow, DEPLOYMENT, f"{ROLE_LABEL}=server", self._on_deployment)

    def is_labelled(self, revisions: int) -> bool:
        if self._failure:
            raise self._failure
        return all(len(labels) == revisions for labels in self.ready_labels.values())

    def send_heartbeats(self, seconds: float) -> None:
        """One change of status from every node, spread over this time. A kubelet sends one in five minutes."""
        started = time.monotonic()
        for index, node in enumerate(self.agents, 1):
            self._api.merge(
                NODE, "", node, {"status": {"conditions": [_true("Ready", "lastHeartbeatTime")]}}, "/status"
            )
            time.sleep(max(started + seconds * index / len(self.agents) - time.monotonic(), 0))

    def _join(self, node: str) -> None:
        resources = {"cpu": "32", "memory": "128Gi", DEFAULT_GPU_RESOURCE: str(GPUS_PER_NODE)}
        status = {"allocatable": resources, "capacity": resources, "conditions": [_true("Ready")]}
        self._api.create(NODE, NODE.manifest({"name": node, "labels": _FOREIGN_LABELS}, status=status))
        self._run_pod(f"agent-{node}", {ROLE_LABEL: "agent", RUNTIME_LABEL: "default"}, node)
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

    def _run_pod(self, name: str, labels: Json, node: str) -> None:
        spec = {"nodeName": node, "containers": [{"name": "main", "image": "image.test/main"}]}
        self._api.create(POD, POD.manifest({"namespace": NAMESPACE, "name": name, "labels": labels}, spec=spec))
        status = {"phase": "Running", "conditions": [_true("PodScheduled"), _true("Ready")]}
        self._api.merge(POD, NAMESPACE, name, {"status": status}, "/status")

    def _answer(self, inbox: queue.SimpleQueue[str]) -> None:
        while True:
            self._report(inbox.get())

    def _on_gpu_node(self, raw: Json) -> None:
        node, spec = raw["metadata"]["name"], raw.get("spec", {})
        if spec != self._specs.get(node):
            self._specs[node] = spec
            self._inboxes[hash(node) % _AGENT_THREADS].put(node)

    def _on_node(self, raw: Json) -> None:
        labels = {key for key in raw["metadata"]["labels"] if key.startswith(READY_LABEL_PREFIX)}
        self.ready_labels[raw["metadata"]["name"]] = labels

    def _on_source_pod(self, raw: Json) -> None:
        if raw["status"]["phase"] != "Pending":
            return
        name = raw["metadata"]["name"]
        digest = fingerprint(name, 64)
        fetched = {"digest": digest, "sizeBytes": 90 << 20, "certificate": digest, "inputs": INPUTS}
        state = {"terminated": {"exitCode": 0, "message": json.dumps(fetched)}}
        fetch = {"name": "fetch", "ready": True, "restartCount": 0, "image": "", "imageID": "", "state": state}
        status = {"phase": "Running", "podIP": "10.1.0.1", "initContainerStatuses": [fetch]}
        self._api.merge(POD, NAMESPACE, name, {"status": status | {"conditions": [_true("Ready")]}}, "/status")

    def _on_deployment(self, raw: Json) -> None:
        """Only the first rollout of each model is simulated."""
        if raw["metadata"]["uid"] in self._deployed:
            return
        self._deployed.add(raw["metadata"]["uid"])
        labels = raw["spec"]["template"]["metadata"]["labels"]
        needed = READY_LABEL_PREFIX + labels["enginefleet.dev/revision"]
        while not (nodes := [node for node, held in self.ready_labels.items() if needed in held]):
            time.sleep(0.05)
        for index in range(raw["spec"]["replicas"]):
            self._run_pod(f"{raw['metadata']['name']}-{index}", labels, nodes[index % len(nodes)])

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


def _true(condition: str, stamp: str = "lastTransitionTime") -> Json:
    return {"type": condition, "status": "True", stamp: datetime.now(UTC).isoformat()}
