"""A web server over a directory."""

from pathlib import Path

from tests.servers.authority import PrivateAuthority
from tests.servers.base import Reply, Request, Server, ranged


class FileServer(Server):
    def __init__(
        self,
        directory: Path,
        host: str = "127.0.0.1",
        *,
        port: int = 0,
        tls: PrivateAuthority | None = None,
        token: str | None = None,
    ) -> None:
        super().__init__(host, port=port, tls=tls)
        self.directory, self.token = directory, token

    def answer(self, request: Request) -> Reply:
        if self.token and request.headers["Authorization"] != f"Bearer {self.token}":
            return Reply(401)
        file = self.directory / request.path.lstrip("/")
        return Reply(200, file) if ".." not in request.path.split("/") and file.is_file() else Reply(404)


class RangeServer(FileServer):
    """A file server that honours ranges. It reads each file whole, so it suits small ones."""

    def answer(self, request: Request) -> Reply:
        reply = super().answer(request)
        return ranged(request, reply.body.read_bytes()) if isinstance(reply.body, Path) else reply
