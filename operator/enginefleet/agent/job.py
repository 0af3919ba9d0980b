"""Bring one engine of one revision onto this node: obtain, verify, publish."""

import errno
import logging
import shutil
import threading
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from enginefleet.agent.cache import Cache
from enginefleet.agent.engine_store import use_store
from enginefleet.agent.gpu_choice import Use
from enginefleet.agent.orders import Order
from enginefleet.agent.published import Manifest, checksums
from enginefleet.agent.results import copy_result, copy_results, open_result
from enginefleet.agent.sandbox import CancelledError, Sandbox
from enginefleet.agent.settings import AgentSettings
from enginefleet.agent.shelf import Entry, Shelf, owner_of
from enginefleet.agent.steps import Steps
from enginefleet.api.gpunode import EngineState, Offer
from enginefleet.api.problem import Problem, Stage
from enginefleet.api.sizes import check_size
from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.task import (
    BUILT_FILE,
    ENGINE_DIRECTORY,
    TIMING_CACHE_FILE,
    VERIFIED_FILE,
    Built,
    Task,
    Verified,
)
from enginefleet.formats import FORMATS
from enginefleet.transfer.client import download
from enginefleet.transfer.tree import file_digest, tree_bytes

logger = logging.getLogger(__name__)

_LARGEST_RESULT_BYTES = 16 << 20
_STAGES = {EngineState.FETCHING: Stage.FETCH, EngineState.BUILDING: Stage.BUILD}


@dataclass(frozen=True)
class Activity:
    state: EngineState
    message: str
    progress: int | None = None


class Job(threading.Thread):
    def __init__(
        self,
        order: Order,
        gpu: Use,
        may_compile: bool,
        settings: AgentSettings,
        cache: Cache,
        on_change: Callable[[], None],
    ) -> None:
        super().__init__(daemon=True)
        self.order, self.gpu_uuids = order, gpu.gpu_uuids
        self.activity = Activity(EngineState.FETCHING, "copying the model")
        self.problem: Problem | None = None
        self.done = False
        self.cancelled = threading.Event()
        self._workspace_mib, self._may_compile = gpu.workspace_mib, may_compile
        self._settings, self._cache, self._on_change = settings, cache, on_change
        self._assignment, self._revision = order.assignment, order.assignment.revision
        self._format = FORMATS[self._revision.format]
        self._owner = owner_of(order.assignment.token)

    def run(self) -> None:
        try:
            self._deliver()
        except CancelledError:
            logger.info("%s: cancelled, since it is no longer assigned", self.order)
        except Exception as error:
            self.problem = Problem.from_failure(_as_failure(error), _STAGES.get(self.activity.state, Stage.VERIFY))
        finally:
            self.done = True
            self._on_change()

    def _deliver(self) -> None:
        log = self._cache.log(self._owner, self._revision.name, self.order.gpu_class)
        log.parent.mkdir(parents=True, exist_ok=True)
        log.write_text(f"{self.order}, using {', '.join(self.gpu_uuids)}\n")
        sandbox = Sandbox(
            self.gpu_uuids,
            self._assignment.timeout_seconds,
            self._settings.memory_limit_bytes,
            log,
            self.cancelled,
            lambda percent, phase: self._report(EngineState.BUILDING, phase, percent),
        )
        self._check_plugins()
        with closing(Steps(sandbox, self._cache.scratch)) as steps:
            self._deliver_with(steps)

    def _deliver_with(self, steps: Steps) -> None:
        will_compile = self._may_compile and not self._cache.engines.get(self.order.engine_key)
        steps.expect(self._format.build_step if will_compile else self._format.verify_step)
        source = self._cache.sources.use(self.order.source_key, self._owner) or self._copy(
            self._cache.sources,
            self.order.source_key,
            self._assignment.sources,
            self._assignment.source_bytes,
        )
        task = Task(model=self._assignment.model, revision=self._revision, source=source.files)
        engine, origin = self._obtain_engine(steps, task)
        try:
            verified = self._verify(steps, task, engine)
        except Failure:
            if origin != "Store":
                raise
            # Every retry would fetch the same object. An engine that passes here takes its place.
            engine, origin = self._make_engine(steps, task, try_store=False)
            verified = self._verify(steps, task, engine)
        self._publish(source, engine, origin, verified)
        if origin == "Compiled":
            self._store("put", engine.files)

    def _verify(self, steps: Steps, task: Task, engine: Entry) -> Verified:
        self._report(EngineState.VERIFYING, "testing through Triton")
        with steps.take(self._format.verify_step) as step:
            step.run(task.replace(engine=engine.files))
            with open_result(step.directory / VERIFIED_FILE) as file:
                verified = Verified.model_validate_json(file.read(_LARGEST_RESULT_BYTES))
        check_size("the model's inputs, outputs and profiles", verified.interface)
        return verified

    def _obtain_engine(self, steps: Steps, task: Task) -> tuple[Entry, str]:
        engines, key = self._cache.engines, self.order.engine_key
        if cached := engines.use(key, self._owner):
            return cached, "Cache"
        if self.order.engine.peers:
            self._report(EngineState.FETCHING, "copying the engine from a peer")
            try:
                return self._copy(engines, key, self.order.engine.peers, 0), "Peer"
            except Failure:
                if not self._may_compile:
                    raise
        if not self._may_compile:
            raise Failure(Reason.ENGINE_CORRUPT, "the cached engine was damaged")
        return self._make_engine(steps, task, try_store=True)

    def _make_engine(self, steps: Steps, task: Task, *, try_store: bool) -> tuple[Entry, str]:
        with self._cache.scratch.directory() as files:
            origin = "Store" if try_store and self._store("get", files) else "Compiled"
            if origin == "Compiled":
                self._compile(steps, task, files)
            self._cache.make_room(tree_bytes(files))
            return self._cache.engines.add(self.order.engine_key, files, self._owner), origin

    def _copy(self, shelf: Shelf, key: str, offers: Sequence[Offer], expected_bytes: int) -> Entry:
        self._cache.make_room(expected_bytes)
        failure = Failure(Reason.SOURCE_UNAVAILABLE, "the cached model was damaged")
        for offer in offers:
            with self._cache.scratch.directory() as files:
                try:
                    download(offer, files, self._settings.cache_quota_bytes)
                except Failure as error:
                    failure = error
                    continue
                self._cache.make_room(tree_bytes(files))
                return shelf.add(key, files, self._owner, offer.digest)
        raise failure

    def _compile(self, steps: Steps, task: Task, files: Path) -> None:
        self._report(EngineState.BUILDING, "starting", 0)
        self._cache.make_room(0, scratch_bytes=3 * self._assignment.source_bytes)
        if self._workspace_mib:
            options = self._revision.engine.replace(workspace_mib=self._workspace_mib)
            task = task.replace(revision=self._revision.replace(engine=options))
        timing_cache = self._cache.timing_cache(
            self._assignment.namespace, self.order.gpu_class, self._revision.runtime.tensorrt_version
        )
        with steps.take(self._format.build_step) as step:
            work = step.directory
            if timing_cache.exists():
                shutil.copyfile(timing_cache, work / TIMING_CACHE_FILE)
            step.run(task)
            steps.expect(self._format.verify_step)
            copy_results(work / ENGINE_DIRECTORY, files)
            if (work / TIMING_CACHE_FILE).exists():
                copy_result(work / TIMING_CACHE_FILE, files / TIMING_CACHE_FILE)
                (files / TIMING_CACHE_FILE).replace(timing_cache)

    def _store(self, verb: str, files: Path) -> bool:
        if not (self._settings.engine_store and self._assignment.share_engine):
            return False
        uri = f"{self._settings.engine_store.rstrip('/')}/{self.order.engine_key}"
        return use_store(verb, uri, files, self._assignment.timeout_seconds)

    def _check_plugins(self) -> None:
        for plugin in self._revision.runtime.plugins:
            if not Path(plugin.path).is_file():
                raise Failure(Reason.RUNTIME_BROKEN, f"the builder image has no plugin at {plugin.path}")
            if (found := file_digest(Path(plugin.path))) != plugin.sha256:
                raise Failure(Reason.RUNTIME_BROKEN, f"{plugin.path} has sha256 {found}, not {plugin.sha256}")

    def _publish(self, source: Entry, engine: Entry, origin: str, verified: Verified) -> None:
        plugins = self._revision.runtime.plugins
        libraries = {f"plugin-{index}.so": plugin.sha256 for index, plugin in enumerate(plugins)}
        manifest = Manifest(
            revision=self._revision.name,
            gpu_class=self.order.gpu_class,
            sm=self.order.gpus[0].sm,
            gpu_count=self._revision.gpus_per_pod,
            tensorrt_version=self._revision.runtime.tensorrt_version,
            driver_version=self.order.driver,
            verified_gpus=[gpu.uuid for gpu in self.order.gpus],
            checksums=checksums(verified.repository, engine.files, source.files) | libraries,
            plugins=list(libraries),
            owner=self._owner,
            source_key=self.order.source_key,
            engine_key=self.order.engine_key,
            origin=origin,
            build_seconds=Built.model_validate_json((engine.files / BUILT_FILE).read_bytes()).build_seconds,
            verified=verified,
            verified_at=datetime.now(UTC).replace(microsecond=0),
        )
        self._cache.published.publish(manifest, engine.files, source.files, plugins)
        logger.info("%s: published (%s)", self.order, origin.lower())
        self._on_change()

    def _report(self, state: EngineState, message: str, progress: int | None = None) -> None:
        previous, self.activity = self.activity, Activity(state, message[:200], progress)
        if state != previous.state:  # progress within a state can wait for the next tick
            self._on_change()


def _as_failure(error: Exception) -> Failure:
    if isinstance(error, Failure):
        return error
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return Failure(Reason.DISK_FULL, str(error))
    if isinstance(error, OSError) and error.errno in (errno.EROFS, errno.EACCES):
        return Failure(Reason.CACHE_NOT_WRITABLE, str(error))
    logger.error("the job failed in an unforeseen way", exc_info=error)
    return Failure(Reason.UNKNOWN, f"{type(error).__name__}: {error}")
