"""Translates the keys and annotations of KServe's Secrets into enginefleet's keys. It does no I/O."""

import json
from collections.abc import Mapping

from enginefleet.diagnosis import Failure, Reason

ENDPOINT, USE_HTTPS, VERIFY = "S3_ENDPOINT", "S3_USE_HTTPS", "S3_VERIFY_SSL"
ANONYMOUS, ACCELERATE = "awsAnonymousCredential", "S3_USE_ACCELERATE"
CA_CONFIG_MAP = "AWS_CA_BUNDLE_CONFIGMAP"
HOST, HEADERS = "https-host", "headers"
ACCESS_KEY = "awsAccessKeyID"
_VIRTUAL = "S3_USER_VIRTUAL_BUCKET"  # sic

RENAMED = {
    ACCESS_KEY: "AWS_ACCESS_KEY_ID",
    "awsSecretAccessKey": "AWS_SECRET_ACCESS_KEY",
    "gcloud-application-credentials.json": "service-account.json",
}
_ANNOTATIONS = {
    "s3-endpoint": ENDPOINT,
    "s3-usehttps": USE_HTTPS,
    "s3-region": "AWS_DEFAULT_REGION",
    "s3-verifyssl": VERIFY,
    "s3-usevirtualbucket": _VIRTUAL,
    "s3-useaccelerate": ACCELERATE,
    "s3-useanoncredential": ANONYMOUS,
    "s3-cabundle-configmap": CA_CONFIG_MAP,
}
KEYS = (*RENAMED, *_ANNOTATIONS.values(), HOST, HEADERS)


def is_on(value: str | None) -> bool:
    return (value or "0").lower() not in ("0", "false")


def keys_from_annotations(annotations: Mapping[str, str]) -> dict[str, str]:
    """Returns the annotations' values under the Secret keys that KServe accepts in their place."""
    values = {key: annotations.get(f"serving.kserve.io/{name}", "").strip() for name, key in _ANNOTATIONS.items()}
    return {key: value for key, value in values.items() if value}


def translate_keys(secret: Mapping[str, str]) -> dict[str, str]:
    """Adds enginefleet's equivalent of each KServe key. A key that the Secret already has wins."""
    ours = {RENAMED[key]: value for key, value in secret.items() if key in RENAMED}
    if endpoint := secret.get(ENDPOINT):
        scheme = "https" if is_on(secret.get(USE_HTTPS) or "1") else "http"
        ours["AWS_ENDPOINT_URL"] = endpoint if "://" in endpoint else f"{scheme}://{endpoint}"
    if is_on(secret.get(_VIRTUAL)):
        ours["AWS_S3_ADDRESSING_STYLE"] = "virtual"
    return ours | dict(secret)


def headers_for(secret: Mapping[str, str], host: str | None) -> dict[str, str]:
    """Returns the Secret's extra HTTP headers, if they are meant for this host."""
    is_for_host = HEADERS in secret and secret.get(HOST, "").lower() == host
    return parse_headers(HEADERS, secret[HEADERS]) if is_for_host else {}


def parse_headers(key: str, text: str) -> dict[str, str]:
    try:
        headers = dict(json.loads(text).items())
    except (ValueError, AttributeError):
        headers = {"": None}
    if not all(_is_line(name) and _is_line(value) for name, value in headers.items()):
        raise Failure(Reason.INVALID_SPEC, f"{key} in the Secret must be a JSON object of one-line ASCII strings")
    return headers


def _is_line(text: object) -> bool:
    """Whether this is one line of printable ASCII. requests would quote any other value in its error."""
    return isinstance(text, str) and text.isascii() and text.isprintable() and text == text.strip()
