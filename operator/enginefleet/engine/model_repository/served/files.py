"""The repository that pods mount: engines in the place of graphs, and everything else as it was saved."""

from collections.abc import Collection, Mapping, Sequence

from enginefleet.engine.model_repository.config.instance_groups import move_to_first_gpu
from enginefleet.engine.model_repository.config.pbtxt import Config, bom_encoding, copy_of, named_files
from enginefleet.engine.model_repository.source.contents import RepositoryContents
from enginefleet.engine.model_repository.source.graphs import ModelGraph
from enginefleet.engine.model_repository.source.layout import PLAN_SUFFIXES, PYTHON_STUB, ModelDirectory, files_of
from enginefleet.engine.task import MODEL_FILE, PLAN_FILE, PLANS_DIRECTORY
from enginefleet.engine.triton.config import CONFIG_FILE, config_text
from enginefleet.engine.triton.repository import Launch, Repository

# Triton would cut a stream in the middle of its sequences. The router, which such a model has, moves clients instead.
_NO_AGEING = "--grpc-max-connection-age=0"


def engine_files(
    graphs: Sequence[ModelGraph], configs: Mapping[str, Config], plan_keys: Mapping[str, str]
) -> Repository:
    """With only the files that a configuration names: Triton would run a backend's library that lay beside a plan."""
    named = [f"{name}/{file}" for name, config in configs.items() for file in named_files(config)]
    return Repository(
        texts={f"{name}/{CONFIG_FILE}": config_text(config) for name, config in configs.items()},
        engine_files={f"{g.name}/{PLAN_FILE}": f"{PLANS_DIRECTORY}/{plan_keys[g.name]}/{PLAN_FILE}" for g in graphs},
        source_files={path: path for path in named},
    )


def unchanged_files(found: RepositoryContents, compiled: Collection[str], edited: Mapping[str, Config]) -> Repository:
    """`edited` take the place of the configurations that were saved."""
    paths = {file: file for file in files_of(found.root) if "/" not in file}
    texts: dict[str, str] = {}
    for model in found.models:
        own = {file: file for file in model.files if _is_loose(file)} if model.name in compiled else _kept(model)
        paths |= {f"{model.name}/{file}": f"{model.name}/{original}" for file, original in own.items()}
        if model.name in compiled:
            continue
        # Triton needs a directory for each version, even of an ensemble.
        texts |= {
            f"{model.name}/{v}/.keep": "" for v in model.versions if not any(f.startswith(f"{v}/") for f in model.files)
        }
        saved, config = found.root / model.name / CONFIG_FILE, copy_of(edited.get(model.name, model.config))
        move_to_first_gpu(config)
        if config != model.config or (saved.is_file() and bom_encoding(saved)):
            texts[f"{model.name}/{CONFIG_FILE}"] = config_text(config)
    return Repository(
        texts=texts,
        source_files={path: original for path, original in paths.items() if path not in texts},
        # An unpacked Python environment has its interpreter in bin/.
        executables=[path for path in paths if path.endswith(f"/{PYTHON_STUB}") or "bin" in path.split("/")[1:-1]],
    )


def _kept(model: ModelDirectory) -> dict[str, str]:
    """Of a model without an engine. No plan of the team's may reach a pod, so its graph gets the usual name."""
    if not model.was_plan:
        return {file: file for file in model.files}
    named = {model.config.default_model_filename, *model.config.cc_model_filenames.values()}
    others = (f for f in model.files if not (f.endswith(PLAN_SUFFIXES) or f.partition("/")[2] in named - {""}))
    return {file: file for file in others} | {f"{v}/{MODEL_FILE}": graph for v, graph in model.graphs.items()}


def merge_files(ours: Repository, theirs: Repository, *, is_stateful: bool) -> Repository:
    return Repository(
        texts=theirs.texts | ours.texts,
        engine_files=ours.engine_files,
        source_files=theirs.source_files | ours.source_files,
        executables=theirs.executables,
        launch=Launch(tenant_models=True, arguments=[_NO_AGEING] * is_stateful),
    )


def _is_loose(file: str) -> bool:
    """Beside an engine, for Python models to read. A library there could take the place of the backend that passed."""
    return file != CONFIG_FILE and not file.partition("/")[0].isdecimal() and not file.endswith(".so")
