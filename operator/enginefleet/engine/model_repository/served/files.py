"""Lists the files of the repository that pods mount: engines in place of graphs, and the rest as it was saved."""

from collections.abc import Collection, Mapping, Sequence

from enginefleet.engine.model_repository.config.instance_groups import move_to_first_gpu
from enginefleet.engine.model_repository.config.pbtxt import Config, bom_encoding, copy_of, named_files
from enginefleet.engine.model_repository.source.contents import RepositoryContents
from enginefleet.engine.model_repository.source.graphs import ModelGraph
from enginefleet.engine.model_repository.source.layout import PLAN_SUFFIXES, PYTHON_STUB, ModelDirectory, files_of
from enginefleet.engine.task import MODEL_FILE, PLAN_FILE, PLANS_DIRECTORY
from enginefleet.engine.triton.config import CONFIG_FILE, config_text
from enginefleet.engine.triton.repository import Launch, Repository

# Otherwise Triton would close a gRPC stream in the middle of a sequence. Such a model always has a router, which
# rebalances the clients instead.
_NO_MAX_CONNECTION_AGE = "--grpc-max-connection-age=0"


def engine_files(
    graphs: Sequence[ModelGraph], configs: Mapping[str, Config], plan_keys: Mapping[str, str]
) -> Repository:
    """Returns the plans, their configurations and the files that those name.

    Nothing else is included, since Triton would load a backend's library that lay beside a plan.
    """
    named = [f"{name}/{file}" for name, config in configs.items() for file in named_files(config)]
    return Repository(
        texts={f"{name}/{CONFIG_FILE}": config_text(config) for name, config in configs.items()},
        engine_files={f"{g.name}/{PLAN_FILE}": f"{PLANS_DIRECTORY}/{plan_keys[g.name]}/{PLAN_FILE}" for g in graphs},
        source_files={path: path for path in named},
    )


def unchanged_files(
    contents: RepositoryContents, compiled: Collection[str], edited: Mapping[str, Config]
) -> Repository:
    """Returns all other files. The configurations in `edited` replace those that were saved."""
    paths = {file: file for file in files_of(contents.root) if "/" not in file}
    texts: dict[str, str] = {}
    for model in contents.models:
        own = (
            {file: file for file in model.files if _stays_beside_engine(file)}
            if model.name in compiled
            else _unchanged_paths(model)
        )
        paths |= {f"{model.name}/{file}": f"{model.name}/{original}" for file, original in own.items()}
        if model.name in compiled:
            continue
        # Triton needs a directory for each version, even of an ensemble.
        texts |= {
            f"{model.name}/{v}/.keep": "" for v in model.versions if not any(f.startswith(f"{v}/") for f in model.files)
        }
        saved, config = contents.root / model.name / CONFIG_FILE, copy_of(edited.get(model.name, model.config))
        move_to_first_gpu(config)
        if config != model.config or (saved.is_file() and bom_encoding(saved)):
            texts[f"{model.name}/{CONFIG_FILE}"] = config_text(config)
    return Repository(
        texts=texts,
        source_files={path: original for path, original in paths.items() if path not in texts},
        # An unpacked Python environment has its interpreter in bin/.
        executables=[path for path in paths if path.endswith(f"/{PYTHON_STUB}") or "bin" in path.split("/")[1:-1]],
    )


def _unchanged_paths(model: ModelDirectory) -> dict[str, str]:
    """Maps each path in the pod to the saved file, for a model without an engine.

    A prebuilt plan must not reach a pod, so it is left out and its graph gets the default file name.
    """
    if not model.was_plan:
        return {file: file for file in model.files}
    named = {model.config.default_model_filename, *model.config.cc_model_filenames.values()}
    others = (f for f in model.files if not (f.endswith(PLAN_SUFFIXES) or f.partition("/")[2] in named - {""}))
    return {file: file for file in others} | {f"{v}/{MODEL_FILE}": graph for v, graph in model.graphs.items()}


def merge_files(engines: Repository, unchanged: Repository, *, is_stateful: bool) -> Repository:
    return Repository(
        texts=unchanged.texts | engines.texts,
        engine_files=engines.engine_files,
        source_files=unchanged.source_files | engines.source_files,
        executables=unchanged.executables,
        launch=Launch(tenant_models=True, arguments=[_NO_MAX_CONNECTION_AGE] * is_stateful),
    )


def _stays_beside_engine(file: str) -> bool:
    """Whether a file of a model with an engine is kept, for Python models to read.

    A library is not, since it could replace the backend that was verified.
    """
    return file != CONFIG_FILE and not file.partition("/")[0].isdecimal() and not file.endswith(".so")
