"""Streaming over HTTP under the guard, for every scheme that can use requests."""

from collections.abc import Callable, Mapping
from typing import Any

import requests
from requests.adapters import HTTPAdapter

from enginefleet.source.base import CHUNK_BYTES, CONNECT_SECONDS, READ_SECONDS, Sink
from enginefleet.source.errors import network_failure, status_failure


class _CheckingAdapter(HTTPAdapter):
    def __init__(self, check_url: Callable[[str], None]) -> None:
        super().__init__()
        self._check_url = check_url

    def send(self, request: requests.PreparedRequest, *args: Any, **kwargs: Any) -> requests.Response:
        self._check_url(request.url or "")
        return super().send(request, *args, **kwargs)


def checked_session(check_url: Callable[[str], None]) -> requests.Session:
    """A session that passes each URL, redirects included, to `check_url` first."""
    session = requests.Session()
    for prefix in ("http://", "https://"):
        session.mount(prefix, _CheckingAdapter(check_url))
    return session


def stream(session: requests.Session, url: str, headers: Mapping[str, str], sink: Sink) -> None:
    """requests drops the Authorization header when a redirect leaves the origin."""
    headers = {**headers, "Accept-Encoding": "identity"}
    if resuming := sink.resumable:
        headers |= {"Range": f"bytes={sink.written}-", "If-Range": sink.etag or ""}
    try:
        with session.get(url, headers=headers, stream=True, timeout=(CONNECT_SECONDS, READ_SECONDS)) as reply:
            if reply.status_code == 200:
                sink.start(_announced_size(reply), _strong_etag(reply))
            elif not (resuming and reply.status_code == 206):
                raise status_failure(reply.status_code, url)
            for chunk in reply.iter_content(CHUNK_BYTES):
                sink.write(chunk)
    except requests.RequestException as error:
        raise network_failure(error, url) from error


def _announced_size(reply: requests.Response) -> int | None:
    length = reply.headers.get("Content-Length", "")
    encoded = reply.headers.get("Content-Encoding", "identity") != "identity"
    return int(length) if length.isdecimal() and not encoded else None


def _strong_etag(reply: requests.Response) -> str | None:
    etag = reply.headers.get("ETag", "")
    return etag if etag.startswith('"') else None
