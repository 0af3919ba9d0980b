"""Downloads http://HOST/PATH and https://HOST/PATH from a web server."""

from urllib.parse import parse_qsl, quote, urlsplit

from enginefleet.api.source.fetch import FetchRequest
from enginefleet.diagnosis import Failure, Reason
from enginefleet.source.base import FetchContext, sibling_path
from enginefleet.source.credentials.kserve import headers_for
from enginefleet.source.files.partial_file import PartialFile
from enginefleet.source.network.origins import host_of
from enginefleet.source.network.policy import check_scheme
from enginefleet.source.network.session import checked_session, stream

_ONE_OBJECT_SIGNATURES = {"x-amz-signature", "x-goog-signature", "awsaccesskeyid", "googleaccessid"}


class HttpSource:
    version: str | None = None

    def __init__(self, context: FetchContext) -> None:
        self._guard = context.guard
        self._uri = context.request.uri
        self._needs_tls = urlsplit(self._uri).scheme == "https" and not _has_checksum(context.request)
        private = headers_for(context.settings.tenant, host_of(self._uri))
        self._session = checked_session(self._check_url, private)
        self._headers = {}
        for values in (context.settings.administrator, context.settings.tenant):
            if token := values.get("HTTP_BEARER_TOKEN"):
                self._headers["Authorization"] = f"Bearer {token}"
            if header := values.get("HTTP_AUTHORIZATION"):
                self._headers["Authorization"] = header
        self._headers |= private

    def download(self, sibling: str | None, target: PartialFile) -> None:
        try:
            stream(self._session, sibling_url(self._uri, sibling), self._headers, target)
        except Failure as failure:
            if sibling and failure.reason is Reason.SOURCE_UNAUTHORIZED and _is_presigned_for_one_object(self._uri):
                raise Failure(
                    Reason.MISSING_EXTERNAL_DATA,
                    f"the presigned URL opens only one file, not {sibling!r} beside it: "
                    "use s3:// or gs://, or a signature for the whole directory",
                ) from failure
            raise

    def _check_url(self, url: str) -> None:
        check_scheme(self._guard.policy, urlsplit(url).scheme)
        if self._needs_tls and urlsplit(url).scheme != "https":
            raise Failure(
                Reason.SOURCE_FORBIDDEN,
                f"the https:// URI redirects to plain HTTP at {host_of(url)}, where anyone on the way could change the "
                "file: have the server keep to HTTPS, name the http:// address itself, or set the model's digest",
            )
        self._guard.check_url(url)


def _has_checksum(request: FetchRequest) -> bool:
    """Whether the request pins a checksum, so that altered content would be refused."""
    if request.uri == request.samples_uri:
        return bool(request.samples_digest)
    return bool(request.sha256 or request.expected_digest or request.digest)


def sibling_url(url: str, sibling: str | None) -> str:
    """Returns the URL of a file beside `url`.

    It keeps the query, which may grant access to the whole directory, unless that signs only one object.
    """
    if sibling is None:
        return url
    parts = urlsplit(url)
    query = "" if _is_presigned_for_one_object(url) else parts.query
    return parts._replace(path=sibling_path(parts.path, quote(sibling)), query=query, fragment="").geturl()


def _is_presigned_for_one_object(url: str) -> bool:
    query = dict(parse_qsl(urlsplit(url).query.lower()))
    azure_blob = "sig" in query and query.get("sr") in ("b", "bv", "bs")
    return azure_blob or not _ONE_OBJECT_SIGNATURES.isdisjoint(query)
