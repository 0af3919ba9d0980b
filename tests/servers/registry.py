"""A real OCI registry: Debian's docker-registry. Only the server that hands out its tokens is a stand-in."""

import base64
import gzip
import hashlib
import io
import json
import socket
import subprocess
import tarfile
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Self
from urllib.parse import parse_qs, urlsplit

import requests
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import padding, rsa
from cryptography.hazmat.primitives.serialization import Encoding

from e2e.cluster.shell import cached, wait_until
from e2e.cluster.toolchain import unpack_debian_package
from tests.servers.base import Reply, Request, Server

USER, PASSWORD = "reader", "sesame-street"
_HTPASSWD = f"{USER}:$2b$04$l9H7tUN4rbVKX5bKqAcpEeRDlfMEbMDdb9Nrej9c/hs0FyrYNY56O"
_LOGIN = f"Basic {base64.b64encode(f'{USER}:{PASSWORD}'.encode()).decode()}"
_OCI = "application/vnd.oci.image"
_TITLE = "org.opencontainers.image.title"


def registry_binary() -> Path:
    """Unpacks it on first use, so call this before entering a network namespace with no way out."""
    return cached("registry", "debian", partial(unpack_debian_package, "docker-registry")) / "usr/bin/docker-registry"


def docker_config(place: str, password: str = PASSWORD) -> str:
    """Returns a pull Secret's content, as `kubectl create secret docker-registry` writes it."""
    auth = base64.b64encode(f"{USER}:{password}".encode()).decode()
    return json.dumps({"auths": {place: {"username": USER, "password": password, "auth": auth}}})


def tar(*members: tuple[str, bytes] | tarfile.TarInfo) -> bytes:
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for member in members:
            if isinstance(member, tarfile.TarInfo):
                archive.addfile(member)
            else:
                (info := tarfile.TarInfo(member[0])).size = len(member[1])
                archive.addfile(info, io.BytesIO(member[1]))
    return buffer.getvalue()


class TokenServer(Server):
    """Gives the user all, and anyone a pull from `public/`."""

    def __init__(self, host: str) -> None:
        super().__init__(host)
        self._key = rsa.generate_private_key(65537, 2048)
        name, now = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "tokens")]), datetime.now(UTC)
        self.certificate = x509.CertificateBuilder(
            name, name, self._key.public_key(), 1, now - timedelta(1), now + timedelta(1)
        ).sign(self._key, hashes.SHA256())

    def answer(self, request: Request) -> Reply:
        if (login := request.headers["Authorization"]) not in (None, _LOGIN):
            return Reply(401)
        query = parse_qs(urlsplit(request.target).query)
        _, repository, actions = query["scope"][0].split(":")
        granted = actions.split(",") if login else ["pull"] if repository.startswith("public/") else []
        return Reply(200, json.dumps({"token": self.token(repository, granted, query["service"][0])}).encode())

    def token(self, repository: str, actions: list[str], service: str = "registry") -> str:
        chain = [base64.b64encode(self.certificate.public_bytes(Encoding.DER)).decode()]
        access = [{"type": "repository", "name": repository, "actions": actions}]
        claims = {"iss": "tokens", "aud": service, "exp": int(time.time()) + 300, "access": access}
        signed = b".".join(_encoded(json.dumps(part).encode()) for part in ({"alg": "RS256", "x5c": chain}, claims))
        return b".".join([signed, _encoded(self._key.sign(signed, padding.PKCS1v15(), hashes.SHA256()))]).decode()


def _encoded(content: bytes) -> bytes:
    return base64.urlsafe_b64encode(content).rstrip(b"=")


class RegistryServer:
    """A plain HTTP registry that asks for a password, or with `tokens` for a token. Each push returns a descriptor."""

    def __init__(self, host: str = "127.0.0.1", *, port: int = 0, tokens: bool = False) -> None:
        self.host, self.port = host, port
        self.tokens = TokenServer(host) if tokens else None
        self._session = requests.Session()
        self._session.trust_env = False

    @property
    def address(self) -> str:
        return f"{self.host}:{self.port}"

    def push_image(self, name: str, *layers: bytes, on_top: Mapping[str, bytes] = {}) -> dict:
        """Pushes tar layers, the lowest first. `on_top` adds files as olot does: a plain tar each, with a title."""
        added = [
            (tar((f"models/{path}", content)), f"{_OCI}.layer.v1.tar", {_TITLE: path.rpartition("/")[2]})
            for path, content in on_top.items()
        ]
        rootfs = {"type": "layers", "diff_ids": [_digest(layer) for layer in (*layers, *(blob[0] for blob in added))]}
        config = json.dumps({"architecture": "amd64", "os": "linux", "rootfs": rootfs}).encode()
        blobs = [(gzip.compress(layer, 1), f"{_OCI}.layer.v1.tar+gzip", {}) for layer in layers]
        return self.push(name, blobs + added, (config, f"{_OCI}.config.v1+json"))

    def push_artifact(self, name: str, files: Mapping[str, bytes]) -> dict:
        """Pushes files as `oras push` does."""
        return self.push(name, [(content, f"{_OCI}.layer.v1.tar", {_TITLE: path}) for path, content in files.items()])

    def push(
        self,
        name: str,
        layers: Sequence[tuple[bytes, str, Mapping[str, str]]],
        config: tuple[bytes, str] = (b"{}", "application/vnd.oci.empty.v1+json"),
    ) -> dict:
        repository = name.partition(":")[0]
        described = [self._blob(repository, content, kind) | {"annotations": notes} for content, kind, notes in layers]
        return self._manifest(name, "manifest", config=self._blob(repository, *config), layers=described)

    def push_index(self, name: str, platforms: Mapping[str, dict]) -> dict:
        manifests = [
            manifest | {"platform": dict(zip(("os", "architecture"), platform.split("/"), strict=True))}
            for platform, manifest in platforms.items()
        ]
        return self._manifest(name, "index", manifests=manifests)

    def get(self, path: str, accept: str) -> requests.Response:
        headers = {"Authorization": _LOGIN, "Accept": accept}
        return self._session.get(f"http://{self.address}{path}", headers=headers, timeout=60)

    def blob_file(self, digest: str) -> Path:
        name = digest.removeprefix("sha256:")
        return self._home / "docker/registry/v2/blobs/sha256" / name[:2] / name / "data"

    def _blob(self, repository: str, content: bytes, kind: str) -> dict:
        place = self._send("POST", repository, f"http://{self.address}/v2/{repository}/blobs/uploads/")
        self._send("PUT", repository, f"{place.headers['Location']}&digest={_digest(content)}", content)
        return {"mediaType": kind, "digest": _digest(content), "size": len(content)}

    def _manifest(self, name: str, kind: str, **fields: object) -> dict:
        (repository, tag), media_type = name.split(":"), f"{_OCI}.{kind}.v1+json"
        content = json.dumps({"schemaVersion": 2, "mediaType": media_type, **fields}).encode()
        self._send("PUT", repository, f"http://{self.address}/v2/{repository}/manifests/{tag}", content, media_type)
        return {"mediaType": media_type, "digest": _digest(content), "size": len(content)}

    def _send(self, method: str, repository: str, url: str, body: bytes = b"", kind: str = "") -> requests.Response:
        login = f"Bearer {self.tokens.token(repository, ['pull', 'push'])}" if self.tokens else _LOGIN
        headers = {"Authorization": login, "Content-Type": kind or "application/octet-stream"}
        reply = self._session.request(method, url, data=body, headers=headers, timeout=60)
        assert reply.ok, reply.text
        return reply

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="registry-")))
            if self.tokens:
                stack.enter_context(self.tokens)
            # The token server listens first, or it could be given the port that the probe has just released.
            with socket.create_server((self.host, self.port)) as probe:
                self.port = probe.getsockname()[1]
            process = stack.enter_context(self._start())
            stack.callback(process.kill)
            wait_until("the registry", lambda: process.poll() is not None or self._ready(), timeout=60)
            if process.poll() is not None:
                raise RuntimeError(f"the registry exited:\n{(self._home / 'log').read_text()}")
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def _start(self) -> subprocess.Popen[bytes]:
        trusted = self._home / "trusted"
        if self.tokens:
            trusted.write_bytes(self.tokens.certificate.public_bytes(Encoding.PEM))
            issuer = {"realm": f"{self.tokens.url}/token", "service": "registry", "issuer": "tokens"}
            auth = {"token": issuer | {"rootcertbundle": str(trusted)}}
        else:
            trusted.write_text(_HTPASSWD)
            auth = {"htpasswd": {"realm": "tests", "path": str(trusted)}}
        storage = {"filesystem": {"rootdirectory": str(self._home)}}
        config = {"version": "0.1", "storage": storage, "http": {"addr": self.address}, "auth": auth}
        (self._home / "config.yml").write_text(json.dumps(config))
        with (self._home / "log").open("w") as log:
            command = [registry_binary(), "serve", self._home / "config.yml"]
            return subprocess.Popen(command, env={}, stdout=log, stderr=log)

    def _ready(self) -> bool:
        with suppress(OSError), socket.create_connection((self.host, self.port), 5):
            return True
        return False


def _digest(content: bytes) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest()}"
