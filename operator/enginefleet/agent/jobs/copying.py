"""Gets a job's source or engine without using a GPU: from the cache, a source pod, a peer or the engine store."""

import logging
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from enginefleet.agent.assigned import AssignedEngine
from enginefleet.agent.cache.artifacts import Artifact, ArtifactCache
from enginefleet.agent.cache.runtime_cache import RuntimeCache
from enginefleet.agent.jobs.errors import COPY_REASONS, JobError, at_stage
from enginefleet.agent.settings import AgentSettings
from enginefleet.agent.watchdog import Watchdog
from enginefleet.api.gpunode import Offer
from enginefleet.api.problem import Problem, Scope, Stage
from enginefleet.diagnosis import Failure, Reason
from enginefleet.transfer.cancellation import CancelCheck
from enginefleet.transfer.client import TokenRefused, download
from enginefleet.transfer.store_exits import EXIT_ABSENT, EXIT_DISK_FULL
from enginefleet.transfer.tree import file_digests, tree_bytes

_ROTATION_SECONDS = 90  # for a new token to reach both ends. At worst, a source pod waits for the kubelet's next sync.
_RETRY_SECONDS = 0.5
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class SourceFiles:
    """A revision's model and samples, which have just been checked against its digests."""

    model: Artifact
    samples: Path | None


class Copier:
    """Copies one assigned engine's inputs into the cache."""

    def __init__(
        self, assigned: AssignedEngine, settings: AgentSettings, cache: RuntimeCache, watchdog: Watchdog
    ) -> None:
        self._assigned, self._settings, self._cache, self._watchdog = assigned, settings, cache, watchdog
        store = settings.engine_store if assigned.assignment.share_engine else None
        self._store_uri = f"{store.rstrip('/')}/{assigned.engine_key}" if store else None

    def source(self) -> SourceFiles | None:
        """Returns the model and its samples, or None if either is neither cached nor offered."""
        assigned, found = self._assigned, {}
        for key, digest in assigned.source_digests.items():
            files = self.cached(self._cache.sources, key, digest)
            if not files and (offers := assigned.offers_of(key)):
                size_bytes = assigned.assignment.source_bytes if key == assigned.source_key else 0
                files = self.from_offers(self._cache.sources, key, offers, size_bytes)
            if not files:
                return None
            found[key] = files
        model = found.pop(assigned.source_key)
        return SourceFiles(model, next((samples.files for samples in found.values()), None))

    def required_source(self, whose: str) -> SourceFiles:
        if source := self.source():
            return source
        raise JobError(Problem.of(Reason.SOURCE_UNAVAILABLE, f"no node offers the files of {whose}", Stage.FETCH))

    @at_stage(Stage.CHECK, Scope.NODE)
    def cached(self, artifacts: ArtifactCache, key: str, digest: str | None = None) -> Artifact | None:
        use = partial(artifacts.use, key, self._assigned.owner, digest=digest)
        return self._watchdog.run("hashing the cached files", use)

    @at_stage(Stage.FETCH, Scope.NODE)
    def from_offers(self, artifacts: ArtifactCache, key: str, offers: Sequence[Offer], size_bytes: int = 0) -> Artifact:
        """Downloads from the first offer that works. A refused token is retried while tokens may be rotating."""
        self._cache.make_room(size_bytes, size_bytes)
        check = self._watchdog.start("the copy", Reason.SOURCE_TOO_SLOW)
        # A failure here causes a new download or a compile, which a token rotation must not.
        deadline = time.monotonic() + _ROTATION_SECONDS
        while True:
            failures: list[tuple[Offer, Failure]] = []
            for offer in offers:
                try:
                    return self._from_offer(artifacts, key, self._with_current_token(offer), check)
                except Failure as failure:
                    if failure.reason not in COPY_REASONS:
                        raise
                    failures.append((offer, failure))
            refusing = (offer for offer, failure in failures if isinstance(failure, TokenRefused))
            offers = [offer for offer in refusing if self._cache.tokens.is_offered(offer.url)]
            if not offers or time.monotonic() > deadline:
                raise failures[-1][1]
            time.sleep(_RETRY_SECONDS)

    def _with_current_token(self, offer: Offer) -> Offer:
        """Returns the offer with the GpuNode's current token, which may have rotated since the job started."""
        current = self._cache.tokens.transfer_token(self._assigned.owner)
        return offer.replace(token=current) if current else offer

    def _from_offer(self, artifacts: ArtifactCache, key: str, offer: Offer, check: CancelCheck) -> Artifact:
        sizes: list[int] = []

        def make_room(file_bytes: int) -> None:
            sizes.append(file_bytes)
            # Each call reads every entry, and some models have thousands of small files.
            if file_bytes >= 1 << 20 or sum(sizes) > self._settings.cache_quota_bytes:
                self._cache.make_room(sum(sizes), file_bytes)

        with self._cache.scratch.directory() as files:
            digests = download(offer, files, self._settings.cache_quota_bytes, check, make_room)
            self._cache.make_room(sum(sizes))
            return artifacts.add(key, Artifact(files, digests), self._assigned.owner)

    @at_stage(Stage.FETCH, Scope.NODE)
    def from_store(self) -> Artifact | None:
        with self._cache.scratch.directory() as files:
            if not self._use_store("get", files):
                return None
            self._cache.make_room(tree_bytes(files))
            digests = self._watchdog.run("hashing the stored engine", partial(file_digests, files))
            return self._cache.engines.add(self._assigned.engine_key, Artifact(files, digests), self._assigned.owner)

    def to_store(self, engine: Path) -> None:
        self._use_store("put", engine)

    def _use_store(self, verb: str, files: Path) -> bool:
        if not self._store_uri:
            return False
        return _run_store(verb, self._store_uri, files, self._watchdog.start(f"the {verb} of {self._store_uri}"))


def _run_store(verb: str, uri: str, files: Path, check: CancelCheck) -> bool:
    """Runs `transfer.store` in a subprocess, which keeps boto3 out of the agent's memory, and returns whether it
    worked.

    The store only saves time, so its failure does not fail the job. A full disk does.
    """
    try:
        status, stderr = _run_cancellable(
            [sys.executable, "-m", "enginefleet.transfer.store", verb, uri, str(files)], check
        )
    except Failure as too_slow:
        status, stderr = 1, too_slow.message
    if status == EXIT_DISK_FULL:
        raise Failure(Reason.DISK_FULL, stderr)
    if status not in (0, EXIT_ABSENT):
        logger.warning("the engine store failed: %s", stderr)
        if verb == "get":
            shutil.rmtree(files)
            files.mkdir()
    return status == 0


def _run_cancellable(command: list[str], check: CancelCheck) -> tuple[int, str]:
    """Runs a command until it ends or `check` raises, and returns its exit status and standard error."""
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, errors="replace") as process:
        try:
            while True:
                check()
                with suppress(subprocess.TimeoutExpired):
                    stderr = process.communicate(timeout=0.1)[1]
                    return process.returncode, stderr.strip()
        finally:
            process.kill()
