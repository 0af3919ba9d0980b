"""Publishes and checks the revision directories that pods mount.

Any pod of a model's namespace can mount one for writing. So they share no file with the cache, and the agent trusts
nothing in them: it only compares them with its own records, and repairs them.
"""

import io
import logging
import marshal
import shutil
import stat
import threading
import zipfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from importlib import resources
from importlib.util import MAGIC_NUMBER, source_hash
from pathlib import Path, PurePosixPath

from enginefleet.agent.cache.admissions import write_admissions
from enginefleet.agent.cache.disk import FULL_DISK_ERRNOS, Scratch, copy_file, flush_tree
from enginefleet.agent.cache.records import (
    ENGINES_DIRECTORY,
    MANIFEST_FILE,
    EngineManifest,
    EngineRecord,
    FileRecord,
    RevisionRecord,
    read_record,
    record_path,
    revisions_in,
)
from enginefleet.agent.cache.untrusted import TamperedError, digest_of, names_in, open_beneath
from enginefleet.api.gpunode import AdmittedPod
from enginefleet.api.interface import Measurements
from enginefleet.api.runtime import Plugin
from enginefleet.engine.triton.repository import Repository
from enginefleet.serving.admission import ADMISSION_FILE
from enginefleet.serving.command import REPOSITORY_DIRECTORY
from enginefleet.serving.launcher import LAUNCHER_FILE

logger = logging.getLogger(__name__)

REVISIONS_DIRECTORY = "revisions"
_MAX_REMOVALS_AT_ONCE = 1000


def checksums(repository: Repository, engine: Mapping[str, str], source: Mapping[str, str]) -> dict[str, str]:
    """Returns the checksums of a Triton repository's files, from the digests of the engine's and the source's."""
    origins = ((engine, repository.engine_files), (source, repository.source_files))
    return {
        f"{REPOSITORY_DIRECTORY}/{name}": digests[str(PurePosixPath(original))]
        for digests, files in origins
        for name, original in files.items()
    }


class PublishedRevisions:
    """The directory of published revisions, with the agent's record of each."""

    def __init__(self, directory: Path, scratch: Scratch) -> None:
        self._directory, self._scratch = directory, scratch
        self._verified_stats: dict[Path, tuple[object, ...]] = {}
        self._admitted: Sequence[AdmittedPod] | None = None
        self._lock = threading.Lock()  # a job publishes one class while the reconcile checks another

    def revisions(self) -> set[str]:
        return revisions_in(self._directory)

    def manifests(self) -> list[EngineManifest]:
        with self._lock:
            records = [self._record(revision) for revision in sorted(self.revisions())]
        return [engine.manifest for record in records for engine in record.engines.values()]

    def admit(self, pods: Sequence[AdmittedPod] | None) -> None:
        """Lets only these pods start, of the revisions that are published now or later. None lets every pod start."""
        with self._lock:
            self._admitted = pods
            for revision in self.revisions():
                if (self._directory / revision).is_dir():
                    self._update_admissions(self._directory / revision)

    def _update_admissions(self, volume: Path) -> None:
        if self._admitted is None:
            self._scratch.remove(volume / ADMISSION_FILE)
        else:
            write_admissions(volume, self._admitted, self._scratch)

    def publish(
        self,
        manifest: EngineManifest,
        engine: Path,
        source: Path,
        plugins: list[Plugin],
        copy: Callable[[Path, Path], None] = copy_file,
        recheck: str | None = None,
    ) -> None:
        """Assembles an engine's directory in scratch space, and moves it into place.

        Passing `recheck` says that the files have just been hashed, so `is_intact` need not hash their copies.
        """
        repository, text = manifest.verified.repository, manifest.model_dump_json(by_alias=True, indent=2).encode()
        with self._scratch.directory() as staged:
            repository.write(staged / REPOSITORY_DIRECTORY, engine, source, lambda target, origin: copy(origin, target))
            for name in repository.executables:
                (staged / REPOSITORY_DIRECTORY / name).chmod(0o755)
            for plugin, name in zip(plugins, manifest.plugins, strict=True):
                shutil.copyfile(plugin.path, staged / name)
            (staged / MANIFEST_FILE).write_bytes(text)
            record = EngineRecord.of(manifest, text, staged)
            hashed = {name: _stat_key(staged / name, recheck) for name in record.files} if recheck is not None else {}
            flush_tree(staged)  # this is the slow part, so it stays outside the lock
            with self._lock:
                self._install(staged, record)
                directory = self._directory / manifest.revision / ENGINES_DIRECTORY / manifest.gpu_class
                self._verified_stats |= {directory / name: stat_key for name, stat_key in hashed.items()}

    def _install(self, staged: Path, engine: EngineRecord) -> None:
        revision, gpu_class = engine.manifest.revision, engine.manifest.gpu_class
        volume = self._directory / revision
        self._directory.mkdir(0o700, exist_ok=True)  # the kubelet mounts what is inside; nobody walks in
        record = self._record(revision)
        self._save(revision, record)
        volume.mkdir(exist_ok=True)
        self._update_admissions(volume)
        if not self._has_launcher(volume, record, ""):
            record = record.replace(launcher=FileRecord.of(launcher := _launcher()))
            self._scratch.remove(volume / LAUNCHER_FILE)
            self._scratch.write(volume / LAUNCHER_FILE, launcher)
        if (volume / ENGINES_DIRECTORY).is_symlink() or not (volume / ENGINES_DIRECTORY).is_dir():
            self._scratch.remove(volume / ENGINES_DIRECTORY)
            (volume / ENGINES_DIRECTORY).mkdir()
        with open_beneath(volume, ENGINES_DIRECTORY, stat.S_IFDIR) as engines:
            self._scratch.install(staged, engines / gpu_class)
        self._save(revision, record.replace(engines=record.engines | {gpu_class: engine}))

    def update_measurements(self, key: tuple[str, str], measurements: Measurements) -> None:
        """Replaces an engine's measurements. Only the record changes, since the launcher reads none."""
        revision, gpu_class = key
        with self._lock:
            record = self._record(revision)
            if engine := record.engines.get(gpu_class):
                verified = engine.manifest.verified.replace(measurements=measurements)
                engine = engine.replace(manifest=engine.manifest.replace(verified=verified))
                self._save(revision, record.replace(engines=record.engines | {gpu_class: engine}))

    def is_intact(self, manifest: EngineManifest, recheck: str) -> bool:
        """Whether pods get the recorded files and no others. Unexpected files beside the engines are removed."""
        volume = self._directory / manifest.revision
        with self._lock, suppress(TamperedError):
            record = self._record(manifest.revision)
            self._remove_unexpected(volume, "", {LAUNCHER_FILE, ADMISSION_FILE, ENGINES_DIRECTORY})
            self._remove_unexpected(volume, ENGINES_DIRECTORY, set(record.engines))
            if (engine := record.engines.get(manifest.gpu_class)) and self._has_launcher(volume, record, recheck):
                return self._has_exactly(
                    volume, PurePosixPath(ENGINES_DIRECTORY, manifest.gpu_class), engine.files, recheck
                )
        return False

    def _remove_unexpected(self, volume: Path, inner: str, expected: set[str]) -> None:
        with open_beneath(volume, inner, stat.S_IFDIR) as directory:
            if unexpected := names_in(directory, _MAX_REMOVALS_AT_ONCE) - expected:
                logger.warning("%s: removing %r, which this agent did not publish", volume.name, sorted(unexpected)[:3])
            for name in unexpected:
                self._scratch.remove(directory / name)

    def _has_launcher(self, volume: Path, record: RevisionRecord, recheck: str) -> bool:
        with suppress(TamperedError):
            return bool(record.launcher and self._matches(volume, LAUNCHER_FILE, record.launcher, recheck))
        return False

    def _has_exactly(self, volume: Path, top: PurePosixPath, files: Mapping[str, FileRecord], recheck: str) -> bool:
        expected: dict[PurePosixPath, set[str]] = {}
        for name in map(PurePosixPath, files):
            for parent, child in zip(name.parents, reversed(name.parts), strict=True):
                expected.setdefault(parent, set()).add(child)
        for parent, names in expected.items():
            with open_beneath(volume, top / parent, stat.S_IFDIR) as directory:
                if names_in(directory, len(names) + 1) != names:
                    return False
        return all(self._matches(volume, f"{top}/{name}", file, recheck) for name, file in files.items())

    def _matches(self, volume: Path, name: str, file: FileRecord, recheck: str) -> bool:
        """Whether a file is the recorded one. It is hashed once, and again after a change or a new `recheck`."""
        with open_beneath(volume, name, stat.S_IFREG) as path:
            if self._verified_stats.get(volume / name) == (stat_key := _stat_key(path, recheck)):
                return True
            if path.stat().st_size != file.size or digest_of(path, file.size) != file.sha256:
                return False
        self._verified_stats[volume / name] = stat_key
        return True

    def withdraw(self, manifest: EngineManifest) -> None:
        """Removes one GPU class's engine from its revision."""
        volume = self._directory / manifest.revision
        with self._lock:
            record = self._record(manifest.revision)
            with suppress(TamperedError), open_beneath(volume, ENGINES_DIRECTORY, stat.S_IFDIR) as engines:
                self._scratch.remove(engines / manifest.gpu_class)
            others = {name: engine for name, engine in record.engines.items() if name != manifest.gpu_class}
            self._save_unless_full(manifest.revision, record.replace(engines=others))

    def remove(self, revision: str) -> None:
        volume = self._directory / revision
        with self._lock:
            self._scratch.remove(volume)
            self._scratch.remove(record_path(self._directory, revision))
            self._verified_stats = {
                path: stat_key for path, stat_key in self._verified_stats.items() if volume not in path.parents
            }

    def _record(self, revision: str) -> RevisionRecord:
        record = read_record(self._directory, revision)
        if not record_path(self._directory, revision).exists() and (self._directory / revision).exists():
            self._save_unless_full(
                revision, record
            )  # adopted from an earlier release, so its directory is read only once
        return record

    def _save(self, revision: str, record: RevisionRecord) -> None:
        self._scratch.write(record_path(self._directory, revision), record.model_dump_json(by_alias=True).encode())

    def _save_unless_full(self, revision: str, record: RevisionRecord) -> None:
        """Saves the record, but ignores a full disk: this reconcile must go on to make room, and the next saves it."""
        try:
            self._save(revision, record)
        except OSError as error:
            if error.errno not in FULL_DISK_ERRNOS:
                raise


def _stat_key(path: Path, recheck: str) -> tuple[object, ...]:
    """Returns a value that changes with the file. It uses the ctime, since a writer can set the mtime back."""
    return recheck, (found := path.stat()).st_ino, found.st_size, found.st_ctime_ns


def _launcher() -> bytes:
    """Packs the `serving` package into the zip application that a Triton pod runs."""
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("__main__.py", "from enginefleet.serving.launcher import main\n\nmain()\n")
        archive.writestr("enginefleet/__init__.py", "")
        for source in resources.files("enginefleet.serving").iterdir():
            if source.name.endswith(".py"):
                archive.writestr(name := f"enginefleet/serving/{source.name}", text := source.read_bytes())
                archive.writestr(f"{name}c", _bytecode(name, text))
    return content.getvalue()


def _bytecode(name: str, source: bytes) -> bytes:
    """Returns a .pyc file, which saves each pod compiling the source. A Python of another version ignores it."""
    unchecked_hash = (1).to_bytes(4, "little")  # PEP 552
    return MAGIC_NUMBER + unchecked_hash + source_hash(source) + marshal.dumps(compile(source, name, "exec"))
