"""The agent's own record of each published revision, which is stored beside the directory that pods mount."""

import hashlib
import io
import shutil
import stat
import zipfile
from contextlib import suppress
from datetime import datetime
from pathlib import Path, PurePosixPath
from typing import Self

from pydantic import ValidationError

from enginefleet.agent.cache.disk import NOT_FOUND_ERRORS, list_directory
from enginefleet.agent.cache.untrusted import TamperedError, names_in, open_beneath, read_file
from enginefleet.api.schema import Schema
from enginefleet.api.spec.sizes import check_size
from enginefleet.diagnosis import Failure
from enginefleet.engine.task import VerificationResult
from enginefleet.serving.command import REPOSITORY_DIRECTORY
from enginefleet.serving.launcher import LAUNCHER_FILE

ENGINES_DIRECTORY, MANIFEST_FILE = "engines", "manifest.json"
_SUFFIX = ".json"  # a revision's name ends in a hash
_MAX_CLASSES, _MAX_MANIFEST_BYTES, _MAX_LAUNCHER_BYTES = 16, 32 << 20, 1 << 20


class EngineManifest(Schema):
    """The description of one verified engine of one revision. The launcher reads the copy in the engine's directory."""

    format: int = 1
    revision: str
    gpu_class: str
    sm: int
    gpu_count: int
    tensorrt_version: str | None
    driver_version: str
    verified_gpus: list[str]
    checksums: dict[str, str]
    """The SHA-256 of each file except the repository's generated texts, by path from the manifest's directory."""
    plugins: list[str] = []
    owner: str
    source_key: str
    engine_key: str
    origin: str
    build_seconds: float
    verified: VerificationResult
    verified_at: datetime


class FileRecord(Schema):
    size: int
    sha256: str

    @classmethod
    def of(cls, content: bytes) -> Self:
        return cls(size=len(content), sha256=hashlib.sha256(content).hexdigest())


class EngineRecord(Schema):
    manifest: EngineManifest
    files: dict[str, FileRecord]
    """Every file in the engine's directory, by relative path."""

    @classmethod
    def of(cls, manifest: EngineManifest, manifest_text: bytes, directory: Path) -> Self:
        """Builds the record from the manifest. Only the files' sizes are read from the directory."""
        texts = manifest.verified.repository.texts
        files = {f"{REPOSITORY_DIRECTORY}/{name}": FileRecord.of(text.encode()) for name, text in texts.items()}
        for name, checksum in manifest.checksums.items():
            with open_beneath(directory, name, stat.S_IFREG) as path:
                files[name] = FileRecord(size=path.stat().st_size, sha256=checksum)
        files[MANIFEST_FILE] = FileRecord.of(manifest_text)
        return cls(manifest=manifest, files={str(PurePosixPath(name)): file for name, file in files.items()})


class RevisionRecord(Schema):
    format: int = 1
    launcher: FileRecord | None = None
    engines: dict[str, EngineRecord] = {}
    """The revision's engines, by GPU class."""


def record_path(revisions: Path, revision: str) -> Path:
    return revisions / f"{revision}{_SUFFIX}"


def revisions_in(revisions: Path) -> set[str]:
    return {path.name.removesuffix(_SUFFIX) for path in list_directory(revisions)}


def manifests_in(revisions: Path) -> list[EngineManifest]:
    records = (read_record(revisions, revision) for revision in sorted(revisions_in(revisions)))
    return [engine.manifest for record in records for engine in record.engines.values()]


def read_record(revisions: Path, revision: str) -> RevisionRecord:
    """Reads a revision's record, or derives one from its directory.

    A record is written before its directory and removed after it, so only an earlier release's directory has none.
    """
    try:
        return RevisionRecord.model_validate_json(record_path(revisions, revision).read_bytes())
    except ValidationError:  # treated as empty, so that the engines are verified again
        return RevisionRecord()
    except NOT_FOUND_ERRORS:
        return _adopt(revisions / revision)


def _adopt(volume: Path) -> RevisionRecord:
    """Derives a record from an untrusted directory, within size limits, and only for the directory's own revision."""
    engines = {}
    with suppress(TamperedError), open_beneath(volume, ENGINES_DIRECTORY, stat.S_IFDIR) as directory:
        launcher = read_file(volume, LAUNCHER_FILE, _MAX_LAUNCHER_BYTES)
        for gpu_class in sorted(names_in(directory, _MAX_CLASSES)):
            with (
                suppress(TamperedError, ValueError, Failure),
                open_beneath(directory, gpu_class, stat.S_IFDIR) as engine,
            ):
                engines[gpu_class] = _adopt_engine(engine, volume.name, gpu_class)
        return RevisionRecord(
            launcher=FileRecord.of(launcher) if zipfile.is_zipfile(io.BytesIO(launcher)) else None, engines=engines
        )
    return RevisionRecord()


def _adopt_engine(directory: Path, revision: str, gpu_class: str) -> EngineRecord:
    text = read_file(directory, MANIFEST_FILE, _MAX_MANIFEST_BYTES)
    manifest = EngineManifest.model_validate_json(text)
    check_size("the interface", manifest.verified.interface)
    check_size("the figures", manifest.verified.measurements)
    record = EngineRecord.of(manifest, text, directory)
    if (
        (manifest.revision, manifest.gpu_class) != (revision, gpu_class)
        or manifest.origin not in ("Compiled", "Cache", "Peer", "Store")
        or sum(file.size for file in record.files.values()) > shutil.disk_usage(directory).total
    ):
        raise TamperedError(gpu_class)
    return EngineRecord.model_validate_json(record.model_dump_json())  # refuses what JSON cannot hold, such as NaN
