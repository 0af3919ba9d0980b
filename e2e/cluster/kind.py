"""The kind provider, for machines with a Docker engine. It has never been run."""

import json
import os
import re
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from e2e.cluster import toolchain
from e2e.cluster.base import Cluster, NodeSpec
from e2e.cluster.control_plane import host_zone
from e2e.cluster.shell import BUILD, run
from e2e.simulation import node as simulation

# As kind's node image has it for its own runtimes.
NVIDIA_RUNTIME = simulation.containerd_runtime(systemd_cgroup=True, base_spec="/etc/containerd/cri-base.json")

_KIND_VERSION = "v0.31.0"
_SHARED_PATHS = (simulation.DIRECTORY, "/var/lib/enginefleet")


def _docker_network() -> dict[str, str]:
    ranges = json.loads(run("docker", "network", "inspect", "kind"))[0]["IPAM"]["Config"]
    return next(entry for entry in ranges if "." in entry.get("Gateway", ""))


class KindCluster(Cluster):
    """kind's own network plugin enforces NetworkPolicies."""

    @property
    def running(self) -> bool:
        containers = run("docker", "ps", "--quiet", f"--filter=label=io.x-k8s.kind.cluster={self.name}")
        return self.kubectl_script.exists() and bool(containers)

    @property
    def host_address(self) -> str:
        return _docker_network()["Gateway"]

    @property
    def client_range(self) -> str:
        return _docker_network()["Subnet"]

    @property
    def prefix(self) -> list[str]:
        return []

    def network(self) -> AbstractContextManager[None]:
        """The API is on loopback. Pod IPs and ClusterIPs need routes on the machine, which are not added."""
        return nullcontext()

    @contextmanager
    def service(self, namespace: str, name: str, port: int) -> Iterator[str]:
        command = [self.kubectl_script, "port-forward", f"--namespace={namespace}", f"service/{name}", f":{port}"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as forwarder:
            try:
                yield forwarder.stdout.readline().split()[2]  # Forwarding from ADDRESS -> PORT
            finally:
                forwarder.terminate()

    def prepare(self, images: Sequence[str] = ()) -> None:
        self._kind().ensure_kind()

    def node_exec(self, node: str, *command: str) -> str:
        return run("docker", "exec", (self.directory / "nodes" / node / "container").read_text(), *command)

    def _create(self, nodes: Sequence[NodeSpec], images: Sequence[str]) -> None:
        config = {
            "apiVersion": "kind.x-k8s.io/v1alpha4",
            "kind": "Cluster",
            "featureGates": simulation.FEATURE_GATES,
            "containerdConfigPatches": [NVIDIA_RUNTIME],
            "nodes": [{"role": "control-plane"}, *map(self._worker, nodes)],
        }
        for number, spec in enumerate(nodes, 1):
            container = f"{self.name}-worker{number if number > 1 else ''}"
            (self.directory / "nodes" / spec.name / "container").write_text(container)
        (self.directory / "kind.json").write_text(json.dumps(config))
        self._kind().create(self.directory / "kind.json")
        self._load_images(images)
        dns = ("--namespace=kube-system", "configmap/coredns")
        corefile = self.kubectl("get", *dns, "--output=jsonpath={.data.Corefile}") + host_zone(self.host_address)
        # kubeadm exempts the cluster's own names from the cache of 30 seconds, which kube-dns does not.
        corefile = re.sub(r"disable (success|denial) \S+", "", corefile)
        self.kubectl("patch", *dns, "--patch", json.dumps({"data": {"Corefile": corefile}}))
        self.kubectl("rollout", "restart", "--namespace=kube-system", "deployment/coredns")

    def _add_node(self, spec: NodeSpec, images: Sequence[str]) -> None:
        raise NotImplementedError("kind cannot add a node to a running cluster")

    def _remove_node(self, name: str) -> None:
        run("docker", "rm", "--force", (self.directory / "nodes" / name / "container").read_text())

    def _load_images(self, images: Sequence[str]) -> None:
        for image in images:
            self._kind().load_docker_image(image)

    def _destroy(self) -> None:
        self.prepare()
        if self.running:
            # Pods wrote these as root, and this process may not be.
            for node in self.directory.glob("nodes/*/container"):
                self.node_exec(node.parent.name, "chown", "--recursive", str(os.getuid()), *_SHARED_PATHS)
        self._kind().delete()

    def _worker(self, spec: NodeSpec) -> dict[str, object]:
        mounts = []
        for path in _SHARED_PATHS:
            self.node_path(spec.name, path).mkdir(parents=True, exist_ok=True)
            mounts.append({"hostPath": str(self.node_path(spec.name, path)), "containerPath": path})
        naming = json.dumps({"kind": "JoinConfiguration", "nodeRegistration": {"name": spec.name}})
        return {
            "role": "worker",
            "labels": spec.all_labels,
            "extraMounts": mounts,
            "kubeadmConfigPatches": [naming],
        }

    def _kind(self) -> Any:
        from pytest_kind import cluster

        # Its default is years old, and the variable that overrides it is read when pytest loads the plugin.
        cluster.KIND_VERSION = _KIND_VERSION
        BUILD.mkdir(exist_ok=True)
        return cluster.KindCluster(
            self.name,
            kubeconfig=self.kubeconfig,
            image=f"kindest/node:v{toolchain.KUBERNETES_VERSION}",
            kind_path=BUILD / f"kind-{_KIND_VERSION}",
        )
