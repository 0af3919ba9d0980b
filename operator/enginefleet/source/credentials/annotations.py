"""Reads the Secret's KServe annotations from the API server, as the tenant's service account. A volume omits them."""

import os
from pathlib import Path
from typing import Any
from urllib.parse import quote

import requests

from enginefleet.diagnosis import Failure, Reason
from enginefleet.source.credentials import kserve

_SECONDS = 5
_METADATA_ONLY = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"


def with_annotations(secret: dict[str, str], name: str, token_directory: Path) -> tuple[dict[str, str], str]:
    """Returns the Secret's keys plus those from its annotations, and a hint for failures if those were unreadable."""
    try:
        metadata = _get(token_directory, "secrets", name, _METADATA_ONLY)["metadata"]
    except Failure as failure:
        if kserve.ENDPOINT in secret:
            return secret, ""
        unread = (
            f"the Secret's annotation serving.kserve.io/s3-endpoint is unknown, since {failure.message}: "
            "allow that with a Role, or add the key AWS_ENDPOINT_URL, or for AWS itself AWS_REGION"
        )
        # A Secret with enginefleet's own keys may not be KServe's, and must work without annotations.
        if kserve.ACCESS_KEY in secret and "AWS_REGION" not in secret:
            raise Failure(failure.reason, unread) from failure
        return secret, "" if "AWS_REGION" in secret else f". If the store is not AWS: {unread}"
    secret = secret | kserve.keys_from_annotations(metadata.get("annotations", {}))
    if config_map := secret.get(kserve.CA_CONFIG_MAP):
        data = _get(token_directory, "configmaps", config_map, "application/json").get("data", {})
        secret = {"ca.crt": data.get("cabundle.crt", "")} | secret
    return secret, ""


def _get(token_directory: Path, kind: str, name: str, accept: str) -> Any:
    token, namespace = ((token_directory / file).read_text().strip() for file in ("token", "namespace"))
    host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ["KUBERNETES_SERVICE_PORT"]
    server = f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
    with requests.Session() as session:
        session.trust_env = False  # no proxy
        try:
            reply = session.get(
                f"{server}/api/v1/namespaces/{namespace}/{kind}/{quote(name, safe='')}",
                headers={"Authorization": f"Bearer {token}", "Accept": accept},
                verify=str(token_directory / "ca.crt"),
                timeout=_SECONDS,
                allow_redirects=False,
            )
        except requests.RequestException as error:
            message = f"the API server cannot be reached ({type(error).__name__})"
            raise Failure(Reason.SOURCE_UNAVAILABLE, message) from error
    if reply.status_code == 403:
        raise Failure(Reason.SOURCE_UNAUTHORIZED, f"the pod's service account may not get {kind}/{name}")
    if reply.status_code != 200:
        raise Failure(Reason.SOURCE_UNAVAILABLE, f"the API server answered {reply.status_code} for {kind}/{name}")
    return reply.json()
