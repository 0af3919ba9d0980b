"""Real pods that call a model, and so meet its NetworkPolicy as any tenant's would."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from e2e.cluster.shell import wait_until
from e2e.harness.fleet import Fleet, is_serving
from enginefleet.controller.manifests.common import CONTAINER_SECURITY
from enginefleet.kube import kinds

_NAME = "caller"
# All at once, since a refused connection costs its whole time-out.
_CONNECT = """
import json, socket, sys
from concurrent.futures import ThreadPoolExecutor

def accepts(address):
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host, int(port)), 1.5).close()
    except TimeoutError:
        return False
    return True

with ThreadPoolExecutor(len(sys.argv)) as pool:
    print(json.dumps(list(pool.map(accepts, sys.argv[1:]))))
"""


@dataclass(frozen=True)
class Caller:
    fleet: Fleet
    namespace: str

    def reaches(self, addresses: Sequence[str]) -> list[str]:
        """A port that is admitted but has no listener is an error, so that only a policy can leave one out."""
        wait_until("the caller's pod", lambda: is_serving(self.fleet.kube.get(kinds.POD, self.namespace, _NAME)))
        command = ("exec", "-n", self.namespace, _NAME, "--", "python", "-c", _CONNECT)
        answers = json.loads(self.fleet.cluster.kubectl(*command, *addresses))
        return [address for address, is_accepted in zip(addresses, answers, strict=True) if is_accepted]


@contextmanager
def caller(fleet: Fleet, node: str, labels: dict[str, str] | None = None) -> Iterator[Caller]:
    """In the fleet's present namespace."""
    container = {"name": _NAME, "image": fleet.images.operator, "command": ["sleep", "infinity"]}
    spec = {
        "nodeName": node,
        "terminationGracePeriodSeconds": 0,
        "securityContext": {"runAsNonRoot": True, "runAsUser": 1000, "seccompProfile": {"type": "RuntimeDefault"}},
        "containers": [container | {"securityContext": CONTAINER_SECURITY}],
    }
    namespace = fleet.namespace
    metadata = {"namespace": namespace, "name": _NAME, "labels": labels or {}}
    pod = fleet.kube.create(kinds.POD, kinds.POD.manifest(metadata, spec=spec))
    try:
        yield Caller(fleet, namespace)
    finally:
        fleet.kube.delete(kinds.POD, namespace, _NAME, pod["metadata"]["uid"])
