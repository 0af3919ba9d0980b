"""Streams downloads with requests under the network guard, and holds the time-outs that all schemes use."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import requests
from requests.adapters import HTTPAdapter

from enginefleet.source.errors import network_failure, status_failure
from enginefleet.source.files.partial_file import PARTS_AT_ONCE, FilePart, PartialFile
from enginefleet.source.files.saver import FILES_AT_ONCE
from enginefleet.transfer.cancellation import MIN_WINDOW_BYTES, WINDOW_SECONDS

CHUNK_BYTES = MIN_WINDOW_BYTES  # the libraries return nothing until a chunk is full
CONNECT_SECONDS = 10
READ_SECONDS = WINDOW_SECONDS + 30  # so that a stall is always reported as too slow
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
    """Returns a session that first passes each URL, including those of redirects, to `check_url`.

    A redirect to another origin loses the Authorization header and the `private_headers`.
    """
    session = _Session()
    session.private_headers = private_headers
    for prefix in ("http://", "https://"):
        session.mount(prefix, _CheckingAdapter(check_url))
    return session


@contextmanager
def streaming_get(session: requests.Session, url: str, headers: Mapping[str, str]) -> Iterator[requests.Response]:
    """Sends a GET request and yields its unread reply. A network error becomes a Failure."""
    headers = {**headers, "Accept-Encoding": "identity"}
    try:
        with session.get(url, headers=headers, stream=True, timeout=(CONNECT_SECONDS, READ_SECONDS)) as reply:
            yield reply
    except requests.RequestException as error:
        raise network_failure(error, url) from error


def stream(session: requests.Session, url: str, headers: Mapping[str, str], target: PartialFile) -> None:
    """Downloads a URL, in parallel parts if the server supports ranges, and resumes an earlier attempt if it can."""

    def restart(reply: requests.Response) -> bool:
        """Starts the file anew from this reply, and returns whether the reply supplied all of it."""
        has_ranges = reply.headers.get("Accept-Ranges") == "bytes"
        target.start(_announced_size(reply), _strong_etag(reply), in_parts=has_ranges)
        if is_whole := len(target.parts) == 1:
            copy_body(reply, target.parts[0])
        return is_whole

    def resume(part: FilePart) -> None:
        ranged = {**headers, "Range": part.range_from(part.written), "If-Range": target.etag or ""}
        with streaming_get(session, url, ranged) as reply:
            if reply.status_code == 200 and len(target.parts) == 1:
                target.start(_announced_size(reply), _strong_etag(reply))
                part = target.parts[0]
            copy_body(reply, part)

    if not target.resumable:
        with streaming_get(session, url, headers) as reply:
            if reply.status_code != 200:
                raise status_failure(reply.status_code, url)
            if restart(reply):
                return
    target.fill(resume)


def copy_body(reply: requests.Response, part: FilePart) -> None:
    """Writes a reply's body into a part of a file."""
    if reply.status_code not in (200, 206):
        raise status_failure(reply.status_code, reply.url)
    part.check_reply(reply.status_code, reply.headers.get("Content-Range", ""))
    for chunk in reply.iter_content(CHUNK_BYTES):
        part.write(chunk)


def _announced_size(reply: requests.Response) -> int | None:
    length = reply.headers.get("Content-Length", "")
    encoded = reply.headers.get("Content-Encoding", "identity") != "identity"
    return int(length) if length.isdecimal() and not encoded else None


def _strong_etag(reply: requests.Response) -> str | None:
    etag = reply.headers.get("ETag", "")
    return etag if etag.startswith('"') else None
