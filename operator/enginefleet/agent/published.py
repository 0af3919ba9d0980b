"""The revision directories that pods mount."""

import io
import os
import shutil
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from importlib import resources
from pathlib import Path, PurePosixPath

from pydantic import ValidationError

from enginefleet.agent.disk import ABSENT, Scratch, listing
from enginefleet.api.network import Measurements
from enginefleet.api.runtime import Plugin
from enginefleet.api.schema import Schema
from enginefleet.engine.repository import Repository
from enginefleet.engine.task import Verified
from enginefleet.serving.command import REPOSITORY_DIRECTORY
from enginefleet.serving.launcher import LAUNCHER_FILE
from enginefleet.transfer.tree import file_digest

REVISIONS_DIRECTORY = "revisions"
_MANIFEST_FILE = "manifest.json"


class EngineManifest(Schema):
    """One verified engine of one revision. The launcher reads this too."""

    format: int = 1
    revision: str
    gpu_class: str
    sm: int
    gpu_count: int
    tensorrt_version: str | None
    driver_version: str
    verified_gpus: list[str]
    checksums: dict[str, str]
    """By path from the manifest's directory, for each file that is not one of the repository's texts."""
    plugins: list[str] = []
    owner: str
    source_key: str
    engine_key: str
    origin: str
    build_seconds: float
    verified: Verified
    verified_at: datetime


def checksums(repository: Repository, engine: Mapping[str, str], source: Mapping[str, str]) -> dict[str, str]:
    """From the digests of the engine's and the source's files."""
    origins = ((engine, repository.engine_files), (source, repository.source_files))
    return {
        f"{REPOSITORY_DIRECTORY}/{name}": digests[str(PurePosixPath(original))]
        for digests, files in origins
        for name, original in files.items()
    }


def manifests_in(revisions: Path) -> list[EngineManifest]:
    found = []
    for engine in (engine for revision in listing(revisions) for engine in listing(revision / "engines")):
        with suppress(*ABSENT, ValidationError):  # as good as absent, so it is built again
            found.append(EngineManifest.model_validate_json((engine / _MANIFEST_FILE).read_bytes()))
    return found


class Published:
    def __init__(self, directory: Path, scratch: Scratch) -> None:
        self._directory, self._scratch = directory, scratch
        self._found_whole: dict[Path, tuple[object, ...]] = {}

    def revisions(self) -> set[str]:
        return {path.name for path in listing(self._directory)}

    def manifests(self) -> list[EngineManifest]:
        return manifests_in(self._directory)

    def publish(self, manifest: EngineManifest, engine: Path, source: Path, plugins: list[Plugin]) -> None:
        target = self._engine_directory(manifest)
        self._directory.mkdir(0o700, exist_ok=True)  # the kubelet mounts what is inside; nobody walks in
        target.parent.mkdir(parents=True, exist_ok=True)
        with self._scratch.directory() as staged:
            _write_launcher(staged / LAUNCHER_FILE)
            (staged / LAUNCHER_FILE).replace(self._directory / manifest.revision / LAUNCHER_FILE)
            manifest.verified.repository.write(staged / REPOSITORY_DIRECTORY, engine, source, Path.hardlink_to)
            for name in manifest.verified.repository.executables:
                (staged / REPOSITORY_DIRECTORY / name).chmod(0o755)
            for plugin, name in zip(plugins, manifest.plugins, strict=True):
                shutil.copyfile(plugin.path, staged / name)
            (staged / _MANIFEST_FILE).write_text(manifest.model_dump_json(by_alias=True, indent=2))
            self._scratch.install(staged, target)

    def amend(self, key: tuple[str, str], measurements: Measurements) -> None:
        """By revision and class. A launcher reads either the old manifest or the new one."""
        for manifest in self.manifests():
            if (manifest.revision, manifest.gpu_class) == key:
                amended = manifest.replace(verified=manifest.verified.replace(measurements=measurements))
                with self._scratch.directory() as staged:
                    with (staged / _MANIFEST_FILE).open("w") as draft:
                        print(amended.model_dump_json(by_alias=True, indent=2), file=draft, flush=True)
                        os.fsync(draft.fileno())
                    (staged / _MANIFEST_FILE).replace(self._engine_directory(manifest) / _MANIFEST_FILE)

    def vouch_for(self, manifest: EngineManifest, engine: Path, source: Path, recheck: str) -> None:
        """The job has just hashed these files, so `is_whole` need not."""
        directory, repository = self._engine_directory(manifest) / REPOSITORY_DIRECTORY, manifest.verified.repository
        for origin, files in ((engine, repository.engine_files), (source, repository.source_files)):
            for name, original in files.items():
                self._found_whole[directory / name] = _looks(origin / original, recheck)

    def is_whole(self, manifest: EngineManifest, recheck: str) -> bool:
        directory = self._engine_directory(manifest)
        repository, texts = directory / REPOSITORY_DIRECTORY, manifest.verified.repository.texts
        try:
            return (
                zipfile.is_zipfile(io.BytesIO((self._directory / manifest.revision / LAUNCHER_FILE).read_bytes()))
                and all((repository / name).read_bytes() == text.encode() for name, text in texts.items())
                and all(self._matches(directory / name, known, recheck) for name, known in manifest.checksums.items())
            )
        except ABSENT:
            return False

    def _matches(self, path: Path, checksum: str, recheck: str) -> bool:
        """Hashes a file only the first time, when it looks touched, or when `recheck` is new."""
        looks = _looks(path, recheck)
        if self._found_whole.get(path) != looks and file_digest(path) != checksum:
            return False
        self._found_whole[path] = looks
        return True

    def withdraw(self, manifest: EngineManifest) -> None:
        self._scratch.remove(self._engine_directory(manifest))

    def remove(self, revision: str) -> None:
        directory = self._directory / revision
        self._scratch.remove(directory)
        for path in [path for path in list(self._found_whole) if directory in path.parents]:
            del self._found_whole[path]

    def _engine_directory(self, manifest: EngineManifest) -> Path:
        return self._directory / manifest.revision / "engines" / manifest.gpu_class


def _looks(path: Path, recheck: str) -> tuple[object, ...]:
    return recheck, (found := path.stat()).st_ino, found.st_size, found.st_mtime_ns


def _write_launcher(path: Path) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("__main__.py", "from enginefleet.serving.launcher import main\n\nmain()\n")
        archive.writestr("enginefleet/__init__.py", "")
        for source in resources.files("enginefleet.serving").iterdir():
            if source.name.endswith(".py"):
                archive.writestr(f"enginefleet/serving/{source.name}", source.read_bytes())
