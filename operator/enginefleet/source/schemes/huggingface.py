"""Downloads hf://OWNER/REPO[@REVISION]/PATH, and KServe's hf://OWNER/REPO:REVISION, from a Hugging Face hub."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from urllib.parse import unquote

import httpx2
from huggingface_hub import (
    HfApi,
    HfFileMetadata,
    RepoFile,
    errors,
    get_hf_file_metadata,
    hf_hub_url,
    hf_raise_for_status,
    set_client_factory,
)
from huggingface_hub.utils import http_stream_backoff, parse_ratelimit_headers  # type: ignore[attr-defined]

from enginefleet.diagnosis import Failure, Reason
from enginefleet.source.base import FetchContext, sibling_path
from enginefleet.source.credentials.settings import FetchSettings
from enginefleet.source.errors import RetryableFailure, network_failure, status_failure
from enginefleet.source.files.partial_file import FilePart, PartialFile
from enginefleet.source.network.origins import is_same_origin
from enginefleet.source.network.session import CHUNK_BYTES, CONNECT_SECONDS, READ_SECONDS
from enginefleet.transfer.cancellation import RateMonitor
from enginefleet.transfer.listing import ListingEntry

_URI = re.compile(r"hf://(?P<repo>[^/@:]+/[^/@:]+)([@:](?P<revision>refs/pr/\d+|[^/]*))?/(?P<path>.*)")
_HUB = "https://huggingface.co"
_HUB_TOKEN_PREFIX = "hf_"
_LONGEST_PAUSE_SECONDS = 600
_rate: ContextVar[RateMonitor] = ContextVar("rate")


class HuggingFaceSource:
    """A repository on the Hub or a mirror. The library resolves revisions, lists files and waits out rate limits.

    Files come by ordinary requests, never through Xet, whose native code would bypass the network guard.
    """

    def __init__(self, context: FetchContext) -> None:
        if not (parts := _URI.fullmatch(context.request.uri)):
            raise Failure(Reason.INVALID_SPEC, "the URI must have the form hf://OWNER/REPO[@REVISION]/PATH")
        self._repo, self._path = parts["repo"], parts["path"]
        self._revision = unquote(parts["revision"] or "main")
        self.version = context.request.version
        self._endpoint = (context.settings.get("HF_ENDPOINT") or _HUB).rstrip("/")
        self._token = _token_for(self._endpoint, context.settings)
        set_client_factory(
            lambda: httpx2.Client(
                event_hooks={
                    "request": [lambda request: context.guard.check_url(str(request.url)), self._restrict_token],
                    "response": [_allow_requested_pause],
                },
                follow_redirects=True,
                timeout=httpx2.Timeout(READ_SECONDS, connect=CONNECT_SECONDS),
            )
        )

    def download(self, sibling: str | None, target: PartialFile) -> None:
        path = sibling_path(self._path, sibling)
        with self._translating_errors(path, target.rate):
            self._pin(self.version or self._look_up(path).commit_hash)
            found = self._look_up(path)
            # The ETag of a large file is its SHA-256, and only such a file has parts, since that checks them.
            target.sha256 = found.etag if re.fullmatch("[0-9a-f]{64}", found.etag or "") else None
            target.start(found.size, found.etag, in_parts=bool(target.sha256))
            target.fill(lambda part: self._fetch(found.location, part, target))

    def listing(self, rate: RateMonitor) -> Iterator[ListingEntry]:
        directory, api = sibling_path(self._path, ""), HfApi(self._endpoint, token=self._token or False)
        with self._translating_errors(directory, rate):
            self._pin(self.version or api.model_info(self._repo, revision=self._revision, expand=["sha"]).sha)
            for found in api.list_repo_tree(self._repo, directory.rstrip("/"), recursive=True, revision=self.version):
                name = found.path.removeprefix(directory)
                yield (name, found.size) if isinstance(found, RepoFile) else (f"{name}/", 0)

    def _look_up(self, path: str) -> HfFileMetadata:
        url = hf_hub_url(self._repo, path, revision=self.version or self._revision, endpoint=self._endpoint)
        return get_hf_file_metadata(
            url,
            token=self._token or False,
            timeout=READ_SECONDS,
            headers={"Accept": "*/*"},  # by default, the library asks for Xet's description instead of a link
            endpoint=self._endpoint,
            retry_on_errors=True,
        )

    def _pin(self, commit: str | None) -> None:
        if not commit:
            raise Failure(Reason.SOURCE_UNAVAILABLE, f"{self._endpoint} named no commit: is HF_ENDPOINT a hub?")
        self.version = commit

    def _restrict_token(self, request: httpx2.Request) -> None:
        """Removes the token from a request to another origin.

        The library would send it to any next page of a listing, and send a mirror's own token on to the Hub.
        """
        url = str(request.url)
        # The library follows a look-up's redirect only to the Hub's own hosts.
        is_hub = request.method == "HEAD" or is_same_origin(_HUB, url)
        if not (is_same_origin(self._endpoint, url) or (is_hub and (self._token or "").startswith(_HUB_TOKEN_PREFIX))):
            request.headers.pop("Authorization", None)

    def _fetch(self, url: str, part: FilePart, target: PartialFile) -> None:
        # A mirror may send us on to the Hub itself, and either to a CDN, which must not see the token.
        is_hub = any(is_same_origin(hub, url) for hub in (self._endpoint, _HUB))
        headers = {"Accept-Encoding": "identity"}
        if self._token and is_hub:
            headers["Authorization"] = f"Bearer {self._token}"
        if part.written or len(target.parts) > 1:
            headers["Range"] = part.range_from(part.written)
        # The library's own download reads 10 MiB at a time: too coarse for the minimum rate, and for resuming.
        try:
            with http_stream_backoff(
                "GET", url, headers=headers, retry_on_exceptions=(), retry_on_status_codes=(408, 429)
            ) as reply:
                if not is_hub and reply.status_code == 403 and target.written:
                    raise RetryableFailure(Reason.SOURCE_UNAVAILABLE, f"the signed link to {target.name} expired")
                hf_raise_for_status(reply)
                part.check_reply(reply.status_code, reply.headers.get("Content-Range", ""))
                for chunk in reply.iter_bytes(CHUNK_BYTES):
                    part.write(chunk)
        except httpx2.TransportError as error:
            raise network_failure(error, f"{target.name} from {self._endpoint}/{self._repo}") from error
        if part.size not in (None, part.written):
            raise target.corrupted(f"arrived with {part.written} bytes where {part.size} were asked for")

    @contextmanager
    def _translating_errors(self, path: str, rate: RateMonitor) -> Iterator[None]:
        """Turns the library's errors into failures."""
        _rate.set(rate)
        what = f"{self._endpoint}/{self._repo}/{path}"
        try:
            yield
        except errors.HFValidationError as error:
            raise Failure(Reason.INVALID_SPEC, f"the URI names no repository: {error}") from error
        except errors.GatedRepoError as error:
            message = f"the repository {self._repo} is gated. {_explanation(error)}"
            raise Failure(Reason.SOURCE_UNAUTHORIZED, message) from error
        except errors.RepositoryNotFoundError as error:
            message = f"the repository {self._repo} does not exist, or is private"
            raise Failure(Reason.SOURCE_NOT_FOUND, message) from error
        except errors.HfHubHTTPError as error:
            failure = status_failure(error.response.status_code, what, _explanation(error))
            raise _unless_retried(failure, error.response.request.method) from error
        except httpx2.HTTPError as error:
            failure = network_failure(error, what)
            raise Failure(failure.reason, failure.message) from error  # The library has retried.


def _token_for(endpoint: str, settings: FetchSettings) -> str | None:
    """Returns the token for an endpoint. The administrator's token goes only to the administrator's endpoint."""
    is_theirs = is_same_origin(settings.administrator.get("HF_ENDPOINT") or _HUB, endpoint)
    return settings.get("HF_TOKEN") if is_theirs else settings.tenant.get("HF_TOKEN")


def _unless_retried(failure: Failure, method: str) -> Failure:
    """Makes a HEAD request's failure final, since the library has retried those after any transient status."""
    return Failure(failure.reason, failure.message) if method == "HEAD" else failure


def _explanation(error: errors.HfHubHTTPError) -> str:
    said = (error.response.headers.get("X-Error-Code"), error.server_message)
    return ": ".join(filter(None, said))[:300]


def _allow_requested_pause(reply: httpx2.Response) -> None:
    """Keeps a pause that the hub asks for, and the library makes, from counting as a slow download."""
    if reply.status_code in (429, 503):
        limit, after = parse_ratelimit_headers(reply.headers), reply.headers.get("Retry-After", "")
        is_spent = reply.status_code == 429 and limit and not limit.remaining
        seconds = limit.reset_in_seconds if limit and is_spent else int(after) if after.isdecimal() else 0
        if seconds > _LONGEST_PAUSE_SECONDS:
            raise Failure(Reason.SOURCE_UNAVAILABLE, f"{reply.url.host} asks for a pause of {seconds} s")
        if seconds:
            _rate.get().pause(seconds + 1)
