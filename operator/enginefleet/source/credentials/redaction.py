"""Removes credentials from messages, which end up in the status, events and logs."""

import re
from collections.abc import Iterable
from urllib.parse import unquote

from enginefleet.source.credentials.settings import CREDENTIAL_KEYS, FetchSettings, proxies

_USERINFO = re.compile(r"(?<=://)([^/\s]*)@")
_QUERY = re.compile(r"(?<=\S)\?[^\s'\"]+")
_SHORTEST_SECRET = 6  # Hiding shorter ones would eat ordinary words.


def redact(text: str, uris: Iterable[str], settings: FetchSettings) -> str:
    text = _QUERY.sub("", _USERINFO.sub("", text))
    for secret in sorted(_secrets(uris, settings), key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "***")
    return " ".join(text.split())


def _secrets(uris: Iterable[str], settings: FetchSettings) -> set[str]:
    urls = list(uris)
    secrets = set()
    for values in (settings.tenant, settings.administrator):
        urls += proxies(values)
        # An Authorization header starts with its scheme.
        secrets |= {values.get(key, "").rpartition(" ")[2] for key in CREDENTIAL_KEYS}
    passwords = {userinfo.partition(":")[2] for url in urls for userinfo in _USERINFO.findall(url)}
    return secrets | passwords | set(map(unquote, passwords))
