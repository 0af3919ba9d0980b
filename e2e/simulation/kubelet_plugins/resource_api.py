"""Calls resource.k8s.io as the pod's service account."""

import functools
import json
import os
import ssl
from http import HTTPStatus
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from ..dra_devices import Json

_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")


def call(method: str, path: str, body: Json | None = None) -> Json | None:
    """Returns None if there is no such object. Any other failure is an OSError."""
    server = f"https://{os.environ['KUBERNETES_SERVICE_HOST']}:{os.environ['KUBERNETES_SERVICE_PORT']}"
    headers = {"Authorization": f"Bearer {(_ACCOUNT / 'token').read_text()}", "Content-Type": "application/json"}
    data = json.dumps(body).encode() if body else None
    request = Request(f"{server}/apis/resource.k8s.io/v1/{path}", data, headers, method=method)
    try:
        with urlopen(request, timeout=5, context=_trust()) as response:
            return json.load(response)
    except HTTPError as error:
        if error.code == HTTPStatus.NOT_FOUND:
            return None
        raise OSError(f"{method} {path}: {error.read().decode()}") from None


@functools.cache
def _trust() -> ssl.SSLContext:
    return ssl.create_default_context(cafile=_ACCOUNT / "ca.crt")
