"""Checks every request and every connection of a download against the policy, whichever library makes it."""

import socket
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from urllib3.util import Url, parse_url

from enginefleet.api.source.fetch import SourcePolicy
from enginefleet.source.network.policy import check_address, check_host


@dataclass(frozen=True)
class NetworkGuard:
    """Checks the URLs that it is given, and through an audit hook, each connection that is made while `watching`."""

    policy: SourcePolicy
    administrator_proxies: tuple[str, ...] = ()
    """The administrator's proxies, which may have local addresses, as a proxy on the node does."""
    tenant_proxies: tuple[str, ...] = ()

    @property
    def has_proxies(self) -> bool:
        return bool(self.administrator_proxies or self.tenant_proxies)

    def check_url(self, url: str) -> None:
        if _active.get() is not self:
            raise RuntimeError("a request from a thread whose connections are not watched")
        parsed = parse_url(url)
        check_host(self.policy, _host(parsed))
        # A proxy makes the connection out of our sight, so look the name up here as well.
        if self.has_proxies and not self.policy.allow_local_addresses:
            for address, _ in _resolve(parsed):
                check_address(self.policy, address)

    def check_connection(self, address: str, port: int) -> None:
        if not any((address, port) in _resolve(parse_url(proxy)) for proxy in self.administrator_proxies):
            check_address(self.policy, address)

    @contextmanager
    def watching(self) -> Iterator[None]:
        with _activated(self):
            for proxy in self.tenant_proxies:  # Now, as the unguarded credential lookups use them too.
                self.check_url(proxy)
            yield


_active: ContextVar[NetworkGuard | None] = ContextVar("guard", default=None)


def unguarded() -> AbstractContextManager[None]:
    """Suspends the guard for the cloud libraries' credential lookups, which go to link-local addresses by design."""
    return _activated(None)


@contextmanager
def _activated(guard: NetworkGuard | None) -> Iterator[None]:
    token = _active.set(guard)
    try:
        yield
    finally:
        _active.reset(token)


def _host(url: Url) -> str:
    return (url.host or "").strip("[]")


def _resolve(url: Url) -> set[tuple[str, int]]:
    port = url.port or (443 if url.scheme == "https" else 80)
    try:
        return {(str(found[4][0]), port) for found in socket.getaddrinfo(_host(url), port)}
    except socket.gaierror:
        return set()  # Behind a proxy, outside names often do not resolve.


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "socket.connect" and (guard := _active.get()):
        connection, address = arguments
        if connection.family in (socket.AF_INET, socket.AF_INET6):
            guard.check_connection(*address[:2])


# The interpreter reports the very address that it is about to connect to, so a name that resolves
# differently the second time gains nothing.
sys.addaudithook(_audit)
