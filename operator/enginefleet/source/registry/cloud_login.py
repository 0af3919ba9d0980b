"""A login for ECR, Artifact Registry or ACR, from the pod's identity. It is made on demand, and never written down."""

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
    """In `identity`, and imported late: the libraries take long to load."""


_CLOUDS = (
    _Cloud("AWS", registries.ECR, "aws"),
    _Cloud("Google Cloud", registries.ARTIFACT_REGISTRY, "google"),
    _Cloud("Azure", registries.ACR, "azure"),
)


class CloudLogin:
    def __init__(self, cloud: _Cloud, host: re.Match[str], context: FetchContext) -> None:
        self._cloud, self._host, self._context = cloud, host, context
        self._lock = threading.Lock()
        self.finding = ""
        """What came of the last try, to end the message of a refusal."""

    @classmethod
    def of(cls, registry: str, context: FetchContext) -> "CloudLogin | None":
        host = registry.removesuffix(":443")
        return next((cls(cloud, found, context) for cloud in _CLOUDS if (found := cloud.hosts.fullmatch(host))), None)

    def authorization_for(self, url: str) -> str | None:
        """None where the pod has no identity, or the URL is not under TLS at one of this cloud's registries."""
        host, name = host_of(url) or "", self._cloud.name
        if not (is_same_origin(f"https://{host}", url) and self._is_own(host)):
            self.finding = f", and the pod's {name} identity is not for {url}"
            return None
        with self._lock:  # all parts of a download are refused at once, and each would load a client
            identity = importlib.import_module(f"enginefleet.source.identity.{self._cloud.module}")
            login: str | None = identity.registry_login(self._host, self._context)
        if login:
            self.finding = f", and the pod's {name} identity may not pull it"
        else:
            self.finding = f", and the pod has no {name} identity (serviceAccountName)"
        return login

    def _is_own(self, host: str) -> bool:
        found = self._cloud.hosts.fullmatch(host)
        return found is not None and found.groupdict() == self._host.groupdict()  # such as the same national cloud
