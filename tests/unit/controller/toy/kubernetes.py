"""Simulates Kubernetes' controllers, scheduler and kubelets, one step at a time."""

from collections import Counter
from functools import cache
from ipaddress import ip_network

from enginefleet.api.names import DEFAULT_GPU_RESOURCE, ROLE_LABEL
from enginefleet.kube import kinds
from enginefleet.kube.client import ApiError
from enginefleet.kube.quantity import amounts, format_quantity
from tests.unit.controller.toy.api import merged
from tests.unit.controller.toy.gpus import Gpus
from tests.unit.controller.toy.origin import Origin
from tests.unit.controller.toy.secrets import Secrets

START_SECONDS, DYING_SECONDS = 3, 12
PRIORITIES = {"low": -1, "high": 500}


def condition(pod, kind):
    return next((found for found in pod["status"].get("conditions", []) if found["type"] == kind), {})


def is_live(pod):
    return "deletionTimestamp" not in pod["metadata"] and pod["status"]["phase"] != "Failed"


def is_ready(pod):
    return is_live(pod) and bool(condition(pod, "Ready"))


def asks(pod):
    resources = pod["spec"]["containers"][0].get("resources", {})
    return _counted(tuple((resources.get("limits", {}) | resources.get("requests", {})).items()))


@cache
def _counted(quantities):
    return Counter(amounts(dict(quantities)))


def _charge(pod, resource):
    """Returns what a quota counts for the pod, or None if the quota demands a limit that the pod lacks."""
    side, _, name = resource.partition(".")
    if side == "limits":
        return amounts(pod["spec"]["containers"][0].get("resources", {}).get("limits")).get(name)
    return 1000 if side == "pods" else asks(pod)[name]


def fate(pod):
    """Returns how the pod fails, which a test chooses in the model's `env`: `crash`, `die` or `hang`."""
    return next((v.get("value") for v in pod["spec"]["containers"][0].get("env", []) if v["name"] == "FATE"), None)


class Kubernetes:
    def __init__(self, api):
        self.api, self.clears_nominations = api, False
        self.origin, self.gpus, self._steps = Origin(api), Gpus(api), {}
        self._addresses, self.router_fate = ip_network("10.0.0.0/16").hosts(), None
        self.secrets = Secrets()
        api.admit = self._admit

    def step(self):
        for part in (self._collect, self._replicate, self._count_quotas, self._bind, self._schedule, self._run):
            part()

    def gpus_used(self, namespace):
        return self._used(namespace, f"requests.{DEFAULT_GPU_RESOURCE}") // 1000

    def _admit(self, kind, body):
        if bad := [value for value in body["metadata"].get("labels", {}).values() if " " in value]:
            raise ApiError(422, f"metadata.labels: Invalid value: {bad[0]!r}")
        namespace = body["metadata"].get("namespace", "")
        for quota in self.api.list(kinds.QUOTA, namespace) if kind == kinds.POD else []:
            for resource, hard in amounts(quota["spec"]["hard"]).items():
                if (asked := _charge(body, resource)) is None:
                    raise ApiError(403, f"failed quota: {quota['metadata']['name']}: must specify {resource}")
                if asked and self._used(namespace, resource) + asked > hard:
                    raise ApiError(
                        403, f"exceeded quota: {quota['metadata']['name']}, requested: {format_quantity(asked)}"
                    )

    def _used(self, namespace, resource):
        pods = (pod for pod in self.api.list(kinds.POD, namespace) if pod["status"]["phase"] != "Failed")
        return sum(_charge(pod, resource) or 0 for pod in pods)

    def _count_quotas(self):
        for quota in self.api.all(kinds.QUOTA):
            used = {
                name: format_quantity(self._used(quota["metadata"]["namespace"], name))
                for name in quota["spec"]["hard"]
            }
            self.api.change(kinds.QUOTA, quota, {"status": {"used": used}})

    def _collect(self):
        owners = {
            raw["metadata"]["uid"]
            for kind in (kinds.INFERENCE_MODEL, kinds.DEPLOYMENT, kinds.GPU_NODE)
            for raw in self.api.all(kind)
        }
        owned = (kinds.DEPLOYMENT, kinds.POD, kinds.CLAIM, kinds.CLAIM_TEMPLATE, kinds.SERVICE, kinds.DISRUPTION_BUDGET)
        for kind in owned:
            for metadata in [raw["metadata"] for raw in self.api.all(kind)]:
                if any(owner["uid"] not in owners for owner in metadata.get("ownerReferences", [])):
                    self.api.delete(kind, metadata["namespace"], metadata["name"])

    def _replicate(self):
        for deployment in self.api.all(kinds.DEPLOYMENT):
            metadata, spec, refusal = deployment["metadata"], deployment["spec"], []
            owner = {"kind": "ReplicaSet", "name": f"{metadata['name']}-5d9c7b", "uid": metadata["uid"]}
            owned = self.api.pods_by("owner", metadata["uid"])
            pods = [pod for pod in owned if pod["metadata"]["ownerReferences"] == [owner] and is_live(pod)]
            pods = self._restart(pods, spec) if metadata["labels"][ROLE_LABEL] == "router" else pods
            for pod in sorted(pods, key=_first_to_go)[: max(len(pods) - spec["replicas"], 0)]:
                self.api.delete(kinds.POD, metadata["namespace"], pod["metadata"]["name"])
            ours = {"namespace": metadata["namespace"], "generateName": f"{owner['name']}-", "ownerReferences": [owner]}
            priority = PRIORITIES.get(spec["template"]["spec"].get("priorityClassName"), 0)
            try:
                for _ in range(spec["replicas"] - len(pods)):
                    self.api.create(
                        kinds.POD, merged(spec["template"], {"metadata": ours, "spec": {"priority": priority}})
                    )
            except ApiError as error:
                refusal = [{"type": "ReplicaFailure", "message": str(error)}]
            if deployment.get("status", {}).get("conditions") != refusal:
                self.api.change(kinds.DEPLOYMENT, deployment, {"status": {"conditions": refusal}})

    def _restart(self, pods, spec):
        """Returns the pods of the current template. The others are deleted as far as enough stay ready."""
        template, least = spec["template"], spec["replicas"] - spec["strategy"]["rollingUpdate"]["maxUnavailable"]
        wanted = template["spec"]["containers"], template["metadata"]["labels"]
        current = [pod for pod in pods if (pod["spec"]["containers"], pod["metadata"]["labels"]) == wanted]
        old = sorted((pod for pod in pods if pod not in current), key=is_ready, reverse=True)
        for pod in old[max(least - sum(map(is_ready, current)), 0) :]:
            self.api.delete(kinds.POD, pod["metadata"]["namespace"], pod["metadata"]["name"])
        return current

    def _bind(self):
        for claim in self.api.all(kinds.CLAIM):
            metadata = claim["metadata"]
            if "deletionTimestamp" not in metadata:
                protected = {"finalizers": ["kubernetes.io/pvc-protection"]}
                self.api.change(kinds.CLAIM, claim, {"metadata": protected, "status": {"phase": "Bound"}})
            elif not metadata["finalizers"] or metadata["name"] not in map(
                _claim, self.api.pods_by("namespace", metadata["namespace"])
            ):
                self.api.remove(kinds.CLAIM, claim)

    def _schedule(self):
        """Schedules pods by priority and then by age, whoever owns them."""
        self.gpus.make_claims()
        pending = [pod for pod in self.api.pods_by("node", "") if not pod["spec"].get("schedulingGates")]
        for pod in sorted(pending, key=lambda pod: -pod["spec"].get("priority", 0)):
            nodes = sorted(self.api.all(kinds.NODE), key=lambda node: self._rank(pod, node["metadata"]["name"]))
            verdicts = []
            for node in nodes:
                verdicts.append((self._why_not(pod, node), node["metadata"]["name"]))
                if not verdicts[-1][0]:
                    break
            scheduled = {"type": "PodScheduled", "status": "True", "lastTransitionTime": self.api.stamp()}
            if name := next((name for why, name in verdicts if not why), None):
                status = {"conditions": [scheduled], "nominatedNodeName": None}
                self.gpus.allocate(pod, name)
                self.api.change(kinds.POD, pod, {"spec": {"nodeName": name}, "status": status})
                continue
            self._preempt(pod, nodes)
            counts = ", ".join(f"{count} {why}" for why, count in sorted(Counter(why for why, _ in verdicts).items()))
            verdict = {
                "status": "False",
                "reason": "Unschedulable",
                "message": f"0/{len(nodes)} nodes are available: {counts}.",
            }
            status = {"conditions": [scheduled | condition(pod, "PodScheduled") | verdict]}
            if self.clears_nominations and self._steps.get(pod["metadata"]["uid"]) != self.api.now:
                self._steps[pod["metadata"]["uid"]], status["nominatedNodeName"] = self.api.now, None
            self.api.change(kinds.POD, pod, {"status": status})

    def _rank(self, pod, node):
        """A nomination comes first, and then a preference. Pods are spread over nodes with shared GPUs."""
        affinity = pod["spec"].get("affinity", {}).get("nodeAffinity", {})
        terms = (term["preference"] for term in affinity.get("preferredDuringSchedulingIgnoredDuringExecution", []))
        return (
            node != pod["status"].get("nominatedNodeName"),
            not any(node in field["values"] for term in terms for field in term.get("matchFields", [])),
            len(self.api.pods_by("node", node)) if self.gpus.is_shared(node) else 0,
        )

    def _preempt(self, pod, nodes):
        """Preempts the newest pod of lower priority that is in the way, unless one is already terminating."""
        if "priorityClassName" not in pod["spec"]:
            return None
        placed = [other for other in self.api.all(kinds.POD) if other["spec"].get("nodeName")]
        lower = [other for other in placed if other["spec"].get("priority", 0) < pod["spec"].get("priority", 0)]
        nodes = {node["metadata"]["name"]: node for node in nodes}
        for other in sorted(lower, key=lambda other: not is_live(other))[::-1]:
            if not self._why_not(pod, nodes[other["spec"]["nodeName"]], without=other):
                return self.api.delete(kinds.POD, other["metadata"]["namespace"], other["metadata"]["name"])
        return None

    def _why_not(self, pod, node, without=None):
        name, spec = node["metadata"]["name"], pod["spec"]
        claim = _claim(pod) and self.api.get(kinds.CLAIM, pod["metadata"]["namespace"], _claim(pod))
        if _claim(pod) and (not claim or "deletionTimestamp" in claim["metadata"]):
            return "persistentvolumeclaim is being deleted"
        if node["spec"].get("unschedulable") and not any(
            t == {"operator": "Exists"} for t in spec.get("tolerations", [])
        ):
            return "node(s) were unschedulable"
        if not _is_allowed(spec, node["metadata"]["labels"] | {"metadata.name": name}):
            return "node(s) didn't match Pod's node affinity/selector"
        others = [
            other
            for other in [*self.api.pods_by("node", name), *self.api.pods_by("node", "")]
            if other is not without
            and other["metadata"]["uid"] != pod["metadata"]["uid"]
            and other["status"]["phase"] != "Failed"
            if other["spec"].get("nodeName") == name
            or (
                other["status"].get("nominatedNodeName") == name
                and other["spec"].get("priority", 0) >= spec.get("priority", 0)
            )
        ]
        asked, room = [*map(asks, [pod, *others])], _counted(tuple(node["status"]["allocatable"].items()))
        if short := [resource for resource in asked[0] if sum(each[resource] for each in asked) > room[resource]]:
            return ", ".join(f"Insufficient {resource}" for resource in short)
        terms = (
            spec.get("affinity", {})
            .get("podAntiAffinity", {})
            .get("requiredDuringSchedulingIgnoredDuringExecution", [])
        )
        if any(
            t["labelSelector"]["matchLabels"].items() <= o["metadata"].get("labels", {}).items()
            for t in terms
            for o in others
        ):
            return "node(s) didn't match pod anti-affinity rules"
        return None if self.gpus.can_allocate(pod, name) else "cannot allocate all claims"

    def _run(self):
        for pod in self.api.all(kinds.POD):
            if is_ready(pod) and fate(pod) != "die" and not self.router_fate:
                continue
            metadata, scheduled = pod["metadata"], condition(pod, "PodScheduled")
            role = metadata.get("labels", {}).get(ROLE_LABEL)
            if "deletionTimestamp" in metadata:
                if self.api.has_passed(0, metadata["deletionTimestamp"]):
                    self.api.remove(kinds.POD, pod)
            elif pod["spec"].get("nodeName") and role in ("server", "source", "router") and is_live(pod):
                has_started = self.api.has_passed(START_SECONDS, scheduled["lastTransitionTime"])
                if has_started and (status := self._next_status(pod, role, scheduled)):
                    self.api.change(kinds.POD, pod, {"status": {"podIP": self._address(pod)} | status})

    def _address(self, pod):
        return pod["status"].get("podIP") or str(next(self._addresses))

    def _next_status(self, pod, role, scheduled):
        if role == "source":
            return self.origin.status_of(pod)
        if role == "server" and not (condition(pod, "Ready") or self.gpus.is_admitted(pod)):
            return None
        if role == "router" and self.router_fate:
            waiting = {"state": {"waiting": {"reason": "ImagePullBackOff", "message": "Back-off pulling image"}}}
            return {"conditions": [scheduled], "containerStatuses": [waiting] * (self.router_fate == "no image")}
        if role == "router" and not all(state.usable for state in self.secrets.of(pod).values()):
            return {"phase": "Running"}
        if ready := condition(pod, "Ready"):
            if fate(pod) != "die" or not self.api.has_passed(DYING_SECONDS, ready["lastTransitionTime"]):
                return None
            message = "Pod ephemeral local storage usage exceeds the total limit of containers 1Ki."
            return {"phase": "Failed", "reason": "Evicted", "message": message, "conditions": [scheduled]}
        if fate(pod) == "crash":
            return {"containerStatuses": [{"lastState": {"terminated": {"exitCode": 137, "reason": "OOMKilled"}}}]}
        ready = {"type": "Ready", "status": "True", "lastTransitionTime": self.api.stamp()}
        return {"phase": "Running", "conditions": [scheduled] + [ready] * (fate(pod) != "hang")}


def _claim(pod):
    claims = (
        volume["persistentVolumeClaim"]
        for volume in pod["spec"].get("volumes", [])
        if "persistentVolumeClaim" in volume
    )
    return next((claim["claimName"] for claim in claims), None)


def _first_to_go(pod):
    cost = int(pod["metadata"].get("annotations", {}).get("controller.kubernetes.io/pod-deletion-cost", 0))
    return (
        bool(pod["spec"].get("nodeName")),
        is_ready(pod),
        cost,
        [-ord(c) for c in pod["metadata"]["creationTimestamp"]],
    )


def _is_allowed(spec, labels):
    def holds(requirement):
        found, values = labels.get(requirement["key"]), requirement.get("values", [])
        return {"In": found in values, "NotIn": found not in values, "DoesNotExist": found is None}[
            requirement["operator"]
        ]

    required = (
        spec.get("affinity", {}).get("nodeAffinity", {}).get("requiredDuringSchedulingIgnoredDuringExecution", {})
    )
    terms = required.get("nodeSelectorTerms", [{}])
    matches = any(all(map(holds, term.get("matchExpressions", []) + term.get("matchFields", []))) for term in terms)
    return matches and spec.get("nodeSelector", {}).items() <= labels.items()
