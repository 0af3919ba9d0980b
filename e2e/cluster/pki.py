"""One certificate authority, and the kubeconfigs that it signs."""

import base64
import json
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from e2e.cluster import toolchain
from e2e.cluster.shell import run


@dataclass(frozen=True)
class KeyPair:
    certificate: Path
    key: Path


@dataclass(frozen=True)
class Authority:
    directory: Path

    def pair(self, name: str) -> KeyPair:
        return KeyPair(self.directory / f"{name}.crt", self.directory / f"{name}.key")

    def create(self) -> KeyPair:
        self.directory.mkdir(mode=0o700, parents=True)
        return self._certify("ca", "/CN=e2e-ca", "-addext", "keyUsage=keyCertSign,digitalSignature")

    def issue(self, name: str, subject: str, alternative_names: Sequence[str] = ()) -> KeyPair:
        ca = self.pair("ca")
        extensions = ["basicConstraints=CA:FALSE", "extendedKeyUsage=serverAuth,clientAuth"]
        if alternative_names:
            extensions.append(f"subjectAltName={','.join(alternative_names)}")
        return self._certify(
            *(name, subject, "-CA", ca.certificate, "-CAkey", ca.key),
            *("-set_serial", str(secrets.randbits(63))),
            *(word for extension in extensions for word in ("-addext", extension)),
        )

    def write_kubeconfig(self, path: Path, server: str, user: KeyPair) -> None:
        def data(file: Path) -> str:
            return base64.b64encode(file.read_bytes()).decode()

        cluster = {"server": server, "certificate-authority-data": data(self.pair("ca").certificate)}
        credentials = {"client-certificate-data": data(user.certificate), "client-key-data": data(user.key)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "e2e", "cluster": cluster}],
            "users": [{"name": "e2e", "user": credentials}],
            "contexts": [{"name": "e2e", "context": {"cluster": "e2e", "user": "e2e"}}],
            "current-context": "e2e",
        }
        path.touch(0o600)
        path.write_text(json.dumps(config))

    def _certify(self, name: str, subject: str, *options: str | Path) -> KeyPair:
        pair = self.pair(name)
        run(
            *(toolchain.binary("openssl"), "req", "-x509", "-nodes", "-days", "365", "-subj", subject),
            *("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"),
            *("-keyout", pair.key, "-out", pair.certificate, *options),
        )
        return pair
