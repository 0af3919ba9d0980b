"""Streaming over HTTP under the guard, for every scheme that can use requests."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import requests
from requests.adapters import HTTPAdapter

from enginefleet.source.base import CHUNK_BYTES, CONNECT_SECONDS, READ_SECONDS
from enginefleet.source.errors import network_failure, status_failure
from enginefleet.source.files.partial_file import PARTS_AT_ONCE, FilePart, PartialFile
from enginefleet.source.files.saver import FILES_AT_ONCE

CONNECTIONS = FILES_AT_ONCE * PARTS_AT_ONCE


class _CheckingAdapter(HTTPAdapter):
    def __init__(self, check_url: Callable[[str], None]) -> None:
        super().__init__(pool_maxsize=CONNECTIONS)
        self._check_url = check_url

    def send(self, request: requests.PreparedRequest, *args: Any, **kwargs: Any) -> requests.Response:
        self._check_url(request.url or "")
        return super().send(request, *args, **kwargs)


class _Session(requests.Session):
    private_headers: Collection[str] = ()

    def rebuild_auth(self, prepared_request: requests.PreparedRequest, response: requests.Response) -> None:
        if self.should_strip_auth(response.url, prepared_request.url or ""):  # type: ignore[no-untyped-call]
            for name in self.private_headers:
                prepared_request.headers.pop(name, None)
        super().rebuild_auth(prepared_request, response)  # type: ignore[no-untyped-call]


def checked_session(check_url: Callable[[str], None], private_headers: Collection[str] = ()) -> requests.Session:
    """A session that passes each URL, redirects included, to `check_url` first.

    A redirect to another origin loses the Authorization header, and the private ones.
    """
    session = _Session()
    session.private_headers = private_headers
    for prefix in ("http://", "https://"):
        session.mount(prefix, _CheckingAdapter(check_url))
    return session


@contextmanager
def streaming_get(session: requests.Session, url: str, headers: Mapping[str, str]) -> Iterator[requests.Response]:
    headers = {**headers, "Accept-Encoding": "identity"}
    try:
        with session.get(url, headers=headers, stream=True, timeout=(CONNECT_SECONDS, READ_SECONDS)) as reply:
            yield reply
    except requests.RequestException as error:
        raise network_failure(error, url) from error


def stream(session: requests.Session, url: str, headers: Mapping[str, str], sink: PartialFile) -> None:
    def restart(reply: requests.Response) -> bool:
        """Whether this reply was the whole of it."""
        has_ranges = reply.headers.get("Accept-Ranges") == "bytes"
        sink.start(_announced_size(reply), _strong_etag(reply), in_parts=has_ranges)
        if is_whole := len(sink.parts) == 1:
            copy_body(reply, sink.parts[0], sink)
        return is_whole

    def resume(part: FilePart) -> None:
        ranged = {**headers, "Range": part.range_from(part.written), "If-Range": sink.etag or ""}
        with streaming_get(session, url, ranged) as reply:
            if reply.status_code == 200 and len(sink.parts) == 1:
                sink.start(_announced_size(reply), _strong_etag(reply))
                part = sink.parts[0]
            copy_body(reply, part, sink)

    if not sink.resumable:
        with streaming_get(session, url, headers) as reply:
            if reply.status_code != 200:
                raise status_failure(reply.status_code, url)
            if restart(reply):
                return
    sink.fill(resume)


def copy_body(reply: requests.Response, part: FilePart, sink: PartialFile) -> None:
    """A server may answer a request for a range with the whole file."""
    if reply.status_code == 200:
        if len(sink.parts) > 1:
            raise sink.spoilt("changed during the download, or its server ignores ranges")
        part.seek(0)
    elif reply.status_code != 206:
        raise status_failure(reply.status_code, reply.url)
    elif not reply.headers.get("Content-Range", "").startswith(f"bytes {part.start + part.written}-"):
        raise sink.spoilt("arrived with another range than was asked for")
    for chunk in reply.iter_content(CHUNK_BYTES):
        part.write(chunk)


def _announced_size(reply: requests.Response) -> int | None:
    length = reply.headers.get("Content-Length", "")
    encoded = reply.headers.get("Content-Encoding", "identity") != "identity"
    return int(length) if length.isdecimal() and not encoded else None


def _strong_etag(reply: requests.Response) -> str | None:
    etag = reply.headers.get("ETag", "")
    return etag if etag.startswith('"') else None
