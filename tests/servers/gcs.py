"""A stand-in for Google Cloud Storage's JSON API and its token server. Its `url` is GCS_ENDPOINT."""

import base64
import json
import re
from urllib.parse import parse_qs, urlsplit

import google_crc32c
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from tests.servers.authority import PrivateAuthority
from tests.servers.base import Reply, Request, Server

_OBJECT = re.compile(r"(?:/download)?/storage/v1/b/([^/]+)/o/(.+)")


class GcsServer(Server):
    """With a token it is private, and hands that token to whoever asks: signatures are not checked."""

    def __init__(
        self,
        host: str = "127.0.0.1",
        *,
        port: int = 0,
        tls: PrivateAuthority | None = None,
        token: str | None = None,
    ) -> None:
        super().__init__(host, port=port, tls=tls)
        self.token = token
        self._generations: dict[tuple[str, ...], dict[str, bytes]] = {}

    def put(self, bucket: str, name: str, content: bytes) -> str:
        generations = self._generations.setdefault((bucket, name), {})
        generations[generation := str(len(generations) + 1)] = content
        return generation

    def service_account_key(self) -> str:
        key = rsa.generate_private_key(65537, 2048)
        return json.dumps(
            {
                "type": "service_account",
                "project_id": "tests",
                "client_email": "reader@tests.invalid",
                "private_key": key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()).decode(),
                "token_uri": f"{self.url}/token",
            }
        )

    def answer(self, request: Request) -> Reply:
        if request.path == "/token":
            return _json({"access_token": self.token, "expires_in": 3600})
        if self.token and request.headers["Authorization"] != f"Bearer {self.token}":
            return Reply(401)
        route = _OBJECT.fullmatch(request.path)
        generations = self._generations.get(route.groups(), {}) if route else {}
        query = parse_qs(urlsplit(request.target).query)
        generation = query.get("generation", [str(len(generations))])[0]
        if not route or (content := generations.get(generation)) is None:
            return Reply(404)
        if query.get("alt") != ["media"]:
            return _json({"name": route[2], "generation": generation, "size": str(len(content))})
        checksum = base64.b64encode(google_crc32c.Checksum(content).digest()).decode()
        return Reply(200, content, {"X-Goog-Generation": generation, "X-Goog-Hash": f"crc32c={checksum}"})


def _json(value: object) -> Reply:
    return Reply(200, json.dumps(value).encode(), {"Content-Type": "application/json"})
