"""Logs in to ECR, Artifact Registry or ACR with the pod's identity. The login is made on demand, and never stored."""

import importlib
import re
import threading
from dataclasses import dataclass

from enginefleet.api.source import registries
from enginefleet.source.base import FetchContext
from enginefleet.source.network.origins import host_of, is_same_origin


@dataclass(frozen=True)
class _Cloud:
    name: str
    hosts: re.Pattern[str]
    module: str
    """The name of its module in `source.identity`, which is imported late because the libraries load slowly."""


_CLOUDS = (
    _Cloud("AWS", registries.ECR, "aws"),
    _Cloud("Google Cloud", registries.ARTIFACT_REGISTRY, "google"),
    _Cloud("Azure", registries.ACR, "azure"),
)


class CloudLogin:
    """The pod's identity at one cloud's registry."""

    def __init__(self, cloud: _Cloud, host: re.Match[str], context: FetchContext) -> None:
        self._cloud, self._host, self._context = cloud, host, context
        self._lock = threading.Lock()
        self.failure_hint = ""
        """The outcome of the last login, for the end of a refusal's message."""

    @classmethod
    def of(cls, registry: str, context: FetchContext) -> "CloudLogin | None":
        """Returns the login for a registry, or None if the registry belongs to no known cloud."""
        host = registry.removesuffix(":443")
        return next((cls(cloud, found, context) for cloud in _CLOUDS if (found := cloud.hosts.fullmatch(host))), None)

    def authorization_for(self, url: str) -> str | None:
        """Returns the Authorization header for a URL.

        Returns None if the pod has no identity, or if the URL is not an HTTPS URL of one of this cloud's registries.
        """
        host, name = host_of(url) or "", self._cloud.name
        if not (is_same_origin(f"https://{host}", url) and self._is_own(host)):
            self.failure_hint = f", and the pod's {name} identity is not for {url}"
            return None
        with self._lock:  # all parts of a download are refused at once, and each would load a client
            identity = importlib.import_module(f"enginefleet.source.identity.{self._cloud.module}")
            login: str | None = identity.registry_login(self._host, self._context)
        if login:
            self.failure_hint = f", and the pod's {name} identity may not pull it"
        else:
            self.failure_hint = f", and the pod has no {name} identity (serviceAccountName)"
        return login

    def _is_own(self, host: str) -> bool:
        found = self._cloud.hosts.fullmatch(host)
        return found is not None and found.groupdict() == self._host.groupdict()  # such as the same national cloud
