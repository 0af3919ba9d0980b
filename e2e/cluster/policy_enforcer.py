"""The daemon that enforces NetworkPolicies on the nodes of a Docker-free cluster.

Usage: python -m e2e.cluster.policy_enforcer CLUSTER_DIRECTORY API_SERVER_URL

Like a real plugin, it learns a pod's address from the pod's status. Until then no selector admits that pod.
"""

import json
import sys
import threading
import time
from pathlib import Path

import requests

from e2e.cluster.node import Node
from e2e.cluster.pki import Authority
from e2e.cluster.policy_rules import Json, Objects, rules_for
from e2e.cluster.shell import CommandError, run

_PATHS = ("/api/v1/pods", "/api/v1/namespaces", "/apis/networking.k8s.io/v1/networkpolicies")
_RETRY_SECONDS = 1
_GATHER_SECONDS = 0.05


class _Watch(threading.Thread):
    def __init__(self, url: str, authority: Authority, changed: threading.Event) -> None:
        super().__init__(daemon=True)
        self.objects: dict[str, Json] | None = None
        self._url, self._changed, self._session = url, changed, requests.Session()
        admin = authority.pair("admin")
        self._session.trust_env = False
        self._session.cert = (str(admin.certificate), str(admin.key))
        self._session.verify = str(authority.pair("ca").certificate)

    def run(self) -> None:
        while True:
            try:
                self._follow()
            except (requests.RequestException, KeyError, ValueError) as error:
                print(f"{self._url}: {error!r}", flush=True)
                time.sleep(_RETRY_SECONDS)

    def _follow(self) -> None:
        listed = self._session.get(self._url, timeout=60).json()
        self.objects = objects = {item["metadata"]["uid"]: item for item in listed["items"]}
        self._changed.set()
        query = {"watch": "true", "resourceVersion": listed["metadata"]["resourceVersion"]}
        with self._session.get(self._url, params=query, stream=True, timeout=(60, None)) as response:
            for event in map(json.loads, response.iter_lines(chunk_size=None)):
                uid = event["object"]["metadata"]["uid"]  # an ERROR has none, and so starts a new list
                if event["type"] == "DELETED":
                    del objects[uid]
                else:
                    objects[uid] = event["object"]
                self._changed.set()


def enforce(directory: Path, url: str) -> None:
    changed = threading.Event()
    watches = [_Watch(url + path, Authority(directory / "pki"), changed) for path in _PATHS]
    for watch in watches:
        watch.start()
    # By the node's process, since a node that has rebooted has lost its rules.
    in_force: dict[tuple[str, ...], str] = {}
    is_complete = True
    while True:
        changed.wait(None if is_complete else _RETRY_SECONDS)
        time.sleep(_GATHER_SECONDS)
        changed.clear()
        if all(watch.objects is not None for watch in watches):
            objects = Objects(*(list(watch.objects.values()) for watch in watches))
            nodes = [Node(slot.parent) for slot in directory.glob("nodes/*/slot")]
            is_complete = not [node for node in nodes if not _update(node, rules_for(node.name, objects), in_force)]


def _update(node: Node, rules: str, in_force: dict[tuple[str, ...], str]) -> bool:
    try:
        prefix = tuple(node.prefix)
        if not node.has_booted:
            return False
        if in_force.get(prefix) != rules:
            run(*prefix, "iptables-restore", input=rules)
            in_force[prefix] = rules
    except RuntimeError:  # it is switched off
        return False
    except CommandError as error:
        print(error, flush=True)
        return False
    return True


if __name__ == "__main__":
    enforce(Path(sys.argv[1]), sys.argv[2])
