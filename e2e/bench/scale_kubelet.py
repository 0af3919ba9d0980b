"""What kubelets write: Nodes, their heartbeats, and the status of the pods that the scheduler gives them."""

import json
from datetime import UTC, datetime
from functools import cache

import yaml

from e2e.bench.scale_agent import GPUS_PER_NODE, INPUTS, InstantAgent
from e2e.bench.scale_stage import NAMESPACE
from e2e.cluster import toolchain
from e2e.cluster.shell import REPOSITORY, run
from enginefleet.api.names import DEFAULT_GPU_RESOURCE, MODEL_LABEL, ROLE_LABEL, fingerprint
from enginefleet.api.schema import Json
from enginefleet.kube.kinds import NODE, POD

# About as many as a cloud provider and NVIDIA's feature discovery set.
_FOREIGN_LABELS = {f"feature.example.com/property-{index}": "true" for index in range(40)}
_IMAGES = [
    {"names": [f"image.test/system-{index}@sha256:{fingerprint(index, 64)}", f"image.test/system-{index}:1.0"]}
    for index in range(20)
]
_RESOURCES = {"cpu": "32", "memory": "128Gi", "ephemeral-storage": "500Gi", "pods": "110"}
_NODE_CONDITIONS = {"MemoryPressure": False, "DiskPressure": False, "PIDPressure": False, "Ready": True}


def node_manifest(agent: InstantAgent, joined: str) -> Json:
    labels = _FOREIGN_LABELS | {"kubernetes.io/hostname": agent.node, "kubernetes.io/os": "linux"}
    resources = _RESOURCES | {DEFAULT_GPU_RESOURCE: str(GPUS_PER_NODE)}
    addresses = [{"type": "InternalIP", "address": agent.address}, {"type": "Hostname", "address": agent.node}]
    status = {"allocatable": resources, "capacity": resources, "addresses": addresses, "images": _IMAGES}
    return NODE.manifest({"name": agent.node, "labels": labels}, status=status | heartbeat(joined))


def heartbeat(joined: str) -> Json:
    stamps = {"lastHeartbeatTime": now(), "lastTransitionTime": joined}
    return {"conditions": [{"type": name, "status": str(holds)} | stamps for name, holds in _NODE_CONDITIONS.items()]}


def agent_pod(node: str) -> Json:
    template = _agent_template()
    metadata = template["metadata"] | {"namespace": NAMESPACE, "name": f"agent-{node}"}
    return POD.manifest(metadata, spec=template["spec"] | {"nodeName": node})


def running(pod: Json, address: str, *, ready: bool) -> Json:
    """The status of a pod whose containers have started."""
    stamp = now()
    conditions = {"PodScheduled": True, "Initialized": True, "ContainersReady": ready, "Ready": ready}

    def statuses(field: str, state: Json) -> list[Json]:
        common = {"ready": ready, "restartCount": 0, "imageID": ""}
        return [common | {"name": c["name"], "image": c["image"], "state": state} for c in pod["spec"].get(field, [])]

    return {
        "phase": "Running",
        "podIP": address,
        "startTime": stamp,
        "conditions": [
            {"type": c, "status": str(holds), "lastTransitionTime": stamp} for c, holds in conditions.items()
        ],
        "initContainerStatuses": statuses("initContainers", _fetched(pod)),
        "containerStatuses": statuses("containers", {"running": {"startedAt": stamp}}),
    }


def serving_gpus(pod: Json) -> int:
    if pod["metadata"]["labels"][ROLE_LABEL] != "server":
        return 0
    return int(pod["spec"]["containers"][0]["resources"]["limits"][DEFAULT_GPU_RESOURCE])


def drain_seconds(pod: Json) -> int:
    """How long its `preStop` hook sleeps. No router stops in these benchmarks."""
    hook = pod["spec"]["containers"][0].get("lifecycle", {}).get("preStop", {}).get("exec")
    return int(hook["command"][-1].split()[-1]) if hook else 0


def now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _fetched(pod: Json) -> Json:
    digest = fingerprint(pod["metadata"]["labels"].get(MODEL_LABEL), 64)
    result = {"digest": digest, "sizeBytes": 90 << 20, "certificate": digest, "inputs": INPUTS}
    return {"terminated": {"exitCode": 0, "message": json.dumps(result)}}


@cache
def _agent_template() -> Json:
    images = "operator.image=image.test/operator,runtimes.default.builderImage=image.test/builder"
    values = f"--set={images},agent.gpuAccess.runtimeClassName="
    chart = REPOSITORY / "charts/enginefleet"
    rendered = run(toolchain.binary("helm"), "template", chart, "--show-only=templates/agent.yaml", values)
    return next(filter(None, yaml.safe_load_all(rendered)))["spec"]["template"]
