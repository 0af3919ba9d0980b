"""Agents that make each ordered engine in two seconds, and keep only what their spec names."""

from urllib.parse import urlsplit

from enginefleet.api.names import DEFAULT_GPU_RESOURCE, ROLE_LABEL, revision_stem
from enginefleet.api.problem import Problem, Scope, Stage
from enginefleet.api.revision import Revision
from enginefleet.api.tokens import matches
from enginefleet.controller.manifests.source_pod import TOKEN_HASH_ANNOTATION
from enginefleet.diagnosis import Reason
from enginefleet.kube import kinds
from tests.unit.controller.toy.kubernetes import asks

BUILD_SECONDS = 2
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
    return any(engine["state"] not in ("Ready", "Failed") for engine in engines) or any(j.get("sources") for j in jobs)


class Agents:
    def __init__(self, api):
        self.api, self.compiled, self._source_digests, self._owners = api, [], {}, {}
        self.pass_seconds = {}
        """By GPU class, how long a request of the verified shape takes. Other classes report no speed."""
        self._finished = {}

    def step(self):
        for gpu_node in self.api.all(kinds.GPU_NODE):
            name = gpu_node["metadata"]["name"]
            pods = self.api.pods_by("node", name)
            if self._finished.get(name) == (inputs := (gpu_node, pods, dict(self.pass_seconds))):
                continue
            used = sum(asks(pod)[DEFAULT_GPU_RESOURCE] for pod in pods if _uses_its_gpus(pod)) // 1000
            reports = dict(gpu_node["status"]["runtimes"])
            for runtime, report in reports.items():
                if self.api.get(kinds.POD, "system", agent_name(name, runtime)):
                    report = self._next(name, runtime, report, gpu_node["spec"]) if "spec" in gpu_node else report
                    reports[runtime] = report | {"freeGpus": {DEFAULT_GPU_RESOURCE: len(report["gpus"]) - used}}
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
                engines.append(engine)
                on_disk |= {name: _interface(job["revision"])} if engine["state"] == "Ready" else {}
        # A source stays for as long as the node has any revision of its model.
        models = {revision_stem(name) for name in [*on_disk, *(job["revision"]["name"] for job in spec["revisions"])]}
        sources = {key for key in sources if self._owners.get(key, models) & models}
        return report | {"engines": engines, "interfaces": on_disk, "sources": sorted(sources)}

    def _advance(self, node, engine, before, job, order, has_source, report):
        if before.get("state") in ("Ready", "Failed"):
            return before
        if before.get("state") == "Building":
            if not self.api.has_passed(BUILD_SECONDS, before["since"]):
                return before
            if "maxRelativeError" in job["revision"].get("validation", {}):
                return engine | {"state": "Failed", "problem": WRONG_ANSWERS}
            return engine | {"state": "Ready", "digest": "e" * 64}
        if not before and engine["revision"] in report.get("interfaces", {}):
            return engine | {"state": "Ready", "digest": "e" * 64}
        if has_source and (order.get("compile") or any(map(self.opens, order.get("peers", [])))):
            self.compiled += [node] * order.get("compile", False)
            return engine | {"state": "Building"}
        return before or engine | {
            "state": "Waiting",
            "reason": "WaitingForBuilder" if has_source else "WaitingForSource",
        }
