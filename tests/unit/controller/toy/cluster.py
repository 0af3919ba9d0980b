"""Runs the operator's real cache and reconciler in the toy cluster. Only keys that are queued or due are planned."""

import math
from collections import Counter

from enginefleet.api import names
from enginefleet.api.gpunode import PROTOCOL_VERSION
from enginefleet.api.model_status import ModelStatus
from enginefleet.controller.cache.cluster import ClusterCache
from enginefleet.controller.metrics import Metrics, samples_of
from enginefleet.controller.reconcile.reconciler import Reconciler
from enginefleet.controller.snapshot import ModelKey
from enginefleet.controller.views.router import SecretState
from enginefleet.kube import kinds
from tests.unit.controller.toy.agents import Agents, agent_name, as_seen_by
from tests.unit.controller.toy.api import Api, merged, selects
from tests.unit.controller.toy.kubernetes import Kubernetes, condition, is_live, is_ready
from tests.unit.controller.toy.phase_log import PhaseLog
from tests.unit.controller.toy.routers import Routers
from tests.unit.controller.world import SETTINGS

NAMESPACE = "team"


def fate(what, number=0):
    return {"env": [{"name": "FATE", "value": what}, {"name": "EDIT", "value": str(number)}]}


class Cluster:
    def __init__(self, nodes=(), settings=SETTINGS):
        self.api, self.settings = Api(), settings
        self.kubernetes = Kubernetes(self.api)
        self.gpus, self.agents = self.kubernetes.gpus, Agents(self.api, self.kubernetes.gpus)
        self.origin, self.routers = self.kubernetes.origin, Routers(self.api, self.kubernetes.secrets)
        self.fewest_serving, self.reconciles, self._settled_at = {}, Counter(), -1
        self.after_each_change, self._weights = lambda: None, {}
        self.traffic = self.routers.traffic
        self.traffic.pass_seconds = self.agents.pass_seconds
        self.phases = PhaseLog(self.api)
        self.restart_operator()
        for name, gpus in dict(nodes).items():
            self.add_node(name, gpus)

    def restart_operator(self, *, models_first=True):
        self._due, self._models_first = {}, models_first
        self.cache = ClusterCache(self.settings, self._on_change)
        self.metrics = Metrics(self.cache)
        self.reconciler = Reconciler(
            self.api, self.cache, self.metrics, lambda: True, self._enqueue, lambda: self.api.now
        )
        self.cache.relist(self.api)
        self.api.watch = self._watch

    def run(self, seconds):
        end = self.api.now + seconds
        while self.api.now < end:
            self.settle()
            self.api.now = max(math.ceil(min([end, *self._due.values(), *self.api.alarms])), self.api.now + 1)
        self.settle()

    def until(self, condition, seconds=900):
        end = self.api.now + seconds
        while not condition():
            assert self.api.now < end, [
                self.status(m["metadata"]["name"]).conditions for m in self.api.all(kinds.INFERENCE_MODEL)
            ]
            self.run(1)

    def settle(self):
        is_due = min([*self._due.values(), *self.api.alarms], default=math.inf) <= self.api.now
        if not is_due and self._settled_at == self.api.version:
            return
        self.api.alarms = {moment for moment in self.api.alarms if moment > self.api.now}
        for _ in range(60):
            version = self._settled_at = self.api.version
            for act in (self._operate, self.kubernetes.step, self.agents.step):
                act()
            self._observe()
            if self.api.version == version:
                return
        raise AssertionError("the cluster does not come to rest")

    def add_node(self, name, gpus, memory="64Gi", labels=None, slices=1, resource=names.DEFAULT_GPU_RESOURCE):
        allocatable = {"cpu": "16", "memory": memory, "pods": "110"}
        if self.settings.serving.dra.enabled:
            self.gpus.dra_nodes.add(name)
        else:
            allocatable[resource] = str(len(gpus) * slices)
            self.gpus.slices |= {name: (resource, slices)} if slices > 1 else {}
        status = {"allocatable": allocatable, "conditions": [{"type": "Ready", "status": "True"}]}
        self.api.put(
            kinds.NODE,
            {"metadata": {"name": name, "labels": {"host": name} | (labels or {})}, "spec": {}, "status": status},
        )
        gpus = [gpu.replace(uuid=f"GPU-{name}-{index}") for index, gpu in enumerate(gpus)]
        reports = {
            runtime: {
                "runtime": defined.to_json(),
                "url": f"https://{name}",
                "certificate": name,
                "gpus": [as_seen_by(runtime, gpu).to_json() for gpu in gpus],
                "protocolVersion": PROTOCOL_VERSION,
            }
            for runtime, defined in self.settings.runtimes.items()
        }
        self.api.put(kinds.GPU_NODE, {"metadata": {"name": name}, "status": {"runtimes": reports}})
        for runtime in reports:
            self.start_agent(name, runtime)

    def start_agent(self, node, runtime="default"):
        labels = {names.ROLE_LABEL: "agent", names.RUNTIME_LABEL: runtime}
        pod = {
            "metadata": {"namespace": "system", "name": agent_name(node, runtime), "labels": labels},
            "spec": {"nodeName": node, "containers": [{}]},
        }
        self.api.put(
            kinds.POD, pod | {"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}}
        )

    def remove_node(self, name):
        self.api.remove(kinds.NODE, self.api.get(kinds.NODE, "", name))
        for pod in self.api.list(kinds.POD, field_selector=f"spec.nodeName={name}"):
            self.api.remove(kinds.POD, pod)

    def cordon(self, node, *, cordoned=True):
        self.api.merge(kinds.NODE, "", node, {"spec": {"unschedulable": cordoned}})

    def add_rival(self, priority=0, labels=None):
        """Another team's pod, which wants a GPU."""
        spec = {"priority": priority, "containers": [{"resources": {"limits": {names.DEFAULT_GPU_RESOURCE: "1"}}}]}
        metadata = {"namespace": "rival", "generateName": "job-", "labels": labels or {}}
        return self.api.create(kinds.POD, {"metadata": metadata, "spec": spec})

    def set_quota(self, gpus, namespace=NAMESPACE):
        hard = {f"requests.{names.DEFAULT_GPU_RESOURCE}": str(gpus)}
        self.api.put(kinds.QUOTA, {"metadata": {"namespace": namespace, "name": "gpus"}, "spec": {"hard": hard}})

    def set_secret(self, name, **state):
        """Makes a Secret that routers find in this state, by default a good one."""
        self.kubernetes.secrets.states[name], self._settled_at = SecretState(**state), -1

    def edit(self, name="m", namespace=NAMESPACE, annotations=None, **spec):
        new = {"metadata": {"namespace": namespace, "name": name}, "spec": {"storageUri": "https://models.test/m.onnx"}}
        old = self.api.get(kinds.INFERENCE_MODEL, namespace, name) or new
        metadata = {"generation": old["metadata"].get("generation", 0) + 1, "annotations": annotations or {}}
        self.api.put(kinds.INFERENCE_MODEL, merged(old, {"metadata": metadata, "spec": spec}))

    def delete(self, name="m", namespace=NAMESPACE, *, orphan=False):
        model = self.api.get(kinds.INFERENCE_MODEL, namespace, name)
        owned = (kinds.DEPLOYMENT, kinds.SERVICE, kinds.CLAIM, kinds.DISRUPTION_BUDGET) if orphan else ()
        for kind, raw in [(each, raw) for each in owned for raw in self.api.all(each)]:
            if any(owner["uid"] == model["metadata"]["uid"] for owner in raw["metadata"].get("ownerReferences", [])):
                self.api.change(kind, raw, {"metadata": {"ownerReferences": None}})
        self.api.remove(kinds.INFERENCE_MODEL, model)

    def serve(self, name="m", namespace=NAMESPACE, **spec):
        self.edit(name, namespace, **spec)
        self.until(lambda: (status := self.status(name)).state == "Ready" and not status.history.roll)
        self.run(10)
        self.fewest_serving[name] = len(self.serving(name))
        return self

    def status(self, name="m"):
        (model,) = (raw for raw in self.api.all(kinds.INFERENCE_MODEL) if raw["metadata"]["name"] == name)
        return ModelStatus.model_validate(model.get("status", {}))

    def reason(self, name="m"):
        return (failure := self.status(name).last_failure_info) and failure.reason

    def pods(self, name="m", role="server"):
        pods = self.api.pods_by("model", name)
        return [pod for pod in pods if pod["metadata"]["labels"].get(names.ROLE_LABEL) == role and is_live(pod)]

    def serving(self, name="m"):
        return {pod["metadata"]["name"] for pod in self.pods(name) if is_ready(pod)}

    def endpoints(self, service):
        """With no ready pod, kube-proxy falls back to those that are stopping and still answer."""
        pods = self.api.list(kinds.POD, service["metadata"]["namespace"])
        selector = service["spec"]["selector"].items()
        answering = [p for p in pods if selector <= p["metadata"].get("labels", {}).items() and condition(p, "Ready")]
        ready = [*filter(is_live, answering)]
        return ready or (answering if service["spec"].get("clusterIP") != "None" else [])

    def behind_service(self, name="m", namespace=NAMESPACE):
        """The Triton pods that a new connection to the model's Service may reach."""
        service = self.api.get(kinds.SERVICE, namespace, name)
        pods = self.endpoints(service) if service else []
        if not any(pod["metadata"]["labels"][names.ROLE_LABEL] == "router" for pod in pods):
            return pods
        return list(
            {pod["metadata"]["uid"]: pod for router in pods for pod in self.routers.pods_behind(router)}.values()
        )

    def releases_reached(self):
        return {pod["metadata"]["labels"][names.RELEASE_LABEL] for pod in self.behind_service()}

    def service_leads_to(self):
        service = self.api.get(kinds.SERVICE, NAMESPACE, "m")
        return service and service["spec"]["selector"][names.ROLE_LABEL]

    def request(self, name="m", namespace=NAMESPACE):
        self.routers.note_request(name, is_held=not self.serving(name))
        if not self.serving(name):
            self._enqueue(ModelKey(namespace, name))  # as the WakeWatcher would
        self.run(1)

    def load(self, rate, seconds, name="m"):
        """Sends the model `rate` requests a second. Returns the share that was answered within its target."""
        before = self.traffic.tally(name).copy()
        for _ in range(seconds):
            self.traffic.send(name, rate, [pod for pod in self.behind_service(name) if is_live(pod)])
            if rate:
                self.routers.note_request(name, is_held=not self.serving(name))
            if self.traffic.has_risen(name):
                self._enqueue(ModelKey(NAMESPACE, name))  # as the WakeWatcher would
            self.run(1)
        tally = self.traffic.tally(name) - before
        return tally["on time"] / max(tally["sent"], 1)

    def classes_serving(self, name="m"):
        return Counter(pod["metadata"]["labels"].get(names.GPU_CLASS_LABEL) for pod in self.pods(name) if is_ready(pod))

    def events(self, *reasons):
        return [event["message"] for event in self.api.all(kinds.EVENT) if event["reason"] in reasons]

    def weights_of(self, pod):
        return self._weights[pod["metadata"]["labels"][names.REVISION_LABEL]]

    def deployments(self, name="m"):
        return self.api.list(
            kinds.DEPLOYMENT, label_selector=f"{names.MODEL_LABEL} in ({name}),{names.ROLE_LABEL} in (server)"
        )

    def holding(self, name="m"):
        """The nodes that have the model's files."""
        reports = (
            (raw["metadata"]["name"], raw["status"]["runtimes"]["default"]) for raw in self.api.all(kinds.GPU_NODE)
        )
        return {node for node, report in reports if name in map(names.revision_stem, report.get("interfaces", {}))}

    def alerts(self, name="m"):
        """The series that the chart's alerts fire on."""
        alerting = (
            "model_failure",
            "model_replicas_missing",
            "model_rollout_blocked",
            "model_wait_overdue",
            "model_restarted",
        )
        return {
            (gauge, labels[-1])
            for gauge, labels, _ in samples_of(self.cache.index)
            if gauge in alerting and labels[1] == name
        }

    def _watch(self, kind, raw, deleted):
        if kind in self.cache.selectors and selects(self.cache.selectors[kind], raw["metadata"].get("labels", {})):
            self.cache.observe(kind, raw, deleted=deleted)

    def _on_change(self, affected):
        for key in sorted(affected, key=lambda key: (not isinstance(key, ModelKey), key)):
            self._enqueue(key)

    def _enqueue(self, key, _within=0):
        """Ignores the deadline, since reconciles take no time here and so nothing has to wait."""
        self._due[key] = 0

    def _operate(self):
        for _ in range(30):
            due = [key for key, at in self._due.items() if at <= self.api.now]
            if not due:
                return
            for key in sorted(due, key=lambda key: isinstance(key, ModelKey) != self._models_first):
                self._reconcile(key)
        raise AssertionError(f"the operator does not come to rest: {due}")

    def _reconcile(self, key):
        del self._due[key]
        self.reconciles[key] += 1
        if (again := self.reconciler.reconcile(key)) is not None:
            self._due.setdefault(key, self.api.now + again)

    def _observe(self):
        jobs = (job for raw in self.api.all(kinds.GPU_NODE) for job in raw.get("spec", {}).get("revisions", []))
        self._weights |= {job["revision"]["name"]: job["revision"]["sourceDigest"] for job in jobs}
        for name in (raw["metadata"]["name"] for raw in self.api.all(kinds.INFERENCE_MODEL)):
            self.fewest_serving[name] = min(len(self.serving(name)), self.fewest_serving.get(name, 1 << 30))
        self.phases.check()
        self.after_each_change()
