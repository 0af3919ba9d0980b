"""Copies pvc://CLAIM/PATH from a mounted PersistentVolumeClaim, following no link out of it."""

import os
from collections.abc import Iterator
from pathlib import Path

from enginefleet.diagnosis import Failure, Reason
from enginefleet.source.base import FetchContext, sibling_path, split_uri
from enginefleet.source.files.partial_file import PartialFile
from enginefleet.source.network.session import CHUNK_BYTES
from enginefleet.transfer.cancellation import RateMonitor
from enginefleet.transfer.listing import ListingEntry, real_path, walk


class PvcSource:
    version: str | None = None

    def __init__(self, context: FetchContext) -> None:
        self._uri = context.request.uri
        if not context.request.claim_directory:
            raise Failure(Reason.VOLUME_MOUNT_FAILED, f"the PersistentVolumeClaim of {self._uri} is not mounted")
        self._root = real_path(Path(context.request.claim_directory))
        path = split_uri(self._uri)[1].lstrip("/")
        self._model, self._directory = self._root / path, self._root / sibling_path(path, "")

    def download(self, sibling: str | None, target: PartialFile) -> None:
        what = sibling_path(self._uri, sibling)
        path = self._model_file() if sibling is None else self._weights_file(sibling)
        try:
            if not path.is_file():  # Opening a pipe would hang.
                raise Failure(Reason.SOURCE_NOT_FOUND, f"{what} is not a file")
            file = path.open("rb")
        except PermissionError as error:
            raise Failure(Reason.SOURCE_UNAUTHORIZED, f"{what} is not readable by user {os.getuid()}") from error
        with file:
            target.start(path.stat().st_size)
            while chunk := file.read(CHUNK_BYTES):
                target.parts[0].write(chunk)

    def listing(self, rate: RateMonitor) -> Iterator[ListingEntry]:
        self._model_file()
        try:
            yield from walk(self._directory, self._weights_file)
        except PermissionError as error:
            what = Path(error.filename).relative_to(self._root)
            raise Failure(Reason.SOURCE_UNAUTHORIZED, f"{what} is not readable by user {os.getuid()}") from error

    def _model_file(self) -> Path:
        if not (path := real_path(self._model)).is_relative_to(self._root):
            raise Failure(Reason.SOURCE_FORBIDDEN, f"{self._uri} leads out of the PersistentVolumeClaim")
        return path

    def _weights_file(self, sibling: str) -> Path:
        path = real_path(self._directory / sibling)
        if self._uri.endswith("/"):  # Its owner may have linked it together from all over the volume.
            if not path.is_relative_to(self._root):
                raise Failure(Reason.UNSAFE_PATH, f"{sibling!r} is a link out of the PersistentVolumeClaim")
            return path
        # In a Hugging Face cache, the ONNX file and its weights are all links into one other directory.
        directories = (real_path(self._directory), self._model_file().parent)
        if not (path.is_relative_to(self._root) and any(map(path.is_relative_to, directories))):
            raise Failure(Reason.UNSAFE_EXTERNAL_DATA, f"{sibling!r} is a link out of the model's directory")
        return path
