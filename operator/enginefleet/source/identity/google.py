"""Gets Google access tokens, for Cloud Storage and for Artifact Registry."""

import json
import re
from contextlib import nullcontext

import google.auth
from google.auth.credentials import Credentials
from google.auth.exceptions import DefaultCredentialsError, RefreshError, TransportError
from google.auth.transport.requests import Request
from google.oauth2 import service_account

from enginefleet.diagnosis import Failure, Reason
from enginefleet.source.base import FetchContext
from enginefleet.source.credentials.settings import GOOGLE_KEY
from enginefleet.source.errors import network_failure
from enginefleet.source.network.authorization import basic_authorization
from enginefleet.source.network.guard import unguarded
from enginefleet.source.network.origins import is_same_origin
from enginefleet.source.network.session import checked_session

_SCOPES = ["https://www.googleapis.com/auth/devstorage.read_only"]  # with which GKE's nodes pull images too
_GOOGLE_TOKEN_URI = "https://oauth2.googleapis.com/token"
_PROXY_HINT = ". Behind a proxy, NO_PROXY needs both metadata.google.internal and 169.254.169.254"


class GoogleIdentity:
    """The Secret's service account key, or else the pod's default credentials."""

    def __init__(self, context: FetchContext) -> None:
        self._guard, self._key = context.guard, context.settings.get(GOOGLE_KEY)
        self._credentials = _key_credentials(self._key) if self._key else _pod_credentials()

    def token(self) -> str | None:
        """Returns an access token, or None if there is neither a key nor a metadata server.

        It raises the library's own errors, so that the library can retry them.
        """
        if not self._credentials:
            return None
        if not self._credentials.valid:
            # A key names its own token server, so that is the tenant's endpoint like any other.
            session = checked_session(self._check_token_uri) if self._key else None
            with nullcontext() if self._key else unguarded():
                self._credentials.refresh(Request(session))  # type: ignore[no-untyped-call]
        return str(self._credentials.token)

    def failure(self, error: RefreshError) -> Failure:
        is_transient = error.retryable or isinstance(error.__cause__, TransportError)
        reason = Reason.SOURCE_UNAVAILABLE if is_transient else Reason.SOURCE_UNAUTHORIZED
        hint = _PROXY_HINT if self._guard.has_proxies and not self._key else ""
        return Failure(reason, f"cannot get a Google access token: {error.args[0]}{hint}")

    def _check_token_uri(self, url: str) -> None:
        """Refuses a redirect to another origin, which would get the signed assertion and with it an access token."""
        if not is_same_origin(json.loads(self._key or "{}")["token_uri"], url):
            raise Failure(Reason.SOURCE_FORBIDDEN, f"the token server of {GOOGLE_KEY} redirects to {url}")
        if url != _GOOGLE_TOKEN_URI:
            self._guard.check_url(url)


def registry_login(host: re.Match[str], context: FetchContext) -> str | None:
    """Returns the Authorization header for Artifact Registry, or None if the pod has no Google identity."""
    identity = GoogleIdentity(context)
    try:
        token = identity.token()
    except RefreshError as error:
        raise identity.failure(error) from error
    except TransportError as error:
        raise network_failure(error, "a Google access token") from error
    return token and basic_authorization(f"oauth2accesstoken:{token}".encode())


def _key_credentials(key: str) -> Credentials:
    """Loads a service account key. Other credential files are refused: they can name files and programs to run."""
    try:
        load = service_account.Credentials.from_service_account_info
        credentials: Credentials = load(json.loads(key), scopes=_SCOPES)  # type: ignore[no-untyped-call]
    except (ValueError, AttributeError, TypeError) as error:
        raise Failure(
            Reason.SOURCE_UNAUTHORIZED, f"{GOOGLE_KEY} in the Secret is not a service account's JSON key"
        ) from error
    return credentials


def _pod_credentials() -> Credentials | None:
    try:
        with unguarded():
            return google.auth.default(scopes=_SCOPES)[0]
    except DefaultCredentialsError:
        return None
