"""gs://BUCKET/OBJECT"""

import json
import os
from contextlib import nullcontext

import google.auth
import requests
from google.api_core.exceptions import GoogleAPICallError
from google.auth.credentials import AnonymousCredentials, Credentials
from google.auth.exceptions import DefaultCredentialsError, RefreshError, TransportError
from google.auth.transport.requests import Request
from google.cloud.storage import Client
from google.cloud.storage.exceptions import DataCorruption
from google.oauth2 import service_account

from enginefleet.diagnosis import Failure, Reason
from enginefleet.source.base import CONNECT_SECONDS, READ_SECONDS, Context, Sink, beside, split_uri
from enginefleet.source.errors import Interruption, network_failure, status_failure
from enginefleet.source.guard import unguarded
from enginefleet.source.settings import GOOGLE_KEY
from enginefleet.source.web import checked_session

_SCOPES = ["https://www.googleapis.com/auth/devstorage.read_only"]
_GOOGLE_TOKEN_URI = "https://oauth2.googleapis.com/token"
_ONE_ATTEMPT = {"retry": None, "timeout": (CONNECT_SECONDS, READ_SECONDS)}  # The caller retries.


class GcsSource:
    def __init__(self, context: Context) -> None:
        bucket, self._name = split_uri(context.request.uri)
        self.version = context.request.version
        self._guard = context.guard
        self._key = context.settings.get(GOOGLE_KEY)
        self._credentials = _key_credentials(self._key) if self._key else _pod_credentials()
        session = checked_session(context.guard.check_url)
        session.auth = self._authorize
        endpoint = context.settings.get("GCS_ENDPOINT")
        # The client would otherwise look the bucket up for its traces, from a thread of its own.
        os.environ["DISABLE_GCS_PYTHON_CLIENT_OTEL_BUCKET_METADATA"] = "true"
        # The client's own session would look credentials up under the guard, so ours signs instead.
        client = Client(
            project=None,
            credentials=AnonymousCredentials(),  # type: ignore[no-untyped-call]
            client_options={"api_endpoint": endpoint.rstrip("/")} if endpoint else None,
            _http=session,
        )
        try:
            self._bucket = client.bucket(bucket)
        except ValueError as error:
            raise Failure(Reason.INVALID_SPEC, f"{bucket!r} is no bucket name: {error}") from error

    def download(self, sibling: str | None, sink: Sink) -> None:
        generation = int(self.version) if self.version and sibling is None else None
        blob = self._bucket.blob(beside(self._name, sibling), generation=generation)
        what = f"gs://{self._bucket.name}/{blob.name}"
        try:
            blob.reload(**_ONE_ATTEMPT)
            if sibling is None:
                self.version = str(blob.generation)
            sink.start(None if blob.content_encoding == "gzip" else blob.size)
            blob.download_to_file(sink, **_ONE_ATTEMPT)
        except GoogleAPICallError as error:
            raise status_failure(error.code or 0, what) from error
        except DataCorruption as error:
            raise Interruption(Reason.SOURCE_UNAVAILABLE, f"{what} arrived damaged") from error
        except RefreshError as error:
            passing = error.retryable or isinstance(error.__cause__, TransportError)
            reason = Reason.SOURCE_UNAVAILABLE if passing else Reason.SOURCE_UNAUTHORIZED
            raise Failure(reason, f"cannot get a Google access token: {error.args[0]}") from error
        except (requests.RequestException, ConnectionError, TransportError) as error:
            raise network_failure(error, what) from error

    def _authorize(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        if self._credentials:
            if not self._credentials.valid:
                # A key names its own token server, so that is the tenant's endpoint like any other.
                session = checked_session(self._check_token_uri) if self._key else None
                with nullcontext() if self._key else unguarded():
                    self._credentials.refresh(Request(session))  # type: ignore[no-untyped-call]
            request.headers["Authorization"] = f"Bearer {self._credentials.token}"
        return request

    def _check_token_uri(self, url: str) -> None:
        if url != _GOOGLE_TOKEN_URI:
            self._guard.check_url(url)


def _key_credentials(key: str) -> Credentials:
    """Service-account keys only: other credential files can name files to read and programs to run."""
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
