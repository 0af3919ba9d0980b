"""Reads manifests and blobs from a registry, by the OCI distribution protocol."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from urllib.parse import urlencode

import requests
from pydantic import AliasPath, BaseModel, Field, ValidationError
from requests.utils import parse_dict_header

from enginefleet.diagnosis import Failure, Reason
from enginefleet.source.base import FetchContext
from enginefleet.source.errors import status_failure
from enginefleet.source.files.partial_file import FilePart, PartialFile
from enginefleet.source.network.authorization import parse_token
from enginefleet.source.network.session import CHUNK_BYTES, checked_session, copy_body, streaming_get
from enginefleet.source.registry.cloud_login import CloudLogin
from enginefleet.source.registry.pull_secrets import logins_for
from enginefleet.source.registry.reference import DIGEST, DOCKER_HUB, ImageReference

_LARGEST_DOCUMENT_BYTES = 4 << 20  # as registries limit a manifest
_MANIFEST_TYPES = (
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.docker.distribution.manifest.v2+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
)


class OciDescriptor(BaseModel):
    media_type: str = Field("", alias="mediaType")
    digest: str = Field(pattern=f"^{DIGEST}$")
    size: int = Field(ge=0)
    annotations: dict[str, str] | None = None
    platform: dict[str, object] | None = None


class OciManifest(BaseModel):
    """An image manifest, or an index of them."""

    config: OciDescriptor | None = None
    layers: list[OciDescriptor] = []
    manifests: list[OciDescriptor] = []


class _ImageConfig(BaseModel):
    diff_ids: list[str] = Field(validation_alias=AliasPath("rootfs", "diff_ids"))


class RegistryClient:
    """A client for one repository of a registry."""

    def __init__(self, reference: ImageReference, context: FetchContext) -> None:
        self._reference, self._guard = reference, context.guard
        plain = (context.settings.get("OCI_HTTP_REGISTRIES") or "").lower().replace(",", " ").split()
        self._is_plain = reference.registry in plain
        host = "registry-1.docker.io" if reference.registry == DOCKER_HUB else reference.registry
        self._url = f"{'http' if self._is_plain else 'https'}://{host}/v2/{reference.repository}"
        self._session = checked_session(self._check_url)
        directories = [context.request.secret_directory, *context.request.pull_secret_directories]
        self._logins = logins_for(reference, filter(None, directories))
        self._cloud = CloudLogin.of(reference.registry, context)
        self._authorization: dict[str, str] = {}
        self._challenge = ""

    def manifest(self, version: str) -> tuple[str, OciManifest]:
        """Returns the digest, computed here, and the manifest of a tag or digest."""
        what = f"the manifest {version} of {self._reference.registry}/{self._reference.repository}"
        with self._authorized_get(f"manifests/{version}", {"Accept": ", ".join(_MANIFEST_TYPES)}) as reply:
            content = _read_document(reply, what)
        digest = f"sha256:{hashlib.sha256(content).hexdigest()}"
        if ":" in version and digest != version:
            raise Failure(Reason.CHECKSUM_MISMATCH, f"{what} arrived with the digest {digest}")
        try:
            return digest, OciManifest.model_validate_json(content)
        except ValidationError as error:
            fault = error.errors()[0]
            raise Failure(Reason.UNUSABLE_IMAGE, f"{what} is malformed at {fault['loc']}: {fault['msg']}") from None

    def unpacked_digests(self, config: OciDescriptor) -> list[str]:
        """Returns `rootfs.diff_ids`: one for each layer of a container image, and none for an artifact."""
        with self._authorized_get(f"blobs/{config.digest}", {}) as reply:
            if reply.status_code == 404:  # some clients do not push an empty one
                return []
            content = _read_document(reply, f"the configuration of {self._reference.image}")
        try:
            return _ImageConfig.model_validate_json(content).diff_ids
        except ValidationError:
            return []

    def blob(self, layer: OciDescriptor, target: PartialFile) -> None:
        def fetch(part: FilePart) -> None:
            ranged = {"Range": part.range_from(part.written)} if part.written or len(target.parts) > 1 else {}
            with self._authorized_get(f"blobs/{layer.digest}", ranged) as reply:
                if reply.status_code == 404:  # SourceNotFound would mean that the image has no such file
                    raise Failure(Reason.UNUSABLE_IMAGE, f"the registry lacks the layer {layer.digest}")
                copy_body(reply, part)

        target.sha256 = layer.digest.removeprefix("sha256:")
        target.start(layer.size, layer.digest, in_parts=True)
        target.fill(fetch)

    @contextmanager
    def _authorized_get(self, path: str, headers: Mapping[str, str]) -> Iterator[requests.Response]:
        """Yields the reply to a GET request. If challenged, as when a token expires, it tries each login in turn."""
        authorization, candidates = self._authorization, None
        while True:
            with streaming_get(self._session, f"{self._url}/{path}", {**headers, **authorization}) as reply:
                if reply.status_code not in (401, 403):
                    self._authorization = authorization
                    yield reply
                    return
            # A challenge from a redirect's target must not get the registry's password.
            if is_own := reply.url.startswith(f"{self._url}/"):
                # An expired password can get a 403, with no challenge.
                self._challenge = reply.headers.get("WWW-Authenticate") or self._challenge
            candidates = candidates or self._authorizations(self._challenge if is_own else "")
            if not (answer := next(candidates, None)):
                logins = "each login for it" if self._logins else "a pull without a login, and there is none for it"
                message = f"{self._reference.image} answered {reply.status_code} to {logins} in imagePullSecrets"
                raise Failure(Reason.SOURCE_UNAUTHORIZED, message + (self._cloud.failure_hint if self._cloud else ""))
            authorization = {"Authorization": answer}

    def _authorizations(self, challenge: str) -> Iterator[str]:
        """Yields the Authorization headers that could answer a WWW-Authenticate challenge."""
        kind, _, rest = challenge.partition(" ")
        fields = parse_dict_header(rest)  # type: ignore[no-untyped-call]
        if kind.lower() == "basic":
            yield from chain(self._logins, self._cloud_logins(self._url))
        elif kind.lower() == "bearer" and (realm := fields.get("realm")):
            query = {"service": fields.get("service") or "", "scope": f"repository:{self._reference.repository}:pull"}
            url = f"{realm}{'&' if '?' in realm else '?'}{urlencode(query)}"
            # The identity comes last: a public image must not wait for a metadata server that is not there.
            for login in chain(self._logins, [None], self._cloud_logins(realm)):
                with streaming_get(self._session, url, {"Authorization": login} if login else {}) as reply:
                    if reply.status_code in (401, 403):
                        continue
                    token = parse_token(
                        _read_document(reply, f"the token server {realm}"), realm, "token", "access_token"
                    )
                yield f"Bearer {token}"

    def _cloud_logins(self, url: str) -> Iterator[str]:
        if self._cloud and not self._is_plain and (login := self._cloud.authorization_for(url)):
            yield login

    def _check_url(self, url: str) -> None:
        if not (self._is_plain or url.startswith("https://")):
            raise Failure(Reason.SOURCE_FORBIDDEN, f"{self._reference.registry} leads to {url}, which has no TLS")
        self._guard.check_url(url)


def _read_document(reply: requests.Response, what: str) -> bytes:
    if reply.status_code != 200:
        raise status_failure(reply.status_code, what)
    content = b""
    for chunk in reply.iter_content(CHUNK_BYTES):
        if len(content := content + chunk) > _LARGEST_DOCUMENT_BYTES:
            raise Failure(Reason.UNUSABLE_IMAGE, f"{what} has more than {_LARGEST_DOCUMENT_BYTES >> 20} MiB")
    return content
