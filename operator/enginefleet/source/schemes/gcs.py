"""Downloads gs://BUCKET/OBJECT from Google Cloud Storage."""

import base64
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import google_crc32c
import requests
from google.api_core.exceptions import GoogleAPICallError
from google.auth.credentials import AnonymousCredentials
from google.auth.exceptions import RefreshError, TransportError
from google.cloud.storage import Client
from google.cloud.storage.exceptions import DataCorruption
from google.cloud.storage.retry import DEFAULT_RETRY

from enginefleet.diagnosis import Failure, Reason
from enginefleet.source.base import FetchContext, sibling_path, split_uri
from enginefleet.source.errors import RetryableFailure, network_failure, status_failure
from enginefleet.source.files.partial_file import FilePart, PartialFile, RetryCounter
from enginefleet.source.identity.google import GoogleIdentity
from enginefleet.source.network.session import CONNECT_SECONDS, READ_SECONDS, checked_session
from enginefleet.transfer.cancellation import RateMonitor, never_cancel
from enginefleet.transfer.listing import ListingEntry
from enginefleet.transfer.tree import blocks


class GcsSource:
    def __init__(self, context: FetchContext) -> None:
        bucket, self._name = split_uri(context.request.uri)
        self.version = context.request.version
        self._identity = GoogleIdentity(context)
        session = checked_session(context.guard.check_url)
        session.auth = self._authorize
        endpoint = context.settings.get("GCS_ENDPOINT")
        # The client would otherwise look the bucket up for its traces, from a thread of its own.
        os.environ["DISABLE_GCS_PYTHON_CLIENT_OTEL_BUCKET_METADATA"] = "true"
        # `_http` is the documented way to pass a session, and only a session can check the URL of each redirect.
        # Ours adds the token too, since the client's own would look credentials up under the guard.
        client = Client(
            project=None,
            credentials=AnonymousCredentials(),  # type: ignore[no-untyped-call]
            client_options={"api_endpoint": endpoint.rstrip("/")} if endpoint else None,
            _http=session,
        )
        try:
            self._bucket = client.bucket(bucket, user_project=context.settings.get("GCS_USER_PROJECT"))
        except ValueError as error:
            raise Failure(Reason.INVALID_SPEC, f"{bucket!r} is not a valid bucket name: {error}") from error

    def download(self, sibling: str | None, target: PartialFile) -> None:
        generation = int(self.version) if self.version and sibling is None else None
        blob = self._bucket.blob(sibling_path(self._name, sibling), generation=generation)

        def fetch(part: FilePart) -> None:
            start = part.start + part.written
            byte_range = {"start": start, "end": part.last} if start or part.last else {}
            # Each download writes its reply's headers into its blob.
            own = self._bucket.blob(blob.name, generation=blob.generation)
            own.download_to_file(
                part, **byte_range, checksum=None if is_plain else "auto", **_retry_options(lambda: part.written)
            )

        with self._translating_errors(blob.name):
            blob.reload(**_retry_options())
            if sibling is None:
                self.version = str(blob.generation)
            is_plain = blob.content_encoding != "gzip"
            target.start(blob.size if is_plain else None, str(blob.generation) if is_plain else None, in_parts=True)
            target.fill(fetch)
        # The library checks only a download that came in one piece.
        if is_plain and blob.crc32c and blob.crc32c != _crc32c(target):
            raise target.corrupted("arrived damaged")

    def listing(self, rate: RateMonitor) -> Iterator[ListingEntry]:
        prefix = sibling_path(self._name, "")
        with self._translating_errors(prefix):
            for blob in self._bucket.list_blobs(prefix=prefix, **_retry_options()):
                yield blob.name.removeprefix(prefix), blob.size

    @contextmanager
    def _translating_errors(self, name: str) -> Iterator[None]:
        """Turns the library's errors into failures. It has already retried all of them but a wrong checksum."""
        what = f"gs://{self._bucket.name}/{name}"
        try:
            yield
        except GoogleAPICallError as error:
            if error.code == 400 and "requester pays" in str(error).lower():
                message = f"{what} is in a Requester Pays bucket: name the project to bill in GCS_USER_PROJECT"
                raise Failure(Reason.SOURCE_UNAUTHORIZED, message) from error
            failure = status_failure(error.code or 0, what)
            raise Failure(failure.reason, failure.message) from error
        except DataCorruption as error:
            raise RetryableFailure(Reason.SOURCE_UNAVAILABLE, f"{what} arrived damaged") from error
        except RefreshError as error:
            raise self._identity.failure(error) from error
        except (requests.RequestException, ConnectionError, TransportError) as error:
            failure = network_failure(error, what)
            raise Failure(failure.reason, failure.message) from error

    def _authorize(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        if token := self._identity.token():
            request.headers["Authorization"] = f"Bearer {token}"
        return request


def _retry_options(progress: Callable[[], int] = lambda: 0) -> dict[str, Any]:
    """Returns the library's retry policy without its deadline, which a large file passes before its first error."""
    retries = RetryCounter(progress)

    def is_worth_retrying(error: Exception) -> bool:
        return _is_retryable(error) and not retries.fail()

    retry = DEFAULT_RETRY.with_predicate(is_worth_retrying).with_timeout(None).with_delay(maximum=8)
    return {"retry": retry, "timeout": (CONNECT_SECONDS, READ_SECONDS)}


def _is_retryable(error: Exception) -> bool:
    """Whether the library's default policy would retry this error. It has no public predicate, so this tries it."""

    def fail() -> None:
        raise error

    retried: list[Exception] = []
    with suppress(Exception):
        DEFAULT_RETRY.with_timeout(0)(fail, on_error=retried.append)()
    return bool(retried)


def _crc32c(target: PartialFile) -> str:
    checksum: Any = google_crc32c.Checksum()  # type: ignore[no-untyped-call]
    with target.path.open("rb") as file:
        for block in blocks(file, never_cancel):
            checksum.update(block)
            target.rate.count(len(block))
    return base64.b64encode(checksum.digest()).decode()
