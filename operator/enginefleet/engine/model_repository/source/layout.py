"""Finds a repository's models as Triton would: their backends, their served versions and their files."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from enginefleet.api.spec.repository import ENSEMBLE, MAX_MODELS, ONNX_RUNTIME, TENSORRT
from enginefleet.diagnosis import Failure, FieldFailure, Reason
from enginefleet.engine.model_repository.config.fields import check_servable
from enginefleet.engine.model_repository.config.pbtxt import Config, invalid, read_config
from enginefleet.engine.model_repository.source.ignored_files import is_repository_file
from enginefleet.engine.task import MODEL_FILE
from enginefleet.engine.triton.config import CONFIG_FILE
from enginefleet.transfer.listing import checked_listing, walk

PYTHON, PYTHON_FILE, PYTHON_STUB = "python", "model.py", "triton_python_backend_stub"
_VERSION = re.compile("0|[1-9][0-9]{0,17}")
_PLATFORMS = {
    "onnxruntime_onnx": ONNX_RUNTIME,
    "tensorrt_plan": TENSORRT,
    "pytorch_libtorch": "pytorch",
    "libtorch": "pytorch",
    "torch_aoti": "pytorch",
    "tensorflow_savedmodel": "tensorflow",
    "tensorflow_graphdef": "tensorflow",
    ENSEMBLE: ENSEMBLE,
}
_DEFAULT_FILES = {
    "model.savedmodel": "tensorflow",
    "model.graphdef": "tensorflow",
    "model.plan": TENSORRT,
    MODEL_FILE: ONNX_RUNTIME,
    "model.xml": "openvino",
    "model.pt": "pytorch",
    "model.pt2": "pytorch",
    PYTHON_FILE: PYTHON,
}
PLAN_SUFFIXES = (".plan", ".engine", ".trt")


@dataclass(frozen=True)
class ModelDirectory:
    """One model of a repository, as the user saved it."""

    name: str
    config: Config
    backend: str
    versions: list[int]
    """The versions that are served, in ascending order."""
    files: list[str]
    """Its files, relative to its directory, without those of versions that are not served."""
    graphs: dict[int, str]
    """For an ONNX model, the graph file of each version."""
    was_plan: bool = False
    """Whether the user's own Triton served a prebuilt plan in place of the graph."""


@contextmanager
def naming_model(name: str) -> Iterator[None]:
    """Prefixes the model's name to any failure that is raised inside."""
    try:
        yield
    except Failure as failure:
        message = f"model {name!r}: {failure.message}"
        if isinstance(failure, FieldFailure):
            raise FieldFailure(failure.reason, failure.field, message) from None
        raise Failure(failure.reason, message, failure.evidence) from None


def files_of(root: Path) -> list[str]:
    return list(filter(is_repository_file, checked_listing(walk(root), str(root))))


def read_models(root: Path) -> list[ModelDirectory]:
    """Returns the models by name. It skips a directory without a config.pbtxt or a version, which Triton refuses."""
    directories: dict[str, list[str]] = defaultdict(list)
    for name, slash, rest in (file.partition("/") for file in files_of(root)):
        directories[name if slash else ""].append(rest if slash else name)
    names = [name for name, files in directories.items() if name[:1] not in "." and _is_model(files)]
    if not names:
        raise invalid(_why_no_models(directories))
    if len(names) > MAX_MODELS:
        raise Failure(Reason.MODEL_TOO_LARGE, f"the repository has {len(names)} models; the limit is {MAX_MODELS}")
    models = []
    for name in sorted(names):
        with naming_model(name):
            models.append(_model(name, read_config(root / name / CONFIG_FILE), directories[name]))
    return models


def version_of(file: str) -> int | None:
    first, slash, _ = file.partition("/")
    return int(first) if slash and _VERSION.fullmatch(first) else None


def _is_model(files: Collection[str]) -> bool:
    return CONFIG_FILE in files or any(version_of(file) is not None for file in files)


def _why_no_models(directories: dict[str, list[str]]) -> str:
    if CONFIG_FILE in directories.get("", []) or any(map(_VERSION.fullmatch, directories)):
        return "this is one model's directory: name the directory above it"
    for name, files in sorted(directories.items()):
        if any(file.partition("/")[2] == CONFIG_FILE for file in files):
            return f"there is no model here, but {name!r} looks like a repository: name that directory"
    return f"there is no model here: each is a directory with a {CONFIG_FILE}, or with a version such as 1/"


def _model(name: str, config: Config, files: Sequence[str]) -> ModelDirectory:
    if config.name not in ("", name):
        raise invalid(f"{CONFIG_FILE} calls it {config.name!r}, and Triton needs the name of its directory")
    check_servable(config)
    contents: dict[int, list[str]] = defaultdict(list)
    for file in files:
        if (version := version_of(file)) is not None:
            contents[version].append(file.partition("/")[2])
    # Git keeps an empty directory only by a hidden file in it, and object stores keep none.
    filled = {version: names for version, names in contents.items() if any(n[0] != "." for n in names)}
    backend = _stated_backend(config) or _guessed_backend(name, config, filled)
    versions = _served_versions(config, filled or contents)
    graphs = {}
    if backend in (ONNX_RUNTIME, TENSORRT):
        graphs = {version: f"{version}/{_graph_file(config, backend, version, filled)}" for version in versions}
    for version in versions if backend == PYTHON else ():
        if (code := config.default_model_filename or PYTHON_FILE) not in filled.get(version, []):
            raise invalid(f"there is no {version}/{code}")
    kept = [file for file in files if version_of(file) in (None, *versions)]
    return ModelDirectory(
        name, config, ONNX_RUNTIME if graphs else backend, versions, kept, graphs, backend == TENSORRT
    )


def _stated_backend(config: Config) -> str | None:
    stated: str | None = config.backend or _PLATFORMS.get(config.platform)
    return ENSEMBLE if config.HasField("ensemble_scheduling") else stated


def _guessed_backend(name: str, config: Config, contents: dict[int, list[str]]) -> str:
    present = {file.partition("/")[0] for files in contents.values() for file in files}
    if config.default_model_filename:
        present = {f"model{PurePosixPath(config.default_model_filename).suffix}"}
    if found := next((backend for file, backend in _DEFAULT_FILES.items() if file in present), None):
        return found
    if CONFIG_FILE in present:
        raise invalid(f"its {CONFIG_FILE} lies in a version's directory, and belongs beside that")
    if suffix := PurePosixPath(name).suffix:  # Triton's convention for a model without a configuration
        return suffix[1:]
    raise invalid(f"no backend is named in {CONFIG_FILE}, and no version has a file such as {MODEL_FILE} or model.py")


def _served_versions(config: Config, present: Collection[int]) -> list[int]:
    policy = config.version_policy
    if policy.HasField("specific"):
        wanted: list[int] = sorted(set(policy.specific.versions))
        served = [version for version in wanted if version in present or not present]
        if wanted and not served:  # Triton skips an absent version, and serves the others
            raise invalid(f"version_policy names version {wanted[0]}, which has no files")
        return served or [1]
    versions = sorted(present) or [1]
    return versions if policy.HasField("all") else versions[-(policy.latest.num_versions or 1) :]


def _graph_file(config: Config, backend: str, version: int, contents: dict[int, list[str]]) -> str:
    """Returns a version's ONNX file. Beside a prebuilt plan, it may have any name."""
    files, named = contents.get(version, []), config.default_model_filename or MODEL_FILE
    graphs = [file for file in files if file.endswith(".onnx")]
    if backend == ONNX_RUNTIME:
        candidates = [named, f"{named}/{MODEL_FILE}"]
    else:
        candidates = [f"{PurePosixPath(named).stem}.onnx", MODEL_FILE, *(graphs if len(graphs) == 1 else [])]
    if found := next((file for file in candidates if file in files), None):
        return found
    plans = [file for file in files if file.endswith(PLAN_SUFFIXES) or file == named]
    if plans or backend == TENSORRT:
        what = f"{version}/{plans[0]} is" if plans else f"{CONFIG_FILE} asks for"
        message = f"{what} a prebuilt engine, which runs on one kind of GPU only. Put its ONNX file there"
        raise Failure(Reason.PREBUILT_ENGINE, f"{message}, as {version}/{MODEL_FILE}")
    hint = f"; for {graphs[0]}, set default_model_filename" if graphs else ""
    raise invalid(f"there is no {version}/{named}{hint}")
