"""A node of the Docker-free cluster: containerd, a kubelet and kube-proxy in their own namespaces."""

import secrets
import shutil
from collections.abc import Mapping
from pathlib import Path

from e2e.cluster import cgroups, image_store, network, node_config, toolchain
from e2e.cluster.control_plane import ControlPlane
from e2e.cluster.node_root import node_root
from e2e.cluster.process import Daemon
from e2e.cluster.shell import run, wait_until

_INIT = Path(__file__).with_name("node-init.sh")
_NAMESPACES = ("--mount", "--net", "--uts", "--ipc")


class Node:
    def __init__(self, directory: Path) -> None:
        self.directory, self.name = directory, directory.name
        self.daemon = Daemon(directory, "node")

    @property
    def slot(self) -> int:
        return int((self.directory / "slot").read_text())

    @property
    def prefix(self) -> list[str]:
        pid = self.daemon.require()
        return [
            *("nsenter", f"--target={pid}", *_NAMESPACES, "--cgroup", f"--pid=/proc/{pid}/ns/pid_for_children"),
            *("/usr/bin/env", "PATH=/usr/sbin:/usr/bin:/sbin:/bin"),
        ]

    @property
    def has_booted(self) -> bool:
        """Before the kubelet's log exists, the node's root and network may still be the machine's."""
        return (self.directory / "log/kubelet.log").exists()

    def reserve(self, slot: int) -> None:
        for part in ("var-lib", "log", "upper"):
            (self.directory / part).mkdir(parents=True, exist_ok=True)
        (self.directory / "slot").write_text(str(slot))

    def start(self, plane: ControlPlane, net: network.Network, labels: Mapping[str, str]) -> None:
        self._configure(plane)
        image_store.clone(self.directory / "var-lib/containerd")
        self.boot(net, labels)

    def boot(self, net: network.Network, labels: Mapping[str, str]) -> None:
        (self.directory / "log/kubelet.log").unlink(missing_ok=True)
        in_cgroups = cgroups.create(f"enginefleet-{self.name}-{secrets.token_hex(4)}", self.directory / "cgroups")
        self.daemon.start(
            *in_cgroups,
            *("unshare", *_NAMESPACES, "--pid", "--fork", "--kill-child"),
            *("sh", _INIT, self.name, self.directory, node_root(), toolchain.binary("kubelet").parent),
            network.node_address(self.slot),
            ",".join(f"{key}={value}" for key, value in labels.items()),
            *cgroups.hierarchies(),
        )
        net.attach(self.daemon, self.slot)
        wait_until(f"the kubelet of {self.name}", lambda: self.daemon.require() and self.has_booted)
        wait_until(f"containerd on {self.name}", lambda: run(*self.prefix, "ctr", "version"))

    def power_off(self) -> None:
        self.daemon.kill()
        cgroups.remove(self.directory / "cgroups")

    def remove(self) -> None:
        self.power_off()
        shutil.rmtree(self.directory)

    def _configure(self, plane: ControlPlane) -> None:
        root = self.directory / "upper"
        for path, text in node_config.files(self.slot, image_store.pause_image()).items():
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            (root / path).write_text(text)
        authority, target = plane.authority, root / "etc/kubernetes"
        kubelet = authority.issue(
            f"node-{self.name}",
            f"/O=system:nodes/CN=system:node:{self.name}",
            [f"IP:{network.node_address(self.slot)}"],
        )
        proxy = authority.issue(f"proxy-{self.name}", "/CN=system:kube-proxy")
        authority.write_kubeconfig(target / "kubelet.conf", plane.url, kubelet)
        authority.write_kubeconfig(target / "kube-proxy.conf", plane.url, proxy)
        shutil.copy(authority.pair("ca").certificate, target / "ca.crt")
        shutil.copy(kubelet.certificate, target / "kubelet.crt")
        shutil.copy(kubelet.key, target / "kubelet.key")
