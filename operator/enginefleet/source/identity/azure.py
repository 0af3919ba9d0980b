"""Logs in to ACR with the token and the variables that Microsoft Entra Workload ID gives a pod."""

import os
import re
from pathlib import Path

import requests

from enginefleet.diagnosis import Failure, Reason
from enginefleet.source.base import FetchContext
from enginefleet.source.errors import network_failure, status_failure
from enginefleet.source.network.authorization import basic_authorization, parse_token
from enginefleet.source.network.guard import unguarded
from enginefleet.source.network.origins import host_of
from enginefleet.source.network.session import CONNECT_SECONDS, READ_SECONDS, checked_session

_VARIABLES = ("AZURE_AUTHORITY_HOST", "AZURE_TENANT_ID", "AZURE_CLIENT_ID", "AZURE_FEDERATED_TOKEN_FILE")
_SCOPE = "https://containerregistry.azure.net/.default"  # good for nothing but registries
_AUTHORITY_ENDINGS = {"io": ".com", "cn": ".cn", "us": ".us"}
_USER = "00000000-0000-0000-0000-000000000000"


def registry_login(host: re.Match[str], context: FetchContext) -> str | None:
    """Returns the Authorization header for ACR, or None if the pod has no identity in the registry's cloud."""
    authority, tenant, client, file = values = [os.environ.get(name, "") for name in _VARIABLES]
    # The national clouds have other operators, so a token stays in the one that issued it.
    if not all(values) or not (host_of(authority) or "").endswith(_AUTHORITY_ENDINGS[host["cloud"]]):
        return None
    try:
        assertion = Path(file).read_text().strip()
    except OSError as error:
        raise Failure(Reason.VOLUME_MOUNT_FAILED, f"cannot read the pod's token for Azure: {error}") from error
    grant = {
        "grant_type": "client_credentials",
        "client_id": client,
        "client_assertion": assertion,
        "client_assertion_type": "urn:ietf:params:oauth:client-assertion-type:jwt-bearer",
        "scope": _SCOPE,
    }
    with unguarded(), requests.Session() as session:
        token = _exchange(session, f"{authority.rstrip('/')}/{tenant}/oauth2/v2.0/token", grant, "access_token")
    grant = {"grant_type": "access_token", "service": host[0], "tenant": tenant, "access_token": token}
    with checked_session(context.guard.check_url) as session:
        password = _exchange(session, f"https://{host[0]}/oauth2/exchange", grant, "refresh_token")
    return basic_authorization(f"{_USER}:{password}".encode())


def _exchange(session: requests.Session, url: str, grant: dict[str, str], wanted: str) -> str:
    try:
        # A redirect would carry the form along.
        reply = session.post(url, grant, allow_redirects=False, timeout=(CONNECT_SECONDS, READ_SECONDS))
    except requests.RequestException as error:
        raise network_failure(error, url) from error
    if reply.status_code == 200:
        return parse_token(reply.content, url, wanted)
    # Entra refuses with 400 too, and says which of the federated credential's fields is wrong.
    cause = re.search(r"AADSTS\d+[^\\\"]{0,400}", reply.text)
    failure = status_failure(reply.status_code, url, cause[0] if cause else "")
    raise Failure(Reason.SOURCE_UNAUTHORIZED, failure.message) if reply.status_code == 400 else failure
