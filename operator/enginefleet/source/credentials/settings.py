"""Reads credentials, proxies and certificate authorities from the tenant's Secret and the pod's environment."""

import json
import os
import ssl
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import certifi
from urllib3.util import parse_url

from enginefleet.api.source.fetch import FetchRequest
from enginefleet.diagnosis import Failure, Reason
from enginefleet.source.credentials import kserve
from enginefleet.source.credentials.annotations import with_annotations
from enginefleet.transfer.aws import ADDRESSING_STYLE, REQUEST_PAYER

CA_KEY = "ca.crt"
GOOGLE_KEY = "service-account.json"
HTTP_KEYS = ("HTTP_AUTHORIZATION", "HTTP_BEARER_TOKEN")
SAMPLES_KEYS = {f"SAMPLES_{key}": key for key in HTTP_KEYS}
"""Maps each key for the web server of `validation.samplesUri` to the model's key that it replaces."""
SAMPLES_HEADERS = "SAMPLES_HTTP_HEADERS"
CREDENTIAL_KEYS = (
    *HTTP_KEYS,
    *SAMPLES_KEYS,
    "HF_TOKEN",
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
)
PROXY_KEYS = ("HTTPS_PROXY", "HTTP_PROXY")
_ROUTING_KEYS = (*PROXY_KEYS, "NO_PROXY")
_LOCATION_KEYS = (
    "HF_ENDPOINT",
    *("AWS_ENDPOINT_URL", "AWS_REGION", "AWS_DEFAULT_REGION", ADDRESSING_STYLE, REQUEST_PAYER),
    *("GCS_ENDPOINT", "GCS_USER_PROJECT"),
    "OCI_HTTP_REGISTRIES",
)
_VARIABLES = (*CREDENTIAL_KEYS, *_ROUTING_KEYS, *_LOCATION_KEYS)
_CA_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "AWS_CA_BUNDLE")


@dataclass(frozen=True)
class FetchSettings:
    """The values from the tenant's Secret and from the administrator's environment. The tenant's come first."""

    tenant: Mapping[str, str] = field(repr=False)
    administrator: Mapping[str, str] = field(repr=False)
    hint: str = ""
    """A hint for the end of the message if S3 fails."""

    def get(self, key: str) -> str | None:
        return self.tenant.get(key) or self.administrator.get(key)

    def without(self, *keys: str) -> "FetchSettings":
        tenant, administrator = (
            {key: value for key, value in values.items() if key not in keys}
            for values in (self.tenant, self.administrator)
        )
        return FetchSettings(tenant, administrator, self.hint)


def read_settings(request: FetchRequest) -> FetchSettings:
    tenant, hint = {}, ""
    if request.secret_directory:
        for key in (*_VARIABLES, CA_KEY, GOOGLE_KEY, SAMPLES_HEADERS, *kserve.KEYS):
            files = [Path(request.secret_directory, name) for name in _spellings(key)]
            if file := next(filter(Path.is_file, files), None):
                tenant[key] = _read(file)
    if request.secret_name and request.token_directory and not tenant.get("AWS_ENDPOINT_URL"):
        tenant, hint = with_annotations(tenant, request.secret_name, Path(request.token_directory))
    tenant = kserve.translate_keys(tenant)
    administrator = {
        key: os.environ[name].strip() for key in _VARIABLES for name in _spellings(key) if name in os.environ
    }
    for key, value in (*tenant.items(), *administrator.items()):
        # The libraries would quote such a value in their errors.
        if key in _VARIABLES and not (value.isascii() and value.isprintable()):
            raise Failure(Reason.INVALID_SPEC, f"the value of {key} must be one line of ASCII text")
        if key in PROXY_KEYS and not all(map(_is_proxy_url, proxies({key: value}))):
            raise Failure(Reason.INVALID_SPEC, f"{key} must be http://[USER:PASSWORD@]HOST:PORT, percent-encoded")
    return FetchSettings(tenant, administrator, hint)


def proxies(values: Mapping[str, str]) -> tuple[str, ...]:
    urls = filter(None, map(values.get, PROXY_KEYS))
    return tuple(url if "://" in url else f"http://{url}" for url in urls)


@contextmanager
def network_environment(settings: FetchSettings, ca_bundle: str | None) -> Iterator[None]:
    """Sets the variables from which every library, including its credential lookups, takes proxies and CAs."""
    before = dict(os.environ)
    with tempfile.TemporaryDirectory() as directory:
        try:
            for key in _ROUTING_KEYS:
                if key in settings.tenant:
                    os.environ.update(dict.fromkeys(_spellings(key), settings.tenant[key]))
            private = {f"{CA_KEY} in the Secret": settings.get(CA_KEY), "source.caBundle": ca_bundle}
            if authorities := [_checked_pem(name, pem) for name, pem in private.items() if pem]:
                bundle = Path(directory, "roots.pem")
                bundle.write_bytes(b"\n".join([*_default_roots(), *authorities]))
                os.environ.update(dict.fromkeys(_CA_VARIABLES, str(bundle)))
            yield
        finally:
            for name in os.environ.keys() - before.keys():
                del os.environ[name]
            os.environ.update(before)


def _read(file: Path) -> str:
    try:
        # Windows may have saved the key's file with a byte order mark, or as UTF-16.
        return file.read_text(json.detect_encoding(file.read_bytes()), errors="replace").strip()
    except OSError as error:
        raise Failure(Reason.VOLUME_MOUNT_FAILED, f"cannot read the Secret: {error}") from error


def _is_proxy_url(url: str) -> bool:
    try:
        parsed = parse_url(url)
    except ValueError:
        return False
    return bool(parsed.host) and parsed.request_uri == "/" and not parsed.fragment


def _spellings(key: str) -> tuple[str, ...]:
    return (key, key.lower()) if key in _ROUTING_KEYS else (key,)


def _default_roots() -> list[bytes]:
    paths = {certifi.where(), ssl.get_default_verify_paths().cafile, *map(os.environ.get, _CA_VARIABLES)}
    return [Path(path).read_bytes() for path in paths if path and Path(path).is_file()]


def _checked_pem(name: str, pem: str) -> bytes:
    ascii_pem = pem.encode("ascii", errors="ignore")  # Bundles name their authorities in comments.
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=ascii_pem.decode())
    except (ssl.SSLError, ValueError) as error:
        raise Failure(Reason.INVALID_SPEC, f"{name} holds no certificate in PEM") from error
    return ascii_pem
