"""A repository in a registry, read by the OCI distribution protocol."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from urllib.parse import urlencode

import requests
from pydantic import BaseModel, Field, ValidationError
from requests.utils import parse_dict_header

from enginefleet.diagnosis import Failure, Reason
from enginefleet.source.base import CHUNK_BYTES, Context
from enginefleet.source.errors import status_failure
from enginefleet.source.logins import logins_for
from enginefleet.source.reference import DIGEST, DOCKER_HUB, Reference
from enginefleet.source.sink import Part, Sink
from enginefleet.source.web import checked_session, copy_body, getting

_LARGEST_DOCUMENT_BYTES = 4 << 20  # as registries limit a manifest
_MANIFEST_TYPES = (
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.docker.distribution.manifest.v2+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
)


class Descriptor(BaseModel):
    media_type: str = Field("", alias="mediaType")
    digest: str = Field(pattern=f"^{DIGEST}$")
    size: int = Field(ge=0)
    annotations: dict[str, str] | None = None
    platform: dict[str, object] | None = None


class Manifest(BaseModel):
    config: Descriptor | None = None
    layers: list[Descriptor] = []
    manifests: list[Descriptor] = []


class Registry:
    def __init__(self, reference: Reference, context: Context) -> None:
        self._reference, self._guard = reference, context.guard
        plain = (context.settings.get("OCI_HTTP_REGISTRIES") or "").lower().replace(",", " ").split()
        self._is_plain = reference.registry in plain
        host = "registry-1.docker.io" if reference.registry == DOCKER_HUB else reference.registry
        self._url = f"{'http' if self._is_plain else 'https'}://{host}/v2/{reference.repository}"
        self._session = checked_session(self._check_url)
        directories = [context.request.secret_directory, *context.request.pull_secret_directories]
        self._logins = logins_for(reference, filter(None, directories))
        self._authorization: dict[str, str] = {}

    def manifest(self, version: str) -> tuple[str, Manifest]:
        """With its digest, as worked out here."""
        what = f"the manifest {version} of {self._reference.registry}/{self._reference.repository}"
        with self._getting(f"manifests/{version}", {"Accept": ", ".join(_MANIFEST_TYPES)}) as reply:
            content = _document(reply, what)
        digest = f"sha256:{hashlib.sha256(content).hexdigest()}"
        if ":" in version and digest != version:
            raise Failure(Reason.CHECKSUM_MISMATCH, f"{what} arrived with the digest {digest}")
        try:
            return digest, Manifest.model_validate_json(content)
        except ValidationError as error:
            fault = error.errors()[0]
            raise Failure(Reason.UNUSABLE_IMAGE, f"{what} is malformed at {fault['loc']}: {fault['msg']}") from None

    def blob(self, layer: Descriptor, sink: Sink) -> None:
        def fetch(part: Part) -> None:
            ranged = {"Range": part.range_from(part.written)} if part.written or len(sink.parts) > 1 else {}
            with self._getting(f"blobs/{layer.digest}", ranged) as reply:
                if reply.status_code == 404:  # which would pass for a file that the image does not have
                    raise Failure(Reason.UNUSABLE_IMAGE, f"the registry lacks the layer {layer.digest}")
                copy_body(reply, part, sink)

        sink.sha256 = layer.digest.removeprefix("sha256:")
        sink.start(layer.size, layer.digest, in_parts=True)
        sink.fill(fetch)

    @contextmanager
    def _getting(self, path: str, headers: Mapping[str, str]) -> Iterator[requests.Response]:
        """Logs in when challenged, also when a token runs out, with each login in turn."""
        authorization, candidates = self._authorization, None
        while True:
            with getting(self._session, f"{self._url}/{path}", {**headers, **authorization}) as reply:
                if reply.status_code not in (401, 403):
                    self._authorization = authorization
                    yield reply
                    return
            # Where a redirect has led, a challenge must not draw the registry's password.
            is_own = reply.url.startswith(f"{self._url}/")
            candidates = candidates or self._answers(reply.headers.get("WWW-Authenticate", "") if is_own else "")
            if not (answer := next(candidates, None)):
                logins = "each login for it" if self._logins else "a pull without a login, and there is none for it"
                message = f"{self._reference.image} answered {reply.status_code} to {logins} in imagePullSecrets"
                raise Failure(Reason.SOURCE_UNAUTHORIZED, message)
            authorization = {"Authorization": answer}

    def _answers(self, challenge: str) -> Iterator[str]:
        kind, _, rest = challenge.partition(" ")
        fields = parse_dict_header(rest)  # type: ignore[no-untyped-call]
        if kind.lower() == "basic":
            yield from self._logins
        elif kind.lower() == "bearer" and (realm := fields.get("realm")):
            query = {"service": fields.get("service") or "", "scope": f"repository:{self._reference.repository}:pull"}
            url = f"{realm}{'&' if '?' in realm else '?'}{urlencode(query)}"
            for login in [*self._logins, None]:
                with getting(self._session, url, {"Authorization": login} if login else {}) as reply:
                    if reply.status_code in (401, 403):
                        continue
                    token = _token(_document(reply, f"the token server {realm}"), realm)
                yield f"Bearer {token}"

    def _check_url(self, url: str) -> None:
        if not (self._is_plain or url.startswith("https://")):
            raise Failure(Reason.SOURCE_FORBIDDEN, f"{self._reference.registry} leads to {url}, which has no TLS")
        self._guard.check_url(url)


def _document(reply: requests.Response, what: str) -> bytes:
    if reply.status_code != 200:
        raise status_failure(reply.status_code, what)
    content = b""
    for chunk in reply.iter_content(CHUNK_BYTES):
        if len(content := content + chunk) > _LARGEST_DOCUMENT_BYTES:
            raise Failure(Reason.UNUSABLE_IMAGE, f"{what} has more than {_LARGEST_DOCUMENT_BYTES >> 20} MiB")
    return content


def _token(content: bytes, realm: str) -> str:
    try:
        answer = json.loads(content)
        token: str = answer.get("token") or answer["access_token"]
        if token.isascii() and token.isprintable():
            return token
    except (ValueError, KeyError, AttributeError):
        pass
    raise Failure(Reason.SOURCE_UNAVAILABLE, f"the token server {realm} answered with no token")
