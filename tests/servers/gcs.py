"""A stand-in for Google Cloud Storage's JSON API and its token server. Its `url` is GCS_ENDPOINT."""

import base64
import json
import re
from urllib.parse import parse_qs, urlsplit

import google_crc32c
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from tests.servers.authority import PrivateAuthority
from tests.servers.base import Reply, Request, Server, ranged

_OBJECT = re.compile(r"(?:/download)?/storage/v1/b/([^/]+)/o/(.+)")
_NO_PROJECT = "Bucket is a requester pays bucket but no user project provided."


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
        self.token, self.requester_pays = token, False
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
        query = parse_qs(urlsplit(request.target).query)
        if self.requester_pays and "userProject" not in query:
            return _json({"error": {"code": 400, "message": _NO_PROJECT}}, 400)
        if listed := re.fullmatch("/storage/v1/b/([^/]+)/o", request.path):
            return self._page(listed[1], query.get("prefix", [""])[0], int(query.get("pageToken", ["0"])[0]))
        route = _OBJECT.fullmatch(request.path)
        generations = self._generations.get(route.groups(), {}) if route else {}
        generation = query.get("generation", [str(len(generations))])[0]
        if not route or (content := generations.get(generation)) is None:
            return Reply(404)
        checksum = base64.b64encode(google_crc32c.Checksum(content).digest()).decode()
        if query.get("alt") != ["media"]:
            return _json({"name": route[2], "generation": generation, "size": str(len(content)), "crc32c": checksum})
        return ranged(request, content, {"X-Goog-Generation": generation, "X-Goog-Hash": f"crc32c={checksum}"})

    def _page(self, bucket: str, prefix: str, start: int) -> Reply:
        items = [
            {"name": name, "size": str(len(generations[str(len(generations))]))}
            for (owner, name), generations in sorted(self._generations.items())
            if owner == bucket and name.startswith(prefix)
        ]
        more = {"nextPageToken": str(start + 2)} if items[start + 2 :] else {}
        return _json({"items": items[start : start + 2], **more})


def _json(value: object, status: int = 200) -> Reply:
    return Reply(status, json.dumps(value).encode(), {"Content-Type": "application/json"})
