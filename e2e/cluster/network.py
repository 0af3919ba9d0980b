"""The Docker-free cluster's network: a bridge in a namespace of its own, with no link to the machine's."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from e2e.cluster import toolchain
from e2e.cluster.process import Daemon
from e2e.cluster.shell import run, wait_until

HOST_ADDRESS = "10.200.0.1"
NODE_RANGE = "10.200.0.0/24"
POD_RANGE = "10.244.0.0/16"
SERVICE_RANGE = "10.96.0.0/24"
API_SERVICE_ADDRESS = "10.96.0.1"
# Every slot is routed from the start, so that adding a node changes nothing on the others.
SLOTS = range(1, 33)

_CLONE_NEWNET = 0x40000000


def node_address(slot: int) -> str:
    return f"10.200.0.{10 + slot}"


def pod_range(slot: int) -> str:
    return f"10.244.{slot}.0/24"


class Network:
    """The namespace lives as long as the processes in it, so a crash leaves nothing to remove."""

    def __init__(self, directory: Path) -> None:
        self.holder = Daemon(directory, "network")

    @property
    def prefix(self) -> list[str]:
        return _prefix(self.holder)

    def create(self) -> None:
        self.holder.start("unshare", "--net", "sleep", "infinity")
        _await_namespace(self.holder)
        _configure(
            self.holder,
            "link set lo up",
            # A bridge without an address of its own would change it as nodes come and go.
            f"link add bridge0 address {_hardware_address(0)} type bridge",
            f"address add {HOST_ADDRESS}/24 dev bridge0",
            "link set bridge0 up",
            *(f"route add {pod_range(slot)} via {node_address(slot)}" for slot in SLOTS),
        )

    def attach(self, node: Daemon, slot: int) -> None:
        _await_namespace(node)
        _configure(
            self.holder,
            f"link add node{slot} type veth peer eth0 address {_hardware_address(slot)} netns {node.pid}",
            f"link set node{slot} master bridge0 up",
        )
        _configure(
            node,
            "link set lo up",
            f"address add {node_address(slot)}/24 dev eth0",
            "link set eth0 up",
            *(f"route add {pod_range(other)} via {node_address(other)}" for other in SLOTS if other != slot),
            f"route add {SERVICE_RANGE} dev eth0",
        )

    def detach(self, slot: int) -> None:
        # The kernel removes a dead namespace's links only some time later.
        _configure(self.holder, f"link delete node{slot}")

    def route_services_through(self, slot: int) -> None:
        _configure(self.holder, f"route replace {SERVICE_RANGE} via {node_address(slot)}")

    @contextmanager
    def entered(self) -> Iterator[None]:
        with Path("/proc/thread-self/ns/net").open() as original, _namespace(self.holder).open() as ours:
            _set_namespace(ours.fileno())
            try:
                yield
            finally:
                _set_namespace(original.fileno())


def _hardware_address(slot: int) -> str:
    """Fixed, so that neighbours' caches stay right when a new node takes an old slot."""
    return f"02:00:0a:c8:00:{slot:02x}"


def _namespace(daemon: Daemon) -> Path:
    return Path(f"/proc/{daemon.require()}/ns/net")


def _prefix(daemon: Daemon) -> list[str]:
    return ["nsenter", f"--net={_namespace(daemon)}"]


def _await_namespace(daemon: Daemon) -> None:
    """Until unshare has run, the process is in our own namespace, which must never be configured."""
    ours = Path("/proc/thread-self/ns/net").readlink()
    wait_until("a network namespace", lambda: _namespace(daemon).readlink() != ours)


def _configure(daemon: Daemon, *commands: str) -> None:
    run(*_prefix(daemon), toolchain.binary("ip"), "-batch", "-", input="\n".join(commands) + "\n")


def _set_namespace(descriptor: int) -> None:
    if ctypes.CDLL(None, use_errno=True).setns(descriptor, _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
