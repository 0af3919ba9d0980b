"""s3://BUCKET/KEY"""

from typing import Any

import boto3
from botocore import UNSIGNED
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, ParamValidationError

from enginefleet.diagnosis import Failure, Reason
from enginefleet.source.base import (
    CHUNK_BYTES,
    CONNECT_SECONDS,
    READ_SECONDS,
    Context,
    Sink,
    beside,
    split_uri,
)
from enginefleet.source.errors import Interruption, network_failure, status_failure
from enginefleet.source.guard import unguarded
from enginefleet.source.settings import Settings

# S3 answers these with status 400, which says nothing by itself.
_REFUSALS = ("ExpiredToken", "InvalidToken", "InvalidTokenId", "TokenRefreshRequired")
_PASSING = ("RequestTimeout",)


class S3Source:
    def __init__(self, context: Context) -> None:
        self._bucket, self._key = split_uri(context.request.uri)
        self.version = context.request.version
        try:
            with unguarded():
                session = _session(context.settings)
                self._credentials = session.get_credentials()
        except (BotoCoreError, ClientError) as error:
            raise _credentials_failure(error) from error
        config = Config(
            signature_version=None if self._credentials else UNSIGNED,
            connect_timeout=CONNECT_SECONDS,
            read_timeout=READ_SECONDS,
            # The caller retries, broken bodies too.
            retries={"mode": "standard", "total_max_attempts": 1},
        )
        # An argument, because as a variable the tenant's endpoint would get the unguarded STS calls too.
        endpoint = context.settings.tenant.get("AWS_ENDPOINT_URL") or None
        try:
            self._client = session.client("s3", endpoint_url=endpoint, config=config)
        except ValueError as error:
            raise Failure(Reason.INVALID_SPEC, f"AWS_ENDPOINT_URL or AWS_REGION: {error}") from error
        self._client.meta.events.register("before-send", lambda request, **_: context.guard.check_url(request.url))

    def download(self, sibling: str | None, sink: Sink) -> None:
        self._refresh_credentials()
        key = beside(self._key, sibling)
        what = f"s3://{self._bucket}/{key}"
        options: dict[str, Any] = {"VersionId": self.version} if self.version and sibling is None else {}
        if resuming := sink.resumable:
            options |= {"Range": f"bytes={sink.written}-", "IfMatch": sink.etag}
        try:
            reply = self._client.get_object(Bucket=self._bucket, Key=key, **options)
            with reply["Body"]:
                if not resuming:
                    sink.start(reply.get("ContentLength"), reply.get("ETag"))
                # The version "null" names whatever was written while versioning was off.
                if sibling is None and reply.get("VersionId", "null") != "null":
                    self.version = reply["VersionId"]
                for chunk in reply["Body"].iter_chunks(CHUNK_BYTES):
                    sink.write(chunk)
        except ClientError as error:
            raise _refusal(error, what) from error
        except ParamValidationError as error:
            raise Failure(Reason.INVALID_SPEC, f"{self._bucket!r} is no bucket name") from error
        except BotoCoreError as error:
            raise network_failure(error, what) from error

    def _refresh_credentials(self) -> None:
        """Now, so that signing the request finds them fresh and looks nothing up under the guard."""
        try:
            with unguarded():
                if self._credentials:
                    self._credentials.get_frozen_credentials()
        except (BotoCoreError, ClientError) as error:
            raise _credentials_failure(error) from error


def _session(settings: Settings) -> boto3.Session:
    """The Secret's keys if it has any, or else the default chain, which starts with the environment."""
    key, secret = (settings.tenant.get(name) for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"))
    if bool(key) != bool(secret):
        raise Failure(Reason.SOURCE_UNAUTHORIZED, "the Secret needs both AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
    regions = (
        values.get(name)
        for values in (settings.tenant, settings.administrator)
        for name in ("AWS_REGION", "AWS_DEFAULT_REGION")
    )
    return boto3.Session(
        aws_access_key_id=key or None,
        aws_secret_access_key=secret or None,
        aws_session_token=(key and settings.tenant.get("AWS_SESSION_TOKEN")) or None,
        region_name=next(filter(None, regions), None),
    )


def _refusal(error: ClientError, what: str) -> Failure:
    # Only the code: S3's messages can quote the key ID and the token.
    code = error.response.get("Error", {}).get("Code", "")
    failure = status_failure(error.response["ResponseMetadata"]["HTTPStatusCode"], what, code)
    if code in _REFUSALS:
        return Failure(Reason.SOURCE_UNAUTHORIZED, failure.message)
    return Interruption(Reason.SOURCE_UNAVAILABLE, failure.message) if code in _PASSING else failure


def _credentials_failure(error: BotoCoreError | ClientError) -> Failure:
    refused = isinstance(error, ClientError) and error.response["ResponseMetadata"]["HTTPStatusCode"] < 500
    reason = Reason.SOURCE_UNAUTHORIZED if refused else Reason.SOURCE_UNAVAILABLE
    return Failure(reason, f"cannot get the pod's AWS credentials: {error}")
