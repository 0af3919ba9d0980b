"""hf://OWNER/REPO[@REVISION]/PATH"""

import re
from urllib.parse import unquote

import httpx2
from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_url, set_client_factory

from enginefleet.diagnosis import Failure, Reason
from enginefleet.source.base import READ_SECONDS, Context, Sink, beside
from enginefleet.source.errors import network_failure, status_failure
from enginefleet.source.web import checked_session, stream

_URI = re.compile(r"hf://(?P<repo>[^/@]+/[^/@]+)(@(?P<revision>refs/pr/\d+|[^/]+))?/(?P<path>.+)")


class HubSource:
    """The library resolves the commit. Its downloader stays unused: Xet's native code evades the guard."""

    def __init__(self, context: Context) -> None:
        if not (parts := _URI.fullmatch(context.request.uri)):
            raise Failure(Reason.INVALID_SPEC, "the URI must have the form hf://OWNER/REPO[@REVISION]/PATH")
        self._repo, self._path = parts["repo"], parts["path"]
        self._revision = unquote(parts["revision"] or "main")
        self.version = context.request.version
        self._endpoint = (context.settings.get("HF_ENDPOINT") or constants.ENDPOINT).rstrip("/")
        self._token = context.settings.get("HF_TOKEN")
        self._session = checked_session(context.guard.check_url)
        # Telemetry would make requests of its own, to another endpoint than ours.
        constants.HF_HUB_DISABLE_TELEMETRY = True
        constants.HF_HUB_DISABLE_XET = True
        hooks = {"request": [lambda request: context.guard.check_url(str(request.url))]}
        set_client_factory(lambda: httpx2.Client(event_hooks=hooks))

    def download(self, sibling: str | None, sink: Sink) -> None:
        self.version = self.version or self._resolve_commit()
        headers = {"Authorization": f"Bearer {self._token}"} if self._token else {}
        stream(self._session, self._url(beside(self._path, sibling), self.version), headers, sink)

    def _url(self, path: str, revision: str) -> str:
        try:
            return hf_hub_url(self._repo, path, revision=revision, endpoint=self._endpoint)
        except errors.HFValidationError as error:
            raise Failure(Reason.INVALID_SPEC, f"the URI names no repository: {error}") from error

    def _resolve_commit(self) -> str:
        url = self._url(self._path, self._revision)
        try:
            metadata = get_hf_file_metadata(
                url, token=self._token or False, timeout=READ_SECONDS, endpoint=self._endpoint
            )
        except errors.GatedRepoError as error:
            raise Failure(Reason.SOURCE_UNAUTHORIZED, f"the repository {self._repo} is gated") from error
        except errors.RepositoryNotFoundError as error:
            raise Failure(
                Reason.SOURCE_NOT_FOUND, f"the repository {self._repo} does not exist, or is private"
            ) from error
        except errors.HfHubHTTPError as error:
            reply = error.response
            raise status_failure(reply.status_code, url, reply.headers.get("X-Error-Code", "")) from error
        except httpx2.HTTPError as error:
            raise network_failure(error, url) from error
        if not metadata.commit_hash:
            raise Failure(Reason.SOURCE_UNAVAILABLE, f"{url} named no commit: is HF_ENDPOINT a hub?")
        return metadata.commit_hash
