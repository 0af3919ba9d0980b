"""Finds a registry's logins in image pull Secrets, by the kubelet's rules."""

import base64
import json
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from enginefleet.diagnosis import Failure, Reason
from enginefleet.source.network.authorization import basic_authorization
from enginefleet.source.registry.reference import DOCKER_HUB, ImageReference

_DOCKER_HUB_NAMES = ("index.docker.io", "registry-1.docker.io")


def logins_for(reference: ImageReference, directories: Iterable[str]) -> list[str]:
    """Returns the Authorization header of each login that matches the image, the most specific first."""
    files = (Path(directory, name) for directory in directories for name in (".dockerconfigjson", ".dockercfg"))
    found = [entry for file in files if file.is_file() for entry in _entries(file) if _covers(entry[0], reference)]
    return list(dict.fromkeys(login for _, login in sorted(found, key=lambda entry: -len(entry[0]))))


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
    """Whether a login's key matches the image.

    A glob matches one label of the host and never a port. A path matches the repositories below it.
    """
    host, _, path = place.rstrip("/").partition("/")
    patterns = (DOCKER_HUB if host in _DOCKER_HUB_NAMES else host).replace("[", "[[]").split(".")
    labels = reference.registry.split(".")
    same_host = len(labels) == len(patterns) and all(map(fnmatchcase, labels, patterns))
    same_port = _port(host) == _port(reference.registry)
    return same_host and same_port and (path in ("", "v1", "v2") or f"{reference.repository}/".startswith(f"{path}/"))


def _port(host: str) -> str:
    return host.rpartition("]")[2].partition(":")[2]
