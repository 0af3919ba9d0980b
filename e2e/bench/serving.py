"""How long a model and a replica take, beside the same work without enginefleet, with all-MiniLM-L6-v2."""

import re
import shutil
import socket
import statistics
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import yaml
from tritonclient.utils import InferenceServerException

from e2e.cluster.provider import get_cluster
from e2e.cluster.shell import wait_until
from e2e.harness.fleet import Json, connect
from e2e.harness.lab import CACHE, NODES, Lab, open_lab
from e2e.harness.routers import all_pods
from e2e.models import minilm, tiny
from e2e.simulation import gpus
from enginefleet.kube import kinds

_ROUNDS = 5
_SPEC = yaml.safe_load(minilm.MANIFEST.read_text())["spec"] | {"replicas": 1}
_REQUEST = {name: np.ones((1, 8), np.int64) for name in ("input_ids", "attention_mask", "token_type_ids")}
_ONE_GPU = {"limits": {"nvidia.com/gpu": 1}}
_SCRIPTS = {
    "cold_script_s": 'for step in fetch build verify serve; do "$@" $step; done',
    "cold_one_process_s": '"$@" fetch build verify serve',
}


def measure() -> dict[str, float]:
    with open_lab(get_cluster("bench")) as lab:
        lab.install({"agent": {"checkIntervalSeconds": 30}})  # the chart's default, for the timings
        timings = _timings(lab)
        lab.install()
        return timings | _builds(lab)


def _timings(lab: Lab) -> dict[str, float]:
    lab.hardware(one=[gpus.l4(), gpus.l4()])
    rounds = []
    for _ in range(_ROUNDS):
        lab.new_namespace()  # engines and timing caches are by namespace, so each round starts cold
        rounds.append(_round(lab))
        lab.clear()
    seconds = {key: statistics.median(one[key] for one in rounds) for key in rounds[0]}
    (agent,) = lab.processes("one", "enginefleet", "agent")
    return seconds | {
        "cold_ratio": seconds["cold_s"] / seconds["cold_script_s"],
        "cold_one_process_ratio": seconds["cold_s"] / seconds["cold_one_process_s"],
        "replica_ratio": seconds["replica_s"] / seconds["replica_bare_s"],
        "replica_speedup": seconds["replica_building_s"] / seconds["replica_s"],
        "agent_idle_mb": agent.memory_info().rss / 1e6,
    }


def _round(lab: Lab) -> dict[str, float]:
    seconds = {"cold_s": _timed(partial(lab.apply, "minilm", **_SPEC), partial(_answers, lab))}
    revision = lab.wait_ready("minilm").history.deployed.revision
    (first,) = lab.pods("minilm")

    def two_are_ready() -> bool:
        return sum(map(_is_ready, lab.pods("minilm"))) == 2

    seconds["replica_s"] = _timed(partial(lab.edit, "minilm", replicas=2), two_are_ready)
    lab.edit("minilm", replicas=1)
    wait_until("the GPU to be free", lambda: len(all_pods(lab, "server")) == 1)

    # The baselines mount host paths, which the tenants' namespaces forbid, so they run in `default`.
    repository = f"{CACHE}/revisions/{revision.name}/engines/l4-sm89/repository"
    ours = first["spec"]["containers"][0]
    probes = {key: ours[key] for key in ("ports", "startupProbe", "readinessProbe")}
    command = ["tritonserver", "--model-repository=/models", "--disable-auto-complete-config"]
    triton = _container("triton", lab.images.triton, command, "/models") | probes
    seconds["replica_bare_s"] = _run_pod(lab, {"containers": [triton]}, repository, _is_ready)[0]

    scratch = lab.cluster.node_path("one", "/var/lib/bench")
    script = ["/opt/enginefleet/bin/python", "-c", Path(__file__).with_name("by_hand.py").read_text()]
    script += [revision.model_dump_json(), _SPEC["storageUri"]]
    building = _container("build", lab.images.builder, [*script, "fetch", "build", "place"], "/work")
    (scratch / "minilm").mkdir(parents=True)
    shutil.copy(lab.cluster.node_path("one", repository) / "minilm/config.pbtxt", scratch / "minilm")
    usual = triton | {"command": [*command, "--model-control-mode=explicit", "--load-model=minilm"]}
    spec = {"initContainers": [building], "containers": [usual]}
    seconds["replica_building_s"] = _run_pod(lab, spec, "/var/lib/bench", _is_ready)[0]
    shutil.rmtree(scratch)

    for key, commands in _SCRIPTS.items():
        timed = f"set -e; date +time=%s.%N; {commands}; date +time=%s.%N"
        spec = {"containers": [_container("script", lab.images.builder, ["sh", "-c", timed, "sh", *script], "/work")]}
        _, log = _run_pod(lab, spec, "/var/lib/bench", lambda pod: pod["status"]["phase"] == "Succeeded")
        shutil.rmtree(scratch)
        started, ended = map(float, re.findall(r"time=([\d.]+)", log))
        seconds[key] = ended - started
    return seconds


def _builds(lab: Lab) -> dict[str, float]:
    lab.new_namespace()
    lab.hardware(**{node: [gpus.l4()] for node in NODES})
    lab.serve("double", tiny.times(2), replicas=3)
    lab.wait_ready("double")
    logs = [lab.cli("logs", "double", f"--node={node}") for node in NODES]
    lab.clear()
    return {"builds_per_class": sum("[TRT]" in log for log in logs)}


def _timed(start: Callable[[], object], is_done: Callable[[], bool]) -> float:
    started = time.monotonic()
    start()
    while not is_done():
        assert time.monotonic() - started < 300
        time.sleep(0.1)
    return time.monotonic() - started


def _answers(lab: Lab) -> bool:
    # Asking a Service with no endpoint costs a connection time-out, which would blur the figure.
    if not any(map(_is_ready, lab.pods("minilm"))):
        return False
    service = lab.kube.get(kinds.SERVICE, lab.namespace, "minilm")["spec"]["clusterIP"]
    with suppress(OSError, InferenceServerException):
        socket.create_connection((service, 8000), timeout=0.1).close()  # until kube-proxy has the pod, too
        with connect(f"{service}:8000", "http", "minilm") as infer:
            return infer(_REQUEST) is not None
    return False


def _is_ready(pod: Json) -> bool:
    return any((c["type"], c["status"]) == ("Ready", "True") for c in pod["status"].get("conditions", []))


def _container(name: str, image: str, command: list[str], mount: str) -> Json:
    return {
        "name": name,
        "image": image,
        "command": command,
        "env": [minilm.HUB_VARIABLE, {"name": "ORT_DISABLE_TELEMETRY", "value": "1"}],
        "resources": _ONE_GPU,
        "volumeMounts": [{"name": "files", "mountPath": mount}, {"name": "shm", "mountPath": "/dev/shm"}],
    }


def _run_pod(lab: Lab, spec: Json, host_path: str, is_done: Callable[[Json], bool]) -> tuple[float, str]:
    volumes = [
        {"name": "files", "hostPath": {"path": host_path, "type": "DirectoryOrCreate"}},
        {"name": "shm", "emptyDir": {"medium": "Memory"}},
    ]
    spec = spec | {"volumes": volumes, "restartPolicy": "Never", "terminationGracePeriodSeconds": 1}
    pod = kinds.POD.manifest({"namespace": "default", "name": "baseline"}, spec=spec)
    seconds = _timed(
        partial(lab.kube.create, kinds.POD, pod), lambda: is_done(lab.kube.get(kinds.POD, "default", "baseline"))
    )
    log = lab.cluster.kubectl("logs", "--namespace=default", "baseline")
    lab.cluster.kubectl("delete", "--namespace=default", "pod/baseline")
    return seconds, log
