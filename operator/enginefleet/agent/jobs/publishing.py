"""Writes a verified engine's manifest, and publishes the engine in the directory that pods mount."""

from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from enginefleet.agent.assigned import AssignedEngine
from enginefleet.agent.cache.artifacts import Artifact
from enginefleet.agent.cache.disk import copy_file
from enginefleet.agent.cache.published import checksums
from enginefleet.agent.cache.records import EngineManifest
from enginefleet.agent.cache.runtime_cache import RuntimeCache
from enginefleet.api.runtime import Runtime
from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.task import BUILT_FILE, BuildResult, VerificationResult
from enginefleet.transfer.cancellation import CancelCheck
from enginefleet.transfer.tree import file_digest

_LARGE_FILE_BYTES = 1 << 20  # making room reads every entry, and some models have thousands of small files


def check_plugins(runtime: Runtime, check: CancelCheck) -> None:
    """Checks the builder image's plugins against the chart's checksums, under which they will be published."""
    for plugin in runtime.plugins:
        if not Path(plugin.path).is_file():
            raise Failure(Reason.RUNTIME_BROKEN, f"the builder image has no plugin at {plugin.path}")
        if (found := file_digest(Path(plugin.path), check)) != plugin.sha256:
            raise Failure(Reason.RUNTIME_BROKEN, f"{plugin.path} has sha256 {found}, not {plugin.sha256}")


def publish(
    cache: RuntimeCache,
    assigned: AssignedEngine,
    source: Artifact,
    engine: Artifact,
    origin: str,
    verified: VerificationResult,
    check: CancelCheck,
) -> None:
    revision = assigned.assignment.revision
    plugins = revision.runtime.plugins
    libraries = {f"plugin-{index}.so": plugin.sha256 for index, plugin in enumerate(plugins)}
    manifest = EngineManifest(
        revision=revision.name,
        gpu_class=assigned.gpu_class,
        sm=assigned.gpus[0].sm,
        gpu_count=revision.gpus_per_pod,
        tensorrt_version=revision.runtime.tensorrt_version,
        driver_version=assigned.driver,
        verified_gpus=[gpu.uuid for gpu in assigned.gpus],
        checksums=checksums(verified.repository, engine.digests, source.digests) | libraries,
        plugins=list(libraries),
        owner=assigned.owner,
        source_key=assigned.source_key,
        engine_key=assigned.engine_key,
        origin=origin,
        build_seconds=BuildResult.model_validate_json((engine.files / BUILT_FILE).read_bytes()).build_seconds,
        verified=verified,
        verified_at=datetime.now(UTC).replace(microsecond=0),
    )

    def before_writing(left_bytes: int) -> None:
        check()
        if left_bytes >= _LARGE_FILE_BYTES:
            cache.make_room(0, write_bytes=left_bytes)

    copy = partial(copy_file, before_writing=before_writing)
    cache.published.publish(manifest, engine.files, source.files, plugins, copy, assigned.assignment.recheck)
