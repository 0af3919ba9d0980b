"""Copies an engine from or to the engine store: `python -m enginefleet.transfer.store get|put S3_URI DIRECTORY`.

The agent runs this as a subprocess, so that boto3 never sits in its memory.
"""

import argparse
import base64
import errno
import hashlib
import logging
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, cast

import boto3
import certifi
from boto3.exceptions import Boto3Error
from boto3.s3.transfer import TransferConfig
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from enginefleet.transfer import aws
from enginefleet.transfer.cancellation import never_cancel
from enginefleet.transfer.store_exits import EXIT_ABSENT, EXIT_DISK_FULL
from enginefleet.transfer.tree import DamagedTreeError, blocks, pack, tree_bytes, tree_digest, unpack

if TYPE_CHECKING:
    from types_boto3_s3 import S3Client


# Hyphens, since proxies drop headers with underscores.
_FORMAT_KEY = "enginefleet-format"
_DIGEST_KEY = "enginefleet-digest"
_FORMAT = "1"  # An uncompressed tar of plain files, and their tree digest.

_PART_BYTES = 16 << 20
_MAX_PARTS = 9000  # S3 allows 10,000, and the tar is a little larger than its files.


class StoreError(Exception):
    pass


def get(uri: str, directory: Path) -> bool:
    """Fills the empty directory, or leaves it empty on an error. Returns False if the store has no such object."""
    bucket, key = _split(uri)
    if any(directory.iterdir()):
        raise StoreError(f"{directory} is not empty")
    client = _client(read_seconds=5)
    try:
        reply = client.get_object(Bucket=bucket, Key=key, **aws.payer(os.environ))
    except client.exceptions.NoSuchKey:
        return False
    metadata = {name.lower(): value for name, value in reply["Metadata"].items()}
    with closing(reply["Body"]) as body:
        if metadata.get(_FORMAT_KEY) != _FORMAT or _DIGEST_KEY not in metadata:
            raise StoreError(f"the object has the format {metadata.get(_FORMAT_KEY)}, not {_FORMAT}")
        try:
            unpack(cast(IO[bytes], body), directory, metadata[_DIGEST_KEY], reply["ContentLength"])
        except Exception:
            for path in directory.iterdir():
                (shutil.rmtree if path.is_dir() else os.unlink)(path)
            raise
    return True


def put(uri: str, directory: Path) -> None:
    """Uploads the directory as one tar, through a pipe, since the disk may have no room for a second copy."""
    bucket, key = _split(uri)
    if not (size := tree_bytes(directory)):
        raise StoreError(f"{directory} holds nothing to store")
    metadata = {_FORMAT_KEY: _FORMAT, _DIGEST_KEY: tree_digest(directory)}
    config = TransferConfig(multipart_chunksize=max(_PART_BYTES, size // _MAX_PARTS), max_concurrency=4)
    read_end, write_end = os.pipe()
    # The reader closes first, which releases the packer when an upload fails.
    with ThreadPoolExecutor(1) as pool, os.fdopen(read_end, "rb") as pipe:
        archive = _Archive(pipe, pool.submit(_pack_into, directory, write_end))
        _client(read_seconds=30).upload_fileobj(
            cast(IO[bytes], archive), bucket, key, {"Metadata": metadata, **aws.payer(os.environ)}, Config=config
        )


class _Archive:
    """The reading end of the pipe. It fails the upload if packing failed, where a bare pipe would just end early."""

    def __init__(self, pipe: IO[bytes], packing: Future[None]) -> None:
        self._pipe = pipe
        self._packing = packing

    def read(self, size: int = -1) -> bytes:
        data = self._pipe.read(size)
        if size < 0 or len(data) < size:
            self._packing.result()
        return data


def _pack_into(directory: Path, descriptor: int) -> None:
    with os.fdopen(descriptor, "wb") as pipe:
        pack(directory, pipe)


def _client(read_seconds: int) -> "S3Client":
    config = Config(
        # A build waits for `get`, and compiling is better than waiting long.
        connect_timeout=3,
        read_timeout=read_seconds,
        retries={"mode": "standard", "total_max_attempts": 2},
        # Many S3-compatible stores refuse the SDK's default checksums. The digest does their job.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
        s3=aws.addressing(os.environ),
    )
    aws.keep_endpoint_to_s3()
    client = boto3.Session(region_name=aws.region(os.environ)).client("s3", config=config)
    for operation in ("PutObject", "UploadPart"):
        client.meta.events.register(f"before-call.s3.{operation}", _add_md5)
    return cast("S3Client", client)


def _add_md5(params: dict[str, Any], **_: object) -> None:
    """Adds Content-MD5. A bucket with Object Lock needs a checksum, and this is the one that every store knows."""
    body, digest = params["body"], hashlib.md5(usedforsecurity=False)
    for block in blocks(body, never_cancel):
        digest.update(block)
    body.seek(0)
    params["headers"]["Content-MD5"] = base64.b64encode(digest.digest()).decode()


@contextmanager
def _private_cas() -> Iterator[None]:
    """Trusts the chart's source.caBundle and the key ca.crt of the store's Secret, as well as the default CAs."""
    with ExitStack() as stack:
        if private := list(filter(None, map(os.environ.get, ("ENGINEFLEET_CA_BUNDLE", "ca.crt")))):
            bundle = stack.enter_context(tempfile.NamedTemporaryFile(buffering=0))
            roots = Path(os.environ.get("AWS_CA_BUNDLE") or certifi.where()).read_bytes()
            bundle.write(b"\n".join([roots, *map(os.fsencode, private)]))
            os.environ["AWS_CA_BUNDLE"] = bundle.name
        yield


def _split(uri: str) -> tuple[str, str]:
    if not (parts := re.fullmatch("s3://([^/]+)/(.+)", uri)):
        raise StoreError("the URI must have the form s3://BUCKET/KEY")
    return parts[1], parts[2]


def _describe(error: Exception) -> str:
    if isinstance(error, ClientError):  # Only the code: S3's messages can quote the key ID and the token.
        return f"{error.operation_name} was answered with {error.response.get('Error', {}).get('Code')}"
    return " ".join(re.sub(r"(?<=://)[^/\s]*@", "", str(error)).split())


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(description="Copy a directory from or to an S3-compatible store.")
    parser.add_argument("action", choices=("get", "put"))
    parser.add_argument("uri")
    parser.add_argument("directory", type=Path)
    options = parser.parse_args(arguments)
    try:
        with _private_cas():
            if options.action == "get":
                return 0 if get(options.uri, options.directory) else EXIT_ABSENT
            put(options.uri, options.directory)
    except (StoreError, DamagedTreeError, Boto3Error, BotoCoreError, ClientError, OSError, ValueError) as error:
        print(f"cannot {options.action} {options.uri}: {_describe(error)}", file=sys.stderr)
        return EXIT_DISK_FULL if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT) else 1
    return 0


if __name__ == "__main__":
    logging.disable()  # Standard error is one line, for the agent to quote.
    sys.exit(main(sys.argv[1:]))
