"""Which GPU each pod gets on a node with shared GPUs: from the device plugin's time slices, or through a DRA claim."""

import json
import random
import re
from collections import Counter

from enginefleet.api.names import ROLE_LABEL
from enginefleet.kube import kinds

SLICE = "nvidia.com/gpu.shared"
_REPORTED_AFTER_SECONDS = 2


class Gpus:
    def __init__(self, api):
        self.api, self._random = api, random.Random(0)
        self.slices, self.dra_nodes = {}, set()
        """By node, the resource and the number of slices of each GPU."""
        self._given, self._claims = {}, {}

    def is_shared(self, node):
        return node in self.slices or node in self.dra_nodes

    def of_node(self, node):
        return self.api.get(kinds.GPU_NODE, "", node)["status"]["runtimes"]["default"]["gpus"]

    def of_pod(self, pod):
        return self._given.get(pod["metadata"]["uid"], (None, 0))[0]

    def pods_on(self, node, uuid):
        on_node = self.api.pods_by("node", node)
        return [pod for pod in on_node if self.of_pod(pod) == uuid and pod["status"]["phase"] != "Failed"]

    def make_claims(self):
        """A pod's claim is a copy of its template, made as soon as both exist, even while the pod has a gate."""
        for pod in self.api.pods_by("node", ""):
            for claim in pod["spec"].get("resourceClaims", []):
                key = pod["metadata"]["namespace"], claim["resourceClaimTemplateName"]
                if template := self.api.get(kinds.CLAIM_TEMPLATE, *key):
                    self._claims.setdefault(pod["metadata"]["uid"], template["spec"]["spec"]["devices"]["requests"][0])

    def can_allocate(self, pod, node):
        return not pod["spec"].get("resourceClaims") or bool(self._first_fit(pod, node))

    def allocate(self, pod, node):
        limits = pod["spec"]["containers"][0].get("resources", {}).get("limits", {})
        if pod["spec"].get("resourceClaims"):
            self._given[pod["metadata"]["uid"]] = self._first_fit(pod, node)
        elif node in self.slices and self.slices[node][0] in limits:
            taken = Counter({gpu["uuid"]: len(self.pods_on(node, gpu["uuid"])) for gpu in self.of_node(node)})
            fewest = [uuid for uuid in taken if taken[uuid] == min(taken.values())]
            self._given[pod["metadata"]["uid"]] = self._random.choice(fewest), 0

    def is_admitted(self, pod):
        """Whether the launcher would go on."""
        spec = self.api.get(kinds.GPU_NODE, "", pod["spec"]["nodeName"]).get("spec", {})
        entries = (entry for entry in spec.get("admitted", []) if entry["name"] == pod["metadata"]["name"])
        return not spec.get("timeSliced") or any(self.of_pod(pod) in entry["gpus"] for entry in entries)

    def use(self, node):
        """Returns the agent's `gpuUse`. It polls the kubelet, so it learns of a pod a moment late."""
        use = {}
        for uuid in (gpu["uuid"] for gpu in self.of_node(node)):
            pods = [pod for pod in self.pods_on(node, uuid) if self._has_been_seen(pod)]
            working = [pod["metadata"] for pod in pods if _role(pod) not in ("holder", "placeholder")]
            use[uuid] = {
                "slices": self.slices[node][1] if node in self.slices else 0,
                "takenSlices": len(pods),
                "pods": sorted(f"{pod['namespace']}/{pod['name']}" for pod in working),
                "usedMiB": 8192 * any(_role(pod) is None for pod in pods),
            }
        return {uuid: found for uuid, found in use.items() if found["slices"] or found["pods"]}

    def _has_been_seen(self, pod):
        return self.api.has_passed(_REPORTED_AFTER_SECONDS, pod["status"]["conditions"][0]["lastTransitionTime"])

    def _first_fit(self, pod, node):
        """Returns the first GPU that the claim's first possible alternative fits, and the memory that it takes."""
        request = self._claims.get(pod["metadata"]["uid"], {"firstAvailable": []})
        for wish in [request["exactly"]] if "exactly" in request else request["firstAvailable"]:
            allowed = dict(re.findall(r"\.(\w+) in (\[.*?\])", wish["selectors"][0]["cel"]["expression"]))
            for gpu in self.of_node(node) if node in self.dra_nodes else ():
                own = {"productName": gpu["product"], "uuid": gpu["uuid"]}
                # With the driver's `unlimited`, a claim that names no amount takes none.
                mib = int(wish.get("capacity", {}).get("requests", {}).get("memory", "0").removesuffix("Mi"))
                taken = sum(self._given[other["metadata"]["uid"]][1] for other in self.pods_on(node, gpu["uuid"]))
                if all(own[key] in json.loads(allowed[key]) for key in allowed) and taken + mib <= gpu["memoryMib"]:
                    return gpu["uuid"], mib
        return None


def _role(pod):
    return pod["metadata"].get("labels", {}).get(ROLE_LABEL)
