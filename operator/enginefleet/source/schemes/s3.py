"""Downloads s3://BUCKET/KEY from S3 or an S3-compatible store."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from botocore import UNSIGNED
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, ParamValidationError
from s3transfer.exceptions import RetriesExceededError, S3DownloadFailedError, S3ValidationError
from s3transfer.manager import TransferConfig, TransferManager
from s3transfer.subscribers import BaseSubscriber

from enginefleet.diagnosis import Failure, Reason
from enginefleet.source.base import FetchContext, sibling_path, split_uri
from enginefleet.source.credentials.kserve import ACCELERATE, ANONYMOUS, VERIFY, is_on
from enginefleet.source.errors import network_failure, status_failure
from enginefleet.source.files.partial_file import PARTS_AT_ONCE, PartialFile
from enginefleet.source.identity.aws import credentials_failure, error_code, session_for
from enginefleet.source.network.guard import unguarded
from enginefleet.source.network.session import CHUNK_BYTES, CONNECT_SECONDS, CONNECTIONS, READ_SECONDS
from enginefleet.transfer import aws
from enginefleet.transfer.cancellation import RateMonitor
from enginefleet.transfer.listing import ListingEntry
from enginefleet.transfer.parallel import ContextPool

# S3 and STS answer these with status 400, which says nothing by itself.
_REFUSALS = ("ExpiredToken", "InvalidToken", "InvalidTokenId", "TokenRefreshRequired")
_PART_BYTES = 16 << 20
_LARGE_CHUNK_BYTES = 512 << 10  # each chunk of a part is a job for the library's writing thread


class S3Source:
    """An S3 bucket. botocore retries each request, and s3transfer fetches a large object in parts and retries each."""

    def __init__(self, context: FetchContext) -> None:
        self._bucket, self._key = split_uri(context.request.uri)
        self.version = self._pinned = context.request.version
        settings = context.settings
        values = {**settings.administrator, **settings.tenant}
        self._hint = settings.hint
        try:
            with unguarded():
                session = session_for(settings, aws.region(settings.tenant, settings.administrator))
                self._credentials = None if is_on(values.get(ANONYMOUS)) else session.get_credentials()
        except (BotoCoreError, ClientError) as error:
            raise credentials_failure(error) from error
        try:
            self._payer = aws.payer(values)
            config = Config(
                signature_version=None if self._credentials else UNSIGNED,
                connect_timeout=CONNECT_SECONDS,
                read_timeout=READ_SECONDS,
                retries={"mode": "standard", "total_max_attempts": 4},
                max_pool_connections=CONNECTIONS,
                s3=aws.addressing(values) | {"use_accelerate_endpoint": is_on(values.get(ACCELERATE))},
            )
            self._client = session.client(
                "s3",
                # An argument, because as a variable the tenant's endpoint would get the unguarded STS calls too.
                endpoint_url=settings.tenant.get("AWS_ENDPOINT_URL") or None,
                verify=None if is_on(values.get(VERIFY) or "1") else False,
                config=config,
            )
        except ValueError as error:
            raise Failure(Reason.INVALID_SPEC, f"a setting for S3, such as AWS_ENDPOINT_URL: {error}") from error
        self._client.meta.events.register("before-sign.s3", self._refresh_credentials)
        self._client.meta.events.register("before-send", lambda request, **_: context.guard.check_url(request.url))

    def download(self, sibling: str | None, target: PartialFile) -> None:
        key, options = sibling_path(self._key, sibling), dict(self._payer)
        # VersionId takes a permission of its own, so a first fetch holds on to its object by the ETag.
        if sibling is None and self.version and self.version == self._pinned:
            options["VersionId"] = self.version
        with self._translating_errors(key):
            size, etag, version = self._describe(key, options)
            if sibling is None:
                self.version = version
            target.start(size, etag)
            if size:
                self._transfer(key, options, target)

    def listing(self, rate: RateMonitor) -> Iterator[ListingEntry]:
        prefix = sibling_path(self._key, "")
        with self._translating_errors(prefix):
            paginator = self._client.get_paginator("list_objects_v2")
            for page in paginator.paginate(Bucket=self._bucket, Prefix=prefix, **self._payer):
                yield from ((found["Key"].removeprefix(prefix), found["Size"]) for found in page.get("Contents", []))

    def _describe(self, key: str, options: dict[str, Any]) -> tuple[int, str | None, str | None]:
        """Returns an object's size, ETag and version. It gets the first byte, since a refused HEAD gives no cause."""
        try:
            reply = self._client.get_object(Bucket=self._bucket, Key=key, Range="bytes=0-0", **options)
        except ClientError as error:
            if error_code(error) == "InvalidRange":
                return 0, None, None
            raise
        with reply["Body"] as body:
            if whole := reply.get("ContentRange", "").partition("/")[2]:
                body.read(2)  # which frees the connection for the next request
        # The version "null" names whatever was written while versioning was off.
        version = reply.get("VersionId", "null")
        return int(whole or reply["ContentLength"]), reply.get("ETag"), None if version == "null" else version

    def _transfer(self, key: str, options: dict[str, Any], target: PartialFile) -> None:
        config = TransferConfig(
            multipart_threshold=_PART_BYTES,
            multipart_chunksize=_PART_BYTES,
            max_request_concurrency=PARTS_AT_ONCE,
            io_chunksize=CHUNK_BYTES if (target.expected_size or 0) < _PART_BYTES else _LARGE_CHUNK_BYTES,
            max_io_queue_size=PARTS_AT_ONCE,
        )
        target.parts[0].seek(0)
        writer = _Writer(target)
        try:
            with TransferManager(self._client, config, executor_cls=ContextPool) as manager:
                manager.download(self._bucket, key, writer, options, [writer]).result()  # type: ignore[arg-type]
        except (S3DownloadFailedError, S3ValidationError) as error:
            raise target.corrupted("changed during the download") from error

    @contextmanager
    def _translating_errors(self, key: str) -> Iterator[None]:
        """Turns the libraries' errors into failures. None is retryable, since the libraries have retried already."""
        what = f"s3://{self._bucket}/{key}"
        try:
            yield
        except ParamValidationError as error:
            raise Failure(Reason.INVALID_SPEC, f"{self._bucket!r} is not a valid bucket name") from error
        except ClientError as error:
            # Only the code: S3's messages can quote the key ID and the token.
            failure = status_failure(error.response["ResponseMetadata"]["HTTPStatusCode"], what, error_code(error))
            reason = Reason.SOURCE_UNAUTHORIZED if error_code(error) in _REFUSALS else failure.reason
            raise Failure(reason, failure.message + self._hint) from error
        except (BotoCoreError, RetriesExceededError) as error:
            failure = network_failure(getattr(error, "last_exception", error), what)
            raise Failure(failure.reason, failure.message + self._hint) from error

    def _refresh_credentials(self, **_: object) -> None:
        """Refreshes the credentials before signing, so that no lookup happens under the network guard."""
        try:
            with unguarded():
                if self._credentials:
                    self._credentials.get_frozen_credentials()
        except (BotoCoreError, ClientError) as error:
            raise credentials_failure(error) from error


class _Writer(BaseSubscriber):
    """Adapts a PartialFile to s3transfer, which writes from one thread and in any order."""

    def __init__(self, target: PartialFile) -> None:
        self._target, self._offset = target, 0
        self._reached: dict[int, int] = {}

    def on_queued(self, future: Any, **_: Any) -> None:
        future.meta.provide_transfer_size(self._target.expected_size)
        future.meta.provide_object_etag(self._target.etag)

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int) -> None:
        self._offset = offset

    def write(self, chunk: bytes) -> None:
        self._target.write_at(self._offset, chunk)
        part, within = divmod(self._offset, _PART_BYTES)
        # A part that was cut comes again from its start.
        self._target.parts[0].written += within + len(chunk) - self._reached.get(part, 0)
        self._reached[part] = within + len(chunk)
