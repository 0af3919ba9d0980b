"""s3://BUCKET/KEY"""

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
from enginefleet.source.base import CHUNK_BYTES, CONNECT_SECONDS, READ_SECONDS, FetchContext, sibling_path, split_uri
from enginefleet.source.credentials.kserve import ACCELERATE, ANONYMOUS, VERIFY, is_on
from enginefleet.source.errors import network_failure, status_failure
from enginefleet.source.files.partial_file import PARTS_AT_ONCE, PartialFile
from enginefleet.source.identity.aws import credentials_failure, error_code, session_for
from enginefleet.source.network.guard import unguarded
from enginefleet.source.network.session import CONNECTIONS
from enginefleet.transfer import aws
from enginefleet.transfer.cancellation import RateMonitor
from enginefleet.transfer.listing import ListingEntry
from enginefleet.transfer.parallel import ContextPool

# S3 and STS answer these with status 400, which says nothing by itself.
_REFUSALS = ("ExpiredToken", "InvalidToken", "InvalidTokenId", "TokenRefreshRequired")
_PART_BYTES = 16 << 20
_LARGE_CHUNK_BYTES = 512 << 10  # each chunk of a part is a job for the library's writing thread


class S3Source:
    """botocore retries each request, and s3transfer fetches a large object in parts, and each cut part again."""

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

    def download(self, sibling: str | None, sink: PartialFile) -> None:
        key, options = sibling_path(self._key, sibling), dict(self._payer)
        # VersionId takes a permission of its own, so a first fetch holds on to its object by the ETag.
        if sibling is None and self.version and self.version == self._pinned:
            options["VersionId"] = self.version
        with self._asking(key):
            size, etag, version = self._describe(key, options)
            if sibling is None:
                self.version = version
            sink.start(size, etag)
            if size:
                self._transfer(key, options, sink)

    def listing(self, pace: RateMonitor) -> Iterator[ListingEntry]:
        prefix = sibling_path(self._key, "")
        with self._asking(prefix):
            paginator = self._client.get_paginator("list_objects_v2")
            for page in paginator.paginate(Bucket=self._bucket, Prefix=prefix, **self._payer):
                yield from ((found["Key"].removeprefix(prefix), found["Size"]) for found in page.get("Contents", []))

    def _describe(self, key: str, options: dict[str, Any]) -> tuple[int, str | None, str | None]:
        """By its first byte, since the refusal of a HEAD request gives no cause."""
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

    def _transfer(self, key: str, options: dict[str, Any], sink: PartialFile) -> None:
        config = TransferConfig(
            multipart_threshold=_PART_BYTES,
            multipart_chunksize=_PART_BYTES,
            max_request_concurrency=PARTS_AT_ONCE,
            io_chunksize=CHUNK_BYTES if (sink.announced or 0) < _PART_BYTES else _LARGE_CHUNK_BYTES,
            max_io_queue_size=PARTS_AT_ONCE,
        )
        sink.parts[0].seek(0)
        target = _Target(sink)
        try:
            with TransferManager(self._client, config, executor_cls=ContextPool) as manager:
                manager.download(self._bucket, key, target, options, [target]).result()  # type: ignore[arg-type]
        except (S3DownloadFailedError, S3ValidationError) as error:
            raise sink.spoilt("changed during the download") from error

    @contextmanager
    def _asking(self, key: str) -> Iterator[None]:
        """No failure here is an Interruption: the libraries have retried."""
        what = f"s3://{self._bucket}/{key}"
        try:
            yield
        except ParamValidationError as error:
            raise Failure(Reason.INVALID_SPEC, f"{self._bucket!r} is no bucket name") from error
        except ClientError as error:
            # Only the code: S3's messages can quote the key ID and the token.
            failure = status_failure(error.response["ResponseMetadata"]["HTTPStatusCode"], what, error_code(error))
            reason = Reason.SOURCE_UNAUTHORIZED if error_code(error) in _REFUSALS else failure.reason
            raise Failure(reason, failure.message + self._hint) from error
        except (BotoCoreError, RetriesExceededError) as error:
            failure = network_failure(getattr(error, "last_exception", error), what)
            raise Failure(failure.reason, failure.message + self._hint) from error

    def _refresh_credentials(self, **_: object) -> None:
        """So that signing finds them fresh, and looks nothing up under the guard."""
        try:
            with unguarded():
                if self._credentials:
                    self._credentials.get_frozen_credentials()
        except (BotoCoreError, ClientError) as error:
            raise credentials_failure(error) from error


class _Target(BaseSubscriber):
    """The sink as s3transfer wants it: a file that is written in any order, by one thread."""

    def __init__(self, sink: PartialFile) -> None:
        self._sink, self._offset = sink, 0
        self._reached: dict[int, int] = {}

    def on_queued(self, future: Any, **_: Any) -> None:
        future.meta.provide_transfer_size(self._sink.announced)
        future.meta.provide_object_etag(self._sink.etag)

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int) -> None:
        self._offset = offset

    def write(self, chunk: bytes) -> None:
        self._sink.write_at(self._offset, chunk)
        part, within = divmod(self._offset, _PART_BYTES)
        # A part that was cut comes again from its start.
        self._sink.parts[0].written += within + len(chunk) - self._reached.get(part, 0)
        self._reached[part] = within + len(chunk)
