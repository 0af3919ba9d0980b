"""Stand-ins for the admission of OpenShift and of a service mesh."""

import base64
import json
from collections.abc import Iterator
from contextlib import contextmanager

from e2e.cluster.shell import wait_until
from e2e.disruptions.policies import applied
from e2e.harness.fleet import SYSTEM, Json
from e2e.harness.lab import Lab
from enginefleet.api.names import ROLE_LABEL
from tests.servers.authority import PrivateAuthority
from tests.servers.base import Reply, Request, Server

ASSIGNED_IDS = range(1000850000, 1000860000)
_PROXY_PORT = 15001
_RELAY = f"""
import socket, sys, threading
def pipe(source, target):
    while data := source.recv(65536):
        target.sendall(data)
    target.shutdown(socket.SHUT_WR)
listener = socket.create_server(("", {_PROXY_PORT}))
while True:
    ends = listener.accept()[0], socket.create_connection((sys.argv[1], int(sys.argv[2])))
    for pair in (ends, ends[::-1]):
        threading.Thread(target=pipe, args=pair, daemon=True).start()
"""


class Admission(Server):
    """Assigns users as `restricted-v2` does, and sends a source pod's traffic through a sidecar.

    A mesh redirects with iptables. A proxy variable has the same effect: no connection while the sidecar is down.
    """

    def __init__(self, lab: Lab) -> None:
        self.authority, self._lab = PrivateAuthority(), lab
        self.has_native_sidecars = True
        super().__init__(lab.cluster.host_address, tls=self.authority)

    def answer(self, request: Request) -> Reply:
        review = json.loads(request.body)
        asked = review.pop("request")
        metadata, spec = asked["object"]["metadata"], asked["object"]["spec"]
        user = spec["securityContext"].setdefault("runAsUser", ASSIGNED_IDS[0])
        spec["securityContext"].setdefault("fsGroup", ASSIGNED_IDS[0])
        if metadata.get("labels", {}).get(ROLE_LABEL) == "source":
            self._inject(spec, metadata["annotations"].get("sidecar.istio.io/nativeSidecar") == "true")
        if user in ASSIGNED_IDS:
            patch = json.dumps([{"op": "replace", "path": "/spec", "value": spec}]).encode()
            verdict = {"allowed": True, "patchType": "JSONPatch", "patch": base64.b64encode(patch).decode()}
        else:
            message = (
                "unable to validate against any security context constraint: [provider restricted-v2: .containers[0]"
                f".runAsUser: Invalid value: {user}: must be in the ranges: [{ASSIGNED_IDS[0]}, {ASSIGNED_IDS[-1]}]]"
            )
            verdict = {"allowed": False, "status": {"code": 403, "message": message}}
        review["response"] = {"uid": asked["uid"], **verdict}
        return Reply(200, json.dumps(review).encode(), {"Content-Type": "application/json"})

    def _inject(self, spec: Json, asks_for_native: bool) -> None:
        (fetch,) = spec["initContainers"]
        fetch["env"].append({"name": "HTTP_PROXY", "value": f"http://127.0.0.1:{_PROXY_PORT}"})
        sidecar = {key: fetch[key] for key in ("image", "securityContext")} | {
            "name": "proxy",
            "command": ["python", "-c", _RELAY, self._lab.web.host, str(self._lab.web.port)],
            "startupProbe": {"tcpSocket": {"port": _PROXY_PORT}, "periodSeconds": 1, "failureThreshold": 60},
        }
        if asks_for_native and self.has_native_sidecars:
            spec["initContainers"].insert(0, sidecar | {"restartPolicy": "Always"})
        else:
            spec["containers"].append(sidecar)


@contextmanager
def openshift_with_a_mesh(lab: Lab) -> Iterator[Admission]:
    """In the lab's namespace and the operator's. The agents stand for pods that may use `privileged`."""
    namespaces = {"key": "kubernetes.io/metadata.name", "operator": "In", "values": [lab.namespace, SYSTEM]}
    with Admission(lab) as admission:
        authority = base64.b64encode(admission.authority.pem.encode()).decode()
        hook = {
            "name": "platform.e2e.test",
            "clientConfig": {"url": admission.url, "caBundle": authority},
            "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}],
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "namespaceSelector": {"matchExpressions": [namespaces]},
            "objectSelector": {"matchExpressions": [{"key": ROLE_LABEL, "operator": "NotIn", "values": ["agent"]}]},
        }
        kind = {"apiVersion": "admissionregistration.k8s.io/v1", "kind": "MutatingWebhookConfiguration"}
        with applied(lab, kind | {"metadata": {"name": lab.namespace}, "webhooks": [hook]}):
            probe = ("run", "probe", "--image=probe", "--dry-run=server", "--namespace", SYSTEM)
            wait_until("the webhook to be called", lambda: lab.cluster.kubectl(*probe) and admission.requests)
            yield admission
