"""Agents that make each ordered engine in two seconds, and keep only what their spec names."""

from urllib.parse import urlsplit

from enginefleet.api.names import DEFAULT_GPU_RESOURCE, REVISION_LABEL, ROLE_LABEL, revision_stem
from enginefleet.api.problem import Problem, Scope, Stage
from enginefleet.api.revision import Revision
from enginefleet.api.tokens import matches
from enginefleet.controller.manifests.source_pod import TOKEN_HASH_ANNOTATION
from enginefleet.diagnosis import Reason
from enginefleet.kube import kinds
from tests.unit.controller.toy.kubernetes import asks
from tests.unit.controller.toy.tuning import Tuning

BUILD_SECONDS, COMPARE_SECONDS, BUILD_MIB = 2, 2, 1100
WRONG_ANSWERS = Problem.of(Reason.ACCURACY_LOSS, "the error is 0.5", Stage.VERIFY, Scope.CLASS).to_json()


def agent_name(node, runtime):
    return f"agent-{node}" if runtime == "default" else f"agent-{runtime}-{node}"


def as_seen_by(runtime, gpu):
    is_served = gpu.sm in (range(70, 80) if runtime == "old" else range(75, 130))
    return gpu if is_served or gpu.problem else gpu.replace(problem=Problem.of(Reason.UNSUPPORTED_SM, f"SM {gpu.sm}"))


def _interface(revision):
    batch = revision.get("engine", {}).get("maxBatchSize") or 8
    return {
        "inputs": [{"name": "x", "datatype": "FP32", "shape": [-1, 4]}],
        "outputs": [],
        "acceptedShapes": [{"x": {"min": [1, 4], "opt": [1, 4], "max": [batch, 4]}}],
    }


def _uses_its_gpus(pod):
    role = pod["metadata"].get("labels", {}).get(ROLE_LABEL)
    return pod["status"]["phase"] != "Failed" and role not in ("holder", "placeholder")


def _has_work(gpu_node):
    """Whether the node's reports depend on the time or on other nodes."""
    engines = (engine for report in gpu_node["status"]["runtimes"].values() for engine in report.get("engines", []))
    jobs = gpu_node.get("spec", {}).get("revisions", [])
    is_building = any(engine["state"] not in ("Ready", "Failed") for engine in engines)
    return is_building or any(
        job.get(key) for key in ("sources", "comparison", "calibrate", "searches") for job in jobs
    )


class Agents:
    def __init__(self, api, gpus):
        self._gpus, self.memory_mib = gpus, {}
        """By model, the GPU memory that verification measures. A new figure holds for later revisions."""
        self.memory_of_revision = {}
        self.api, self.compiled, self._source_digests, self._owners = api, [], {}, {}
        self.pass_seconds = {}
        """By GPU class, how long a request of the verified shape takes. Other classes report no speed."""
        self.difference, self.compared = {"relativeError": 0.001}, []
        """What a comparison finds, or None if it never ends. `compared` has the node of each that was started."""
        self.tuning = Tuning(api)
        self._finished, self._comparing_since = {}, {}

    def step(self):
        for gpu_node in self.api.all(kinds.GPU_NODE):
            name = gpu_node["metadata"]["name"]
            pods = self.api.pods_by("node", name)
            use = self._gpus.use(name) if self._gpus.is_shared(name) else {}
            if self._finished.get(name) == (inputs := (gpu_node, pods, use, dict(self.pass_seconds))):
                continue
            resource, each = self._gpus.slices.get(name, (DEFAULT_GPU_RESOURCE, 1))
            used = sum(asks(pod)[resource] for pod in pods if _uses_its_gpus(pod)) // 1000
            reports = dict(gpu_node["status"]["runtimes"])
            for runtime, report in reports.items():
                if self.api.get(kinds.POD, "system", agent_name(name, runtime)):
                    if spec := gpu_node.get("spec"):
                        report = self._next(name, runtime, report, spec)
                        report |= self.tuning.reports(name, runtime, report, spec, len(report["gpus"]) > used)
                    free = (
                        {}
                        if name in self._gpus.dra_nodes
                        else {"freeGpus": {resource: len(report["gpus"]) * each - used}}
                    )
                    reports[runtime] = report | free | ({"gpuUse": use} if self._gpus.is_shared(name) else {})
            self.api.put(kinds.GPU_NODE, gpu_node | {"status": gpu_node["status"] | {"runtimes": reports}})
            self._finished[name] = None if _has_work(gpu_node) else inputs

    def opens(self, offer):
        """Whether the agent or source pod at the offer's URL takes its token."""
        host = urlsplit(offer["url"]).hostname
        if node := self.api.get(kinds.GPU_NODE, "", host):
            return any(job.get("owner") and job["token"] == offer["token"] for job in node["spec"]["revisions"])
        pods = (pod["metadata"] for pod in self.api.pods_by("address", host))
        return any(matches(offer["token"], pod.get("annotations", {}).get(TOKEN_HASH_ANNOTATION, "")) for pod in pods)

    def _next(self, node, runtime, report, spec):
        before = {(engine["revision"], engine["gpuClass"]): engine for engine in report.get("engines", [])}
        engines, sources = [], set(report.get("sources", []))
        on_disk = {name: found for name, found in report.get("interfaces", {}).items() if name in spec["retain"]}
        for job in (job for job in spec["revisions"] if job["revision"]["runtimeName"] == runtime):
            name = job["revision"]["name"]
            if name not in self._source_digests:
                self._source_digests[name] = Revision.model_validate(job["revision"]).source_digests(job["namespace"])
            offered = {offer["digest"] for offer in job.get("sources", []) if self.opens(offer)}
            for key, digest in self._source_digests[name].items():
                self._owners.setdefault(key, set()).add(revision_stem(name))
                sources |= {key} if digest in offered else set()
            has_source = self._source_digests[name].keys() <= sources
            for order in job["engines"]:
                engine = {"revision": name, "gpuClass": order["gpuClass"], "since": self.api.stamp()}
                engine = self._advance(
                    node, engine, before.get((name, order["gpuClass"]), {}), job, order, has_source, report
                )
                if engine["state"] == "Ready" and (seconds := self.pass_seconds.get(order["gpuClass"])):
                    engine = engine | {"speed": {"requestsPerSecond": 1 / seconds, "basis": "Steady"}}
                if engine["state"] == "Ready" and (speed := self.tuning.speed_of(job, order["gpuClass"])):
                    engine = engine | {"speed": speed}
                if engine["state"] == "Ready" and (mib := self._memory_of(name)):
                    engine = engine | {"memoryMiB": mib}
                engines.append(engine)
                on_disk |= {name: _interface(job["revision"])} if engine["state"] == "Ready" else {}
        # A source stays for as long as the node has any revision of its model.
        models = {revision_stem(name) for name in [*on_disk, *(job["revision"]["name"] for job in spec["revisions"])]}
        sources = {key for key in sources if self._owners.get(key, models) & models}
        jobs = (job for job in spec["revisions"] if job["revision"]["runtimeName"] == runtime and "comparison" in job)
        comparisons = [self._compare(node, job, report, sources) for job in jobs]
        return report | {
            "engines": engines,
            "comparisons": comparisons,
            "interfaces": on_disk,
            "sources": sorted(sources),
        }

    def _compare(self, node, job, report, sources):
        order = job["comparison"]
        before = next((found for found in report.get("comparisons", []) if found["id"] == order["id"]), {})
        if before.get("difference"):
            return before
        key = Revision.model_validate(order["baseline"]).source_key(job["namespace"])
        if key not in sources and not any(map(self.opens, order.get("sources", []))):
            return {"id": order["id"], "message": "no node offers the files of the serving release"}
        if not before.get("isRunning"):
            self._comparing_since[node, order["id"]] = self.api.stamp()
            self.compared.append(node)
        if self.difference and self.api.has_passed(COMPARE_SECONDS, self._comparing_since[node, order["id"]]):
            return {"id": order["id"], "difference": self.difference}
        return {"id": order["id"], "isRunning": True}

    def _memory_of(self, revision):
        return self.memory_of_revision.setdefault(revision, self.memory_mib.get(revision_stem(revision), 0))

    def _has_room_to_verify(self, node, revision):
        def left(gpu):
            labels = (pod["metadata"].get("labels", {}) for pod in self._gpus.pods_on(node, gpu["uuid"]))
            return (
                gpu["memoryMib"]
                - gpu["driverMiB"]
                - sum(self._memory_of(own.get(REVISION_LABEL, "")) for own in labels)
            )

        needed = max(self._memory_of(revision), BUILD_MIB)
        return not self._gpus.is_shared(node) or any(left(gpu) >= needed for gpu in self._gpus.of_node(node))

    def _advance(self, node, engine, before, job, order, has_source, report):
        if before.get("state") in ("Ready", "Failed"):
            return before
        if before.get("state") == "Building":
            if not self.api.has_passed(BUILD_SECONDS, before["since"]):
                return before
            if "maxRelativeError" in job["revision"].get("validation", {}):
                return engine | {"state": "Failed", "problem": WRONG_ANSWERS}
            if problem := self.tuning.problem_of(job, order["gpuClass"]):
                return engine | {"state": "Failed", "problem": problem}
            return engine | {"state": "Ready", "digest": "e" * 64}
        if not before and engine["revision"] in report.get("interfaces", {}):
            return engine | {"state": "Ready", "digest": "e" * 64}
        if not self._has_room_to_verify(node, engine["revision"]):
            waiting = {"state": "Waiting", "reason": "WaitingForGpuMemory", "message": "it does not fit"}
            return before if before.get("reason") == waiting["reason"] else engine | waiting
        before = {} if before.get("reason") == "WaitingForGpuMemory" else before
        if order.get("compile") and self.tuning.lacks_recipe(job, order["gpuClass"]):
            waiting = {"state": "Waiting", "reason": "WaitingForCalibration", "message": "a node calibrates the model"}
            return before if before.get("reason") == waiting["reason"] else engine | waiting
        if has_source and (order.get("compile") or any(map(self.opens, order.get("peers", [])))):
            self.compiled += [node] * order.get("compile", False)
            return engine | {"state": "Building"}
        return before or engine | {
            "state": "Waiting",
            "reason": "WaitingForBuilder" if has_source else "WaitingForSource",
        }
