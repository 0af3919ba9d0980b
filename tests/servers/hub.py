"""A stand-in for the Hugging Face hub's download routes, over local files. Its `url` is HF_ENDPOINT."""

import hashlib
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, urlsplit

from enginefleet.transfer.tree import file_digest
from tests.servers.authority import PrivateAuthority
from tests.servers.base import Reply, Request, Server, ranged

_RESOLVE = re.compile(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)")
_API = re.compile(r"/api/models/([^/]+/[^/]+)/(?:revision|tree)/([^/]+)/?(.*)")


@dataclass
class _Repository:
    token: str | None = None
    gated: bool = False
    commits: dict[str, dict[str, str]] = field(default_factory=dict)
    revisions: dict[str, str] = field(default_factory=dict)


class HubServer(Server):
    def __init__(self, host: str = "127.0.0.1", *, port: int = 0, tls: PrivateAuthority | None = None) -> None:
        super().__init__(host, port=port, tls=tls)
        self._repositories: dict[str, _Repository] = {}
        self._blobs: dict[str, Path] = {}

    def publish(
        self,
        repo: str,
        directory: Path,
        revision: str = "main",
        *,
        token: str | None = None,
        gated: bool = False,
    ) -> str:
        """Point a revision at a directory's files, which are served in place, and return the commit.

        A token makes the repository private, or gated.
        """
        files = {}
        for path in sorted(filter(Path.is_file, directory.rglob("*"))):
            files[path.relative_to(directory).as_posix()] = digest = file_digest(path)
            self._blobs[digest] = path
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        repository = self._repositories.setdefault(repo, _Repository())
        repository.token, repository.gated = token, gated
        repository.commits[commit] = files
        repository.revisions[revision] = commit
        return commit

    def answer(self, request: Request) -> Reply:
        if blob := self._blobs.get(request.path.removeprefix("/blobs/")):
            is_plain = not (request.headers["Range"] or self.cut_after)
            return Reply(200, blob) if is_plain else ranged(request, blob.read_bytes())
        target = urlsplit(request.target).path
        if not (route := _RESOLVE.fullmatch(target) or _API.fullmatch(target)):
            return Reply(404)
        repo, revision, path = map(unquote, route.groups())
        repository = self._repositories.get(repo)
        if not repository or (repository.token and request.headers["Authorization"] != f"Bearer {repository.token}"):
            code = "GatedRepo" if repository and repository.gated else "RepoNotFound"
            return Reply(401, headers={"X-Error-Code": code})
        commit = repository.revisions.get(revision, revision)
        if commit not in repository.commits:
            return Reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        if route.re is _API:
            is_tree = target.split("/")[5] == "tree"
            return self._tree(repository.commits[commit], path) if is_tree else _json({"id": repo, "sha": commit})
        if not (digest := repository.commits[commit].get(path)):
            return Reply(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        # As the hub does for a large file: describe it, and redirect to its content.
        headers: dict[str, str | None] = {
            "X-Repo-Commit": commit,
            "X-Linked-Etag": f'"{digest}"',
            "X-Linked-Size": str(self._blobs[digest].stat().st_size),
            "Location": f"/blobs/{digest}",
        }
        return Reply(302, headers=headers)

    def _tree(self, files: dict[str, str], directory: str) -> Reply:
        entries = [
            {"type": "file", "path": path, "oid": digest[:40], "size": self._blobs[digest].stat().st_size}
            for path, digest in files.items()
            if not directory or path.startswith(f"{directory}/")
        ]
        folders = {str(Path(entry["path"]).parent) for entry in entries} - {directory, "."}
        entries += [{"type": "directory", "path": folder, "oid": "0" * 40, "size": 0} for folder in folders]
        return _json(entries) if entries else Reply(404, headers={"X-Error-Code": "EntryNotFound"})


def _json(value: object) -> Reply:
    return Reply(200, json.dumps(value).encode(), {"Content-Type": "application/json"})
