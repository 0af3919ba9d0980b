"""The logins for a registry, from Secrets of the kind that the kubelet pulls images with."""

import base64
import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from enginefleet.diagnosis import Failure, Reason
from enginefleet.source.registry.reference import DOCKER_HUB, ImageReference

_DOCKER_HUB_NAMES = ("index.docker.io", "registry-1.docker.io")


def logins_for(reference: ImageReference, directories: Iterable[str]) -> list[str]:
    """Values for the Authorization header, the most specific first."""
    files = (Path(directory, name) for directory in directories for name in (".dockerconfigjson", ".dockercfg"))
    found = [entry for file in files if file.is_file() for entry in _entries(file) if _covers(entry[0], reference)]
    return list(dict.fromkeys(login for _, login in sorted(found, key=lambda entry: -len(entry[0]))))


def basic_authorization(pair: bytes) -> str:
    return f"Basic {base64.b64encode(pair).decode()}"


def parse_token(content: bytes, server: str, *fields: str) -> str:
    """The first of these fields that a token server's answer has."""
    with suppress(ValueError, AttributeError):
        token: str = next(filter(None, map(json.loads(content).get, fields)), "")
        if token and token.isascii() and token.isprintable():
            return token
    raise Failure(Reason.SOURCE_UNAVAILABLE, f"the token server {server} answered with no token")


def _entries(file: Path) -> Iterator[tuple[str, str]]:
    try:
        config = json.loads(file.read_bytes())
        for place, entry in (config if file.name == ".dockercfg" else config.get("auths", {})).items():
            if pair := base64.b64decode(entry.get("auth", "")) or _pair(entry):
                yield place.split("://")[-1].lower(), basic_authorization(pair)
    except (ValueError, AttributeError, TypeError):
        raise Failure(Reason.SOURCE_UNAUTHORIZED, f"a Secret's {file.name} is not a Docker configuration") from None


def _pair(entry: dict[str, str]) -> bytes:
    return f"{entry['username']}:{entry.get('password', '')}".encode() if entry.get("username") else b""


def _covers(place: str, reference: ImageReference) -> bool:
    """A glob stands for one label of the host and never for a port, and a path for the repositories below it."""
    host, _, path = place.rstrip("/").partition("/")
    patterns = (DOCKER_HUB if host in _DOCKER_HUB_NAMES else host).replace("[", "[[]").split(".")
    labels = reference.registry.split(".")
    same_host = len(labels) == len(patterns) and all(map(fnmatchcase, labels, patterns))
    same_port = _port(host) == _port(reference.registry)
    return same_host and same_port and (path in ("", "v1", "v2") or f"{reference.repository}/".startswith(f"{path}/"))


def _port(host: str) -> str:
    return host.rpartition("]")[2].partition(":")[2]
