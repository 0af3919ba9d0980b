"""A simulated agent whose builds take no time: it answers each spec with one report, in which every job is done."""

import json
import zlib
from datetime import UTC, datetime
from functools import cache

from e2e.bench.scale_stage import RUNTIME
from enginefleet.api.gpunode import PROTOCOL_VERSION, AgentReport, Gpu
from enginefleet.api.names import DEFAULT_GPU_RESOURCE, fingerprint
from enginefleet.api.revision import Revision
from enginefleet.api.schema import Json
from enginefleet.api.spec.accelerators import gpu_class_name

GPUS_PER_NODE = 4
_PRODUCTS = {"Tesla T4": 75, "NVIDIA A100-SXM4-80GB": 80, "NVIDIA A10": 86, "NVIDIA A40": 86}
_PRODUCTS |= {"NVIDIA L4": 89, "NVIDIA L40S": 89, "NVIDIA H100 80GB HBM3": 90, "NVIDIA B200": 100}

# Those of MiniLM.
SHAPES = {"min": [1, 1], "opt": [8, 128], "max": [32, 256]}
INPUTS = [
    {"name": n, "datatype": "INT64", "shape": [-1, -1]} for n in ("input_ids", "attention_mask", "token_type_ids")
]
_INTERFACE = {
    "inputs": INPUTS,
    "outputs": [{"name": "last_hidden_state", "datatype": "FP32", "shape": [-1, -1, 384]}],
    "maxBatchSize": 32,
    "acceptedShapes": [{tensor["name"]: SHAPES for tensor in INPUTS}],
}
_WAITS = {
    "WaitingForSource": "the model is being fetched",
    "WaitingForBuilder": "another node of this class compiles the engine",
}


class InstantAgent:
    def __init__(self, index: int) -> None:
        # On loopback, since the operator calls its pods at this address.
        self.node, self.address = f"node-{index:04}", f"127.99.{index // 250}.{index % 250 + 1}"
        product, sm = list(_PRODUCTS.items())[index % len(_PRODUCTS)]
        gpu = Gpu(uuid="", product=product, sm=sm, gpu_class=gpu_class_name(product, sm, "x86_64"), memory_mib=24576)
        self._idle = AgentReport(
            runtime=RUNTIME,
            tensorrt_version=RUNTIME.tensorrt_version,
            driver_version="580.65.06",
            cache_path="/var/lib/enginefleet",
            url=f"https://{self.address}:8443",
            certificate=fingerprint(self.node, 64),
            gpus=[
                gpu.replace(uuid=f"GPU-{fingerprint([index, slot], 36)}", memory_pools=True)
                for slot in range(GPUS_PER_NODE)
            ],
            protocol_version=PROTOCOL_VERSION,
        ).to_json()
        self.serving_gpus: dict[str, int] = {}
        """By pod UID, as the kubelet's pod-resources API would tell."""
        self._engines: dict[str, Json] = {}
        self._sources: set[str] = set()

    def report(self, spec: Json) -> Json:
        assignments = {job["revision"]["name"]: job for job in spec.get("revisions", [])}
        kept = {name: self._engines[name] for name in spec.get("retain", []) if name in self._engines}
        self._engines = kept | {name: self._work_on(job) for name, job in assignments.items()}
        return self._idle | {
            "engines": [self._engines[name] for name in sorted(assignments)],
            "interfaces": {name: _INTERFACE for name, engine in self._engines.items() if engine["state"] == "Ready"},
            "sources": sorted(self._sources),
            "freeGpus": {DEFAULT_GPU_RESOURCE: GPUS_PER_NODE - sum(self.serving_gpus.values())},
        }

    def holds(self, revision: str) -> bool:
        return self._engines.get(revision, {}).get("state") == "Ready"

    def _work_on(self, job: Json) -> Json:
        name, (order,) = job["revision"]["name"], job["engines"]
        earlier, now = self._engines.get(name, {}), datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        if earlier.get("state") == "Ready":
            return earlier
        engine = {"revision": name, "gpuClass": order["gpuClass"], "attempts": 0, "retry": ""}
        source = _source_key(json.dumps(job["revision"]), job["namespace"])
        has_source = source in self._sources or job.get("sources")
        if not (has_source and (order.get("compile") or order.get("peers"))):
            reason = "WaitingForBuilder" if has_source else "WaitingForSource"
            since = earlier.get("since", now)
            return engine | {"state": "Waiting", "since": since, "reason": reason, "message": _WAITS[reason]}
        self._sources.add(source)
        # No two nodes measure the same, so the operator cannot get by on sharing one report.
        latency = 1 + zlib.crc32(f"{self.node}{name}".encode()) % 1000 / 1000
        return engine | {
            "state": "Ready",
            "since": now,
            "origin": "Peer" if order.get("peers") else "Compiled",
            "digest": order["peers"][0]["digest"] if order.get("peers") else fingerprint([name, self.node], 64),
            "buildSeconds": 41.5,
            "relativeError": 0.0012,
            "latencyMilliseconds": round(latency, 3),
            "throughputPerSecond": round(8000 / latency, 1),
        }


@cache
def _source_key(revision: str, namespace: str) -> str:
    return Revision.model_validate_json(revision).source_key(namespace)
