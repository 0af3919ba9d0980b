"""`enginefleet build`: builds and verifies an engine as an agent would, on this machine's GPU."""

import shutil
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from enginefleet.api.model import ModelSpec
from enginefleet.api.revision import CONVERTER_VERSION, Revision
from enginefleet.api.runtime import Plugin, Runtime
from enginefleet.api.spec.build import QUANTIZED
from enginefleet.api.tuning import SearchProgress, SearchResult, Trial
from enginefleet.cli.onnx_file import batching_json, model_arguments, read_spec, report, require_samples, show_interface
from enginefleet.cli.output import table_console
from enginefleet.cli.tuning_table import trial_table
from enginefleet.cli.validation.pins import check_pins
from enginefleet.cli.validation.problem import problem_of
from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.task import MODEL_FILE, SAMPLES_FILE, Task, VerificationResult
from enginefleet.engine.tuning.driver import SearchJob, Steps, run_search
from enginefleet.formats import FORMATS
from enginefleet.transfer.tree import file_digest

LOG_FILE = "build.log"
_FILE = click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path)
_ONNX = FORMATS["onnx"]


class _Search(SearchResult):
    """A search's result with its trials, as `--output=json` gives them."""

    gpu_class: str
    trials: list[Trial]


@click.command()
@model_arguments
@click.option("--samples", type=_FILE, help="An .npz file of real inputs, in place of validation.samplesUri.")
@click.option("--plugin", "plugins", type=_FILE, multiple=True, help="A TensorRT plugin library. May be repeated.")
def build(
    model: Path, manifest: Path | None, out: Path, as_json: bool, samples: Path | None, plugins: Sequence[Path]
) -> None:
    """Compile and verify an ONNX file on this machine's GPU.

    Run it in the builder image. It uses the first visible GPU, verifies the engine through Triton, writes a Triton
    model repository to OUT and its log to OUT/build.log, and exits 1 on a problem. It also calibrates and tunes, if the
    manifest asks for that.
    """
    if not (find_spec("tensorrt_bindings") and shutil.which("tritonserver")):
        raise click.ClickException("this command needs TensorRT and Triton: run it in the builder image")
    name, spec, problems = read_spec(manifest)
    verified = search = None
    if spec and not problems:
        require_samples(spec, samples)
        try:
            _ONNX.check_spec(spec, _ONNX.describe_local(model, spec.sha256))
            check_pins(spec, model)
            with TemporaryDirectory(prefix="enginefleet-") as scratch:
                source = _copy_source(model, samples, Path(scratch))
                task = Task(model=name, revision=_revision(spec, samples, plugins), source=source)
                verified, search = _build(task.replace(verbose=spec.build.verbose_log), spec, Path(scratch), out)
        except Failure as failure:
            problems = [problem_of(failure)]
            click.echo(f"Remedy: {failure.reason.remedy}", err=True)
        except OSError as error:
            raise click.ClickException(str(error)) from error
    if verified and not as_json:
        _show(verified, search, out)
    interface = verified.interface if verified else None
    report(
        problems,
        as_json,
        **batching_json(interface),
        interface=interface and interface.to_json(),
        measurements=verified and verified.measurements.to_json(),
        tuning=search and search.to_json(),
    )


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


def _build(task: Task, spec: ModelSpec, scratch: Path, out: Path) -> tuple[VerificationResult, _Search | None]:
    """Calibrates, builds, verifies and tunes as the spec asks, and writes the repository only if the engine passes."""
    from enginefleet.cli.local_gpu import LocalSteps, first_gpu, local_sandbox

    revision = task.revision
    gpu = first_gpu() if spec.class_overrides or spec.tuning or revision.quantized_precisions else None
    if gpu and (unfit := _ONNX.why_not_gpu(revision, gpu)):
        raise Failure(Reason(unfit.reason), unfit.message)
    gpu_class = gpu.gpu_class if gpu else ""
    limits = spec.search_limits(gpu_class)
    out.mkdir(parents=True, exist_ok=True)
    (out / LOG_FILE).write_text("")
    say_once = cache(lambda phase: click.echo(phase, err=True))
    steps = LocalSteps(
        local_sandbox(gpu, spec.build.timeout_seconds, out / LOG_FILE, say_once), scratch, task, gpu_class
    )

    is_quantized = revision.for_class(gpu_class).engine.precision in QUANTIZED
    if is_quantized:
        steps.calibrate()
    engine = steps.build(revision)
    say_once("Verifying through Triton")
    verified, search = steps.verify(revision, engine), None
    if gpu and limits:
        if limits.precision:
            try:
                steps.calibrate()
            except Failure as failure:  # the search can still try FP16
                say_once(f"The calibration failed: {failure}")
        job = SearchJob(revision, gpu_class, gpu.sm, gpu.usable_mib, limits, steps.calibration)
        if (search := _search(job, steps)).winner:
            revision = revision.with_setting(gpu_class, search.winner)
            verified = steps.verify(revision, engine := steps.build(revision))
    verified.repository.write(out, engine, task.source, _copy)
    return verified, search


def _search(job: SearchJob, steps: Steps) -> _Search:
    trials: list[Trial] = []

    def note(progress: SearchProgress, message: str) -> None:
        trials[:] = progress.trials
        click.echo(f"Tuning: {message}", err=True)

    return _Search(**dict(run_search(job, steps, note)), gpu_class=job.gpu_class, trials=trials)


def _copy(target: Path, original: Path) -> None:
    shutil.copyfile(original, target)


def _show(verified: VerificationResult, search: _Search | None, out: Path) -> None:
    if search:
        table_console().print(trial_table(search.trials))
        click.echo(f"The search {'failed' if search.failed else 'ended'} on {search.gpu_class}: {search.message}")
    # The interface has the batch that a client may send, and a tuned Triton forms larger ones.
    batch = search.winner.max_batch_size if search and search.winner else 0
    show_interface(verified.interface.replace(max_batch_size=batch or verified.interface.max_batch_size))
    for name, comparison in (verified.interface.comparisons or {}).items():
        click.echo(f"Output {name}: {comparison}")
    click.echo(f"A request of the usual shape takes {verified.measurements.latency_milliseconds} ms")
    click.echo(f"Serve it with: tritonserver --model-repository={out}")
