"""Bring a job's source or engine into the cache without a GPU: from the cache itself, a pod, or the store."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from enginefleet.agent.assigned import AssignedEngine
from enginefleet.agent.cache.artifacts import Artifact, ArtifactCache
from enginefleet.agent.cache.runtime_cache import RuntimeCache
from enginefleet.agent.engine_store import use_store
from enginefleet.agent.jobs.errors import COPY_REASONS, at_stage
from enginefleet.agent.settings import AgentSettings
from enginefleet.agent.watchdog import Watchdog
from enginefleet.api.gpunode import Offer
from enginefleet.api.problem import Scope, Stage
from enginefleet.diagnosis import Failure, Reason
from enginefleet.transfer.cancellation import CancelCheck
from enginefleet.transfer.client import TokenRefused, download
from enginefleet.transfer.tree import file_digests, tree_bytes

_ROTATION_SECONDS = 90  # for a new token to reach both ends. At worst, a source pod waits for the kubelet's next sync.
_RETRY_SECONDS = 0.5


@dataclass(frozen=True)
class SourceFiles:
    """A revision's files, which have just been found to have its digests."""

    model: Artifact
    samples: Path | None


class Copier:
    def __init__(self, order: AssignedEngine, settings: AgentSettings, cache: RuntimeCache, watchdog: Watchdog) -> None:
        self._order, self._settings, self._cache, self._watchdog = order, settings, cache, watchdog
        store = settings.engine_store if order.assignment.share_engine else None
        self._store_uri = f"{store.rstrip('/')}/{order.engine_key}" if store else None

    def source(self) -> SourceFiles | None:
        """None if a part is neither in the cache nor offered."""
        order, found = self._order, {}
        for key, digest in order.source_digests.items():
            files = self.cached(self._cache.sources, key, digest)
            if not files and (offers := order.offers_of(key)):
                size_bytes = order.assignment.source_bytes if key == order.source_key else 0
                files = self.from_offers(self._cache.sources, key, offers, size_bytes)
            if not files:
                return None
            found[key] = files
        model = found.pop(order.source_key)
        return SourceFiles(model, next((samples.files for samples in found.values()), None))

    @at_stage(Stage.CHECK, Scope.NODE)
    def cached(self, artifacts: ArtifactCache, key: str, digest: str | None = None) -> Artifact | None:
        use = partial(artifacts.use, key, self._order.owner, digest=digest)
        return self._watchdog.run("hashing the cached files", use)

    @at_stage(Stage.FETCH, Scope.NODE)
    def from_offers(self, artifacts: ArtifactCache, key: str, offers: Sequence[Offer], size_bytes: int = 0) -> Artifact:
        self._cache.make_room(size_bytes, size_bytes)
        check = self._watchdog.start("the copy", Reason.SOURCE_TOO_SLOW)
        # A failure here has the model downloaded again or the engine compiled, which a rotation must not cause.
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
        """The job's order dates from its start."""
        current = self._cache.tokens.transfer_token(self._order.owner)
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
            return artifacts.add(key, Artifact(files, digests), self._order.owner)

    @at_stage(Stage.FETCH, Scope.NODE)
    def from_store(self) -> Artifact | None:
        with self._cache.scratch.directory() as files:
            if not self._use_store("get", files):
                return None
            self._cache.make_room(tree_bytes(files))
            digests = self._watchdog.run("hashing the stored engine", partial(file_digests, files))
            return self._cache.engines.add(self._order.engine_key, Artifact(files, digests), self._order.owner)

    def to_store(self, engine: Artifact) -> None:
        self._use_store("put", engine.files)

    def _use_store(self, verb: str, files: Path) -> bool:
        if not self._store_uri:
            return False
        return use_store(verb, self._store_uri, files, self._watchdog.start(f"the {verb} of {self._store_uri}"))
