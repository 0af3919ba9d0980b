"""Compares URL origins (scheme, host and port), so that a credential is sent only to its own."""

from urllib3.util import parse_url

_DEFAULT_PORTS = {"http": 80, "https": 443}


def is_same_origin(own: str, url: str) -> bool:
    """Whether a credential for `own` may go to `url`. As in requests, it may move up from port 80 to TLS on 443."""
    if not (source := _origin(own)):
        return False
    scheme, host, port = source
    return _origin(url) in (source, ("https", host, 443) if (scheme, port) == ("http", 80) else source)


def is_web_url(url: str) -> bool:
    return url.partition("://")[0] in _DEFAULT_PORTS


def host_of(url: str) -> str | None:
    return origin[1] if (origin := _origin(url)) else None


def _origin(url: str) -> tuple[str, str, int] | None:
    """Parses a URL with urllib3, as requests does when it connects. urllib reads some hosts differently."""
    try:
        parsed = parse_url(url)
    except ValueError:
        return None
    if not (parsed.host and parsed.scheme in _DEFAULT_PORTS):
        return None
    return parsed.scheme, parsed.host.strip("[]"), parsed.port or _DEFAULT_PORTS[parsed.scheme]
