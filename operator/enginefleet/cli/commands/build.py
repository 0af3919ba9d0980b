"""`enginefleet build`: builds and verifies an engine as an agent would, on this machine's GPU."""

import os
import platform
import shutil
import threading
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from enginefleet.api.model import ModelSpec
from enginefleet.api.revision import CONVERTER_VERSION, Revision
from enginefleet.api.runtime import Plugin, Runtime
from enginefleet.api.spec.accelerators import gpu_class_name
from enginefleet.cli.onnx_file import batching_json, model_arguments, read_spec, report, require_samples, show_interface
from enginefleet.cli.validation.pins import check_pins
from enginefleet.cli.validation.problem import problem_of
from enginefleet.diagnosis import Failure
from enginefleet.engine.task import ENGINE_DIRECTORY, MODEL_FILE, SAMPLES_FILE, VERIFIED_FILE, Task, VerificationResult
from enginefleet.formats import FORMATS
from enginefleet.serving.nvidia import Cuda, CudaError
from enginefleet.transfer.tree import file_digest

LOG_FILE = "build.log"
_FILE = click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path)
_ONNX = FORMATS["onnx"]


@click.command()
@model_arguments
@click.option("--samples", type=_FILE, help="An .npz file of real inputs, in place of validation.samplesUri.")
@click.option("--plugin", "plugins", type=_FILE, multiple=True, help="A TensorRT plugin library. May be repeated.")
def build(
    model: Path, manifest: Path | None, out: Path, as_json: bool, samples: Path | None, plugins: Sequence[Path]
) -> None:
    """Compile and verify an ONNX file on this machine's GPU.

    Run it in the builder image. It uses the first visible GPU, verifies the engine through Triton, writes a Triton
    model repository to OUT and its log to OUT/build.log, and exits 1 on a problem.
    """
    if not (find_spec("tensorrt_bindings") and shutil.which("tritonserver")):
        raise click.ClickException("this command needs TensorRT and Triton: run it in the builder image")
    name, spec, problems = read_spec(manifest)
    verified = None
    if spec and not problems:
        require_samples(spec, samples)
        try:
            _ONNX.check_spec(spec, _ONNX.describe_local(model, spec.sha256))
            check_pins(spec, model)
            with TemporaryDirectory(prefix="enginefleet-") as scratch:
                source = _copy_source(model, samples, Path(scratch))
                gpu_class = _gpu_class() if spec.class_overrides else ""
                task = Task.on_class(gpu_class, name, _revision(spec, samples, plugins), source)
                task = task.replace(verbose=spec.build.verbose_log)
                verified = _build_and_verify(task, spec.build.timeout_seconds, Path(scratch), out)
        except Failure as failure:
            problems = [problem_of(failure)]
            click.echo(f"Remedy: {failure.reason.remedy}", err=True)
        except OSError as error:
            raise click.ClickException(str(error)) from error
    if verified and not as_json:
        _show(verified, out)
    interface = verified.interface if verified else None
    report(
        problems,
        as_json,
        **batching_json(interface),
        interface=interface and interface.to_json(),
        measurements=verified and verified.measurements.to_json(),
    )


def _gpu_class() -> str:
    try:
        device = Cuda().devices()[0]
    except CudaError as error:
        raise click.ClickException(f"classOverrides depend on the GPU, and none was found: {error}") from error
    return gpu_class_name(device.name, device.sm, platform.machine())


def _revision(spec: ModelSpec, samples: Path | None, plugins: Sequence[Path]) -> Revision:
    libraries = [Plugin(path=str(path), sha256=file_digest(path)) for path in plugins]
    return Revision(
        runtime_name="local",
        runtime=Runtime(triton_image="", plugins=libraries),
        source_digest="",
        conversion=CONVERTER_VERSION,
        engine=spec.build.engine_options(),
        triton=spec.triton,
        overrides=spec.class_overrides,
        validation=spec.validation.replace(samples_uri=samples and samples.name),
    )


def _copy_source(model: Path, samples: Path | None, scratch: Path) -> Path:
    """Copies the files into the layout of a fetched source, where the unprivileged subprocesses can read them."""
    from enginefleet.engine.onnx.graph.loading import external_files, read_graph

    source = scratch / "source"
    files = {location: model.parent / location for location in external_files(read_graph(model))}
    for name, original in (files | {MODEL_FILE: model} | ({SAMPLES_FILE: samples} if samples else {})).items():
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(original, source / name)
    for path in (scratch, *scratch.rglob("*")):
        path.chmod(0o755 if path.is_dir() else 0o644)
    return source


def _build_and_verify(task: Task, timeout_seconds: int, scratch: Path, out: Path) -> VerificationResult:
    """Builds and verifies the engine, and writes the repository only if it passes."""
    from enginefleet.agent.sandbox.isolation import why_not_isolated
    from enginefleet.agent.sandbox.runner import Sandbox

    out.mkdir(parents=True, exist_ok=True)
    (out / LOG_FILE).write_text("")
    gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    say_once = cache(lambda phase: click.echo(phase, err=True))
    # The file is the user's own, and `docker run` grants no right to make namespaces.
    if failure := why_not_isolated():
        say_once(f"Building without network isolation, since {failure.message}")
    log, never = out / LOG_FILE, threading.Event()
    sandbox = Sandbox([gpu], timeout_seconds, None, log, never, lambda _, at: say_once(at), isolate=not failure)

    def run(module: str, task: Task) -> Path:
        (directory := scratch / module).mkdir()
        with sandbox.prepare(module, directory) as child:
            child.run(task)
        return directory

    engine = run(_ONNX.build_step, task) / ENGINE_DIRECTORY
    say_once("Verifying through Triton")
    verified = VerificationResult.model_validate_json(
        (run(_ONNX.verify_step, task.replace(engine=engine)) / VERIFIED_FILE).read_bytes()
    )
    verified.repository.write(out, engine, task.source, _copy)
    return verified


def _copy(target: Path, original: Path) -> None:
    shutil.copyfile(original, target)


def _show(verified: VerificationResult, out: Path) -> None:
    show_interface(verified.interface)
    for name, comparison in (verified.interface.comparisons or {}).items():
        click.echo(f"Output {name}: {comparison}")
    click.echo(f"A request of the usual shape takes {verified.measurements.latency_milliseconds} ms")
    click.echo(f"Serve it with: tritonserver --model-repository={out}")
