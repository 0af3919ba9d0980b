"""A toy cluster whose GPUs are shared, which checks after each change that none is overfilled."""

from enginefleet.api.names import MODEL_LABEL, REVISION_LABEL, SHARING_LABEL
from enginefleet.controller.settings import DraSettings, SharingSettings
from enginefleet.kube import kinds
from tests.unit.controller.toy.cluster import NAMESPACE, Cluster
from tests.unit.controller.toy.gpus import SLICE
from tests.unit.controller.world import L4, SETTINGS

MECHANISMS = ("time-slicing", "dra")
USABLE_MIB = 24_000
GPU = L4.replace(memory_mib=USABLE_MIB + 616, driver_mib=616)
PASS_SECONDS = 0.001
"""So a thousand requests a second keep a GPU busy."""


class SharingCluster(Cluster):
    def __init__(self, mechanism, nodes=(), *, resource=SLICE, slices=24):
        sharing = SharingSettings(mechanism=mechanism, gpu_resource=resource)
        serving = SETTINGS.serving.replace(sharing=sharing, dra=DraSettings(enabled=mechanism == "dra"))
        self._offer = {"slices": slices, "resource": resource}
        super().__init__(nodes, SETTINGS.replace(serving=serving))
        self.agents.pass_seconds[GPU.gpu_class] = PASS_SECONDS

    def add_node(self, name, gpus, **fields):
        super().add_node(name, gpus, **self._offer | fields)

    def add(self, name, mib, namespace=NAMESPACE, load=0, **spec):
        self.agents.memory_mib[name] = mib
        self.set_load(name, load)
        self.edit(name, namespace, **{"sharing": {"enabled": True}} | spec)

    def set_load(self, name, load):
        """Sends the model the requests that keep `load` GPUs busy."""
        self.traffic.keep_steady(name, round(load / PASS_SECONDS))

    def until_stable(self, *models):
        def is_stable(status):
            return status.state == "Ready" and not (status.history.roll or status.history.is_moving)

        self.until(lambda: all(is_stable(self.status(name)) for name in models))
        self.run(10)
        self.fewest_serving.clear()

    def layout(self):
        """Returns the models whose pods run, or may start, on each GPU that has any."""
        return {
            uuid: sorted(pod["metadata"]["labels"][MODEL_LABEL] for pod in pods)
            for uuid, pods in self._running().items()
        }

    def reserved_mib(self):
        return {uuid: sum(map(self._memory_of, pods)) for uuid, pods in self._running().items()}

    def _running(self):
        found = {}
        for pod in self.api.all(kinds.POD):
            is_triton = REVISION_LABEL in pod["metadata"].get("labels", {}) and pod["status"]["phase"] != "Failed"
            if is_triton and (uuid := self.gpus.of_pod(pod)) and self._may_start(pod):
                found.setdefault(uuid, []).append(pod)
        return found

    def _may_start(self, pod):
        return self.api.get(kinds.GPU_NODE, "", pod["spec"]["nodeName"]) and self.gpus.is_admitted(pod)

    def _memory_of(self, pod):
        labels = pod["metadata"]["labels"]
        given = labels.get(SHARING_LABEL, "")
        return int(given) if given.isdecimal() else self.agents.memory_of_revision[labels[REVISION_LABEL]]

    def _observe(self):
        assert max(self.reserved_mib().values(), default=0) <= USABLE_MIB, self.layout()
        super()._observe()
