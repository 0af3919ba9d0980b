import os
import shutil
import socket
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import set_client_factory
from huggingface_hub.utils._http import default_client_factory

from enginefleet.api.source.fetch import FetchRequest, FetchResult, SourcePolicy
from enginefleet.diagnosis import Failure, Reason
from enginefleet.source.fetch import fetch
from enginefleet.source.files import partial_file, saver
from tests.servers.files import FileServer, RangeServer
from tests.servers.registry import RegistryServer
from tests.servers.s3 import S3Server

_PAUSING = (
    "botocore.endpoint",
    "google.api_core.retry.retry_unary",
    "huggingface_hub.utils._http",
)


class Pod:
    """The volumes of a source pod. Local addresses are allowed unless a test passes its own policy."""

    def __init__(self, root: Path) -> None:
        self.directory = root / "volume" / "model"
        self._secret = root / "secret"

    def request(self, uri: str, secret: Mapping[str, str | bytes] | None = None, **fields: object) -> FetchRequest:
        shutil.rmtree(self._secret, ignore_errors=True)
        self._secret.mkdir()
        for key, value in (secret or {}).items():
            (self._secret / key).write_bytes(value if isinstance(value, bytes) else f"{value}\n".encode())
        fields.setdefault("policy", SourcePolicy(allow_local_addresses=True))
        return FetchRequest(uri=uri, directory=str(self.directory), secret_directory=str(self._secret), **fields)

    def fetch(self, uri: str, secret: Mapping[str, str | bytes] | None = None, **fields: object) -> FetchResult:
        return fetch(self.request(uri, secret, **fields))

    def failure(self, uri: str, secret: Mapping[str, str | bytes] | None = None, **fields: object) -> Failure:
        with pytest.raises(Failure) as raised:
            self.fetch(uri, secret, **fields)
        assert self.files() == {}
        return raised.value

    def reason(self, uri: str, secret: Mapping[str, str | bytes] | None = None, **fields: object) -> Reason:
        return self.failure(uri, secret, **fields).reason

    def files(self) -> dict[str, bytes]:
        paths = filter(Path.is_file, self.directory.rglob("*"))
        return {path.relative_to(self.directory).as_posix(): path.read_bytes() for path in paths}


@pytest.fixture
def pod(tmp_path: Path) -> Pod:
    return Pod(tmp_path)


@pytest.fixture
def site(tmp_path: Path) -> Path:
    (tmp_path / "site").mkdir()
    return tmp_path / "site"


@pytest.fixture
def web(site: Path) -> Iterator[FileServer]:
    with FileServer(site) as server:
        yield server


@pytest.fixture
def ranges(site: Path) -> Iterator[RangeServer]:
    with RangeServer(site) as server:
        yield server


@pytest.fixture
def small_parts(monkeypatch: pytest.MonkeyPatch) -> int:
    monkeypatch.setattr(partial_file, "PART_BYTES", 256 << 10)
    monkeypatch.setattr("enginefleet.source.schemes.s3._PART_BYTES", 256 << 10)
    return 256 << 10


@pytest.fixture(scope="module")
def minio() -> Iterator[S3Server]:
    with S3Server() as server:
        yield server


@pytest.fixture(scope="module")
def registry() -> Iterator[RegistryServer]:
    with RegistryServer() as server:
        yield server


@pytest.fixture(autouse=True)
def _isolated(monkeypatch: pytest.MonkeyPatch, tmp_path: Path) -> Iterator[None]:
    """No credentials, proxies or metadata lookups of this machine, and no pauses between retries."""
    for name in list(os.environ):
        if name.upper().endswith("_PROXY") or name.startswith(
            ("AWS_", "AZURE_", "GCE_", "HF_", "GOOGLE_", "CLOUDSDK_")
        ):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    monkeypatch.setattr("google.auth.compute_engine._metadata.is_on_gce", lambda *_, **__: False)
    # Unlike a source pod, this process has imported the library before a fetch sets the variable.
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(saver, "sleep", lambda _: None)
    yield
    set_client_factory(default_client_factory)  # a fetch binds the library's global client to its own guard


@pytest.fixture(autouse=True)
def pauses(monkeypatch: pytest.MonkeyPatch) -> list[float]:
    """Records the pauses that the libraries would have made between their retries."""
    asked: list[float] = []
    clock = SimpleNamespace(**vars(time) | {"sleep": asked.append})
    for module in _PAUSING:
        monkeypatch.setattr(f"{module}.time", clock)
    return asked


@pytest.fixture(autouse=True)
def dns(monkeypatch: pytest.MonkeyPatch) -> dict[str, str]:
    """The only names that resolve, so that no test can reach beyond its own servers."""
    names = {"127.0.0.1": "127.0.0.1"}
    resolve = socket.getaddrinfo

    def getaddrinfo(host: str, *args: object, **kwargs: object) -> object:
        if host not in names:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return resolve(names[host], *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    return names
