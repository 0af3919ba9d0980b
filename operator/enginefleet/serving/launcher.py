"""Starts Triton on the engine that was verified on this pod's GPU, or refuses and says why.

The device plugin cannot promise which of a node's GPUs a pod gets, so the choice is made here. A revision's directory
holds this launcher and `engines/<GPU class>/{manifest.json,repository/}`.
"""

import hashlib
import json
import os
import shutil
import signal
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from subprocess import PIPE, Popen
from typing import Any

from enginefleet.serving.admission import wait_for_admission
from enginefleet.serving.command import (
    NO_USAGE_REPORTS,
    lacks_trace_exporter,
    listen_flags,
    openai_command,
    server_program,
    triton_command,
)
from enginefleet.serving.drain import UID_VARIABLE, serve_agent_checks
from enginefleet.serving.nvidia import Cuda, CudaDevice, CudaError, forward_compatibility, libnvinfer_version
from enginefleet.serving.server_log import ServerLog
from enginefleet.serving.shutdown import forward_signal, stop_or_kill
from enginefleet.serving.tracebacks import python_failure

ManifestJson = Mapping[str, Any]

LAUNCHER_FILE = "launcher.pyz"
_TERMINATION_LOG = Path("/dev/termination-log")
_TERMINATION_LOG_BYTES = 4000  # the kubelet keeps no more
_LONGEST_MESSAGE = 300  # twice, at six bytes for the worst character, it still fits
_LAST_LINES_SECONDS, _LINES_BEFORE_A_CRASH = 3, 3


class LaunchError(Exception):
    """The server cannot be started. Its fields hold values of `Reason` and `Scope`, which a pod cannot import."""

    def __init__(self, reason: str, message: str, scope: str = "Node") -> None:
        super().__init__(f"enginefleet: {reason}: {message}")
        self.reason, self.message, self.scope = reason, message, scope


def choose_engine(devices: Sequence[CudaDevice], manifests: Mapping[Path, ManifestJson]) -> Path:
    """Returns the directory of the engine that was verified on all of the pod's GPUs."""
    if not devices:
        raise LaunchError("DriverNotVisible", "this pod was given no GPU", _scope_of_no_gpu())
    if len(kinds := sorted({f"{device.name} (SM {device.sm})" for device in devices})) > 1:
        raise LaunchError("MixedGPUs", f"one Triton cannot serve from {' and '.join(kinds)}")
    given = {device.uuid for device in devices}
    for directory, manifest in manifests.items():
        verified = {uuid.partition("-")[2] for uuid in manifest["verifiedGpus"]}  # less "GPU-" or "MIG-"
        if manifest["sm"] == devices[0].sm and given <= verified:
            if len(devices) < manifest["gpuCount"]:
                message = f"the engine runs on {manifest['gpuCount']} GPUs, but this pod was given {len(devices)}"
                raise LaunchError("TooFewGPUs", message)
            return directory
    held = ", ".join(manifest["gpuClass"] for manifest in manifests.values()) or "none"
    same_sm = any(manifest["sm"] == devices[0].sm for manifest in manifests.values())
    raise LaunchError(
        "EngineWrongSM" if manifests and not same_sm else "EngineNotVerified",
        f"this pod was given {kinds[0]}, on which no engine was verified; this node holds: {held}",
        "GPU",
    )


def _scope_of_no_gpu() -> str:
    """Blames the model if CUDA_VISIBLE_DEVICES is set: that comes from its `env`, not from the device plugin."""
    return "Model" if "CUDA_VISIBLE_DEVICES" in os.environ else "Node"


def _read_manifests(revision: Path) -> dict[Path, ManifestJson]:
    try:
        return {path.parent: json.loads(path.read_bytes()) for path in sorted(revision.glob("engines/*/manifest.json"))}
    except (OSError, ValueError) as error:
        raise LaunchError("EngineCorrupt", f"an engine's manifest cannot be read: {error}") from error


def _check_and_prepare(directory: Path, manifest: ManifestJson) -> dict[str, str]:
    """Checks TensorRT's version and the files' checksums, and returns the server's environment."""
    environment = {**NO_USAGE_REPORTS, **os.environ, **manifest["verified"]["repository"]["launch"]["environment"]}

    def try_newer_cuda() -> None:
        if newer := forward_compatibility(environment):
            print(f"Using the image's own libcuda, for CUDA {newer.version // 1000}", flush=True)
            environment.update(newer.environment)

    trial = threading.Thread(target=try_newer_cuda, daemon=True)  # it waits for a process that starts CUDA
    trial.start()
    if manifest["tensorrtVersion"]:
        _check_tensorrt(manifest["tensorrtVersion"])
    for name, checksum in manifest["checksums"].items():
        _check_file(directory / name, checksum)
    trial.join()
    return environment


def _check_tensorrt(built_with: str) -> None:
    try:
        present = libnvinfer_version(int(built_with.split(".")[0]))
    except OSError:
        present = "another major version"
    if present != built_with:
        message = f"the plan was built with TensorRT {built_with}, but this image has {present}"
        raise LaunchError("EngineVersionMismatch", message, "Model")


def _check_file(path: Path, verified_with: str) -> None:
    try:
        with path.open("rb") as file:
            checksum = hashlib.sha256()
            while block := file.read(1 << 20):
                checksum.update(block)
    except OSError as error:
        raise LaunchError("EngineCorrupt", f"{path.name} cannot be read: {error}") from error
    if checksum.hexdigest() != verified_with:
        raise LaunchError("EngineCorrupt", f"{path.name} on disk no longer has the checksum it was verified with")


def _run(directory: Path, manifest: ManifestJson, environment: Mapping[str, str], log: ServerLog) -> int:
    """Runs the server until it ends, and returns its exit status as a shell would."""
    launch = manifest["verified"]["repository"]["launch"]
    pod_ip, plugins = os.environ.get("POD_IP", ""), [str(directory / plugin) for plugin in manifest["plugins"]]
    if launch.get("protocol") == "openai":
        from enginefleet.serving.openai_metrics import serve_metrics  # slow to import, and Triton has its own

        command = openai_command(launch, host := "::" if ":" in pod_ip else "0.0.0.0", sys.argv[1:])
        serve_metrics(host)
    else:
        command = triton_command(launch, plugins, [*listen_flags(pod_ip), *sys.argv[1:]])
    if not shutil.which(program := server_program(launch)):
        raise LaunchError("RuntimeBroken", f"this image has no {program} on its PATH", "Model")
    if lacks_trace_exporter(sys.argv[1:], environment):
        message = "tracing needs opentelemetry-sdk and opentelemetry-exporter-otlp, which this image lacks"
        raise LaunchError("TracingUnavailable", message, "Model")
    draining = threading.Event()
    if model_uid := os.environ.get(UID_VARIABLE):
        serve_agent_checks(pod_ip, model_uid, draining)
    try:
        triton = Popen(command, cwd=directory, env=environment, stdout=PIPE, stderr=PIPE)
    except (FileNotFoundError, PermissionError) as error:
        raise LaunchError("RuntimeBroken", f"this image cannot start {command[0]}: {error}", "Model") from error
    for stop in (signal.SIGTERM, signal.SIGINT):
        signal.signal(stop, lambda number, _: forward_signal(triton, launch["ranks"], number))

    def replace_server() -> None:
        """Stops the server, since only a new process gets a new CUDA context. The pod keeps its GPU meanwhile."""
        draining.set()
        stop_or_kill(triton, launch["ranks"])

    # trtllm-serve logs clients' text as it comes, so openai_routes.py tries a request of its own instead.
    on_sticky_error = None if launch.get("protocol") == "openai" else replace_server
    readers = [
        threading.Thread(target=log.follow, args=(*pipe, on_sticky_error), kwargs={"has_errors": errors}, daemon=True)
        for *pipe, errors in ((triton.stdout, sys.stdout.buffer, False), (triton.stderr, sys.stderr.buffer, True))
    ]
    for reader in readers:
        reader.start()
    status = triton.wait()
    # Do not wait for the end of the log: a process that Triton leaves behind holds it open.
    deadline = time.monotonic() + _LAST_LINES_SECONDS
    for reader in readers:
        reader.join(deadline - time.monotonic())
    return status if status >= 0 else 128 - status


def _write_termination_message(fields: Mapping[str, object], error_lines: Sequence[str]) -> None:
    """Writes `fields` as the JSON of a `TerminationMessage`, followed by the server's error lines."""
    text = "\n".join([json.dumps(fields, ensure_ascii=False), *error_lines])
    with suppress(OSError):
        _TERMINATION_LOG.write_bytes(text.encode(errors="replace")[:_TERMINATION_LOG_BYTES])


def main() -> None:
    fields: dict[str, object] = {"stage": "Load"}
    error_lines: list[str] = []
    status = 1
    try:
        manifests = _read_manifests(revision := Path(sys.argv[0]).absolute().parent)
        directory = choose_engine(devices := Cuda().devices(), manifests)
        manifest = manifests[directory]
        fields["gpuClass"] = manifest["gpuClass"]
        print(f"GPU class: {manifest['gpuClass']}", flush=True)
        wait_for_admission(revision, [device.uuid for device in devices])
        environment = _check_and_prepare(directory, manifest)
        status = _run(directory, manifest, environment, log := ServerLog())
        error_lines, tail = log.errors, list(log.tail)
        if not error_lines and status != 128 + signal.SIGKILL:  # a process that is killed cannot say why
            error_lines += [line.strip()[:_LONGEST_MESSAGE] for line in tail[-_LINES_BEFORE_A_CRASH:]]
        if manifest["verified"]["repository"]["launch"].get("tenantModels"):
            fields |= python_failure(tail)
        if log.sticky_error:
            (reason, line), status = log.sticky_error, status or 1
            message = "Triton was stopped after a CUDA error that makes every later request fail"
            fields |= {"scope": "GPU", "reason": reason, "message": message, "evidence": [line]}
    except LaunchError as error:
        print(error, file=sys.stderr)
        fields |= {
            "scope": error.scope,
            "reason": error.reason,
            "message": error.message[:_LONGEST_MESSAGE],
            "evidence": [str(error)[:_LONGEST_MESSAGE]],
        }
    except CudaError as error:
        print(error, file=sys.stderr)
        fields["scope"] = _scope_of_no_gpu()
        error_lines.append(str(error))
    if status:
        _write_termination_message(fields, error_lines)
    sys.exit(status)
