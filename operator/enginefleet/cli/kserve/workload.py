"""Imports what both kinds of service have: a pod, the model server in it, and the files that it reads."""

from dataclasses import dataclass

from enginefleet.cli.kserve import advice, environment, servers, storage
from enginefleet.cli.kserve.arguments import MORE_ARGUMENTS, read_arguments
from enginefleet.cli.kserve.draft import ModelDraft, ModelServer
from enginefleet.cli.kserve.pod import import_placement, import_resources
from enginefleet.cli.kserve.section import Section

_URI_VARIABLE = "STORAGE_URI"


@dataclass(frozen=True)
class KServeWorkload:
    server: ModelServer
    pod: Section
    container: Section
    mounts: list[storage.Mount]
    model_name: str
    """The name that clients send as `model`, unless an argument says otherwise."""
    placeholders: dict[str, str]
    """The value that KServe substitutes for each Go template in the arguments."""
    through_shell: bool = False


def import_workload(draft: ModelDraft, workload: KServeWorkload) -> None:
    server, pod, container = workload.server, workload.pod, workload.container
    is_llm = server is not ModelServer.TRITON
    container.take("name", str)
    variables = container.mappings("env")
    container.take("env", list)
    values = environment.literal_values(variables)
    arguments = read_arguments(
        container, values | workload.placeholders, draft.notes, through_shell=workload.through_shell
    )
    if is_llm:
        servers.check_task(draft, server, arguments)

    mounts = list(workload.mounts)
    if _URI_VARIABLE in values:
        mounts.append(storage.Mount(f"the variable {_URI_VARIABLE}", values[_URI_VARIABLE]))
    mounts += storage.pvc_mounts(pod, container)
    location = servers.model_location(server, arguments)
    uri = storage.storage_uri(draft, location, mounts, is_repository=not is_llm)
    model_format = "tensorrt-llm" if is_llm else "onnx" if uri.partition("?")[0].endswith(".onnx") else "triton"
    draft.spec = {"modelFormat": {"name": model_format}, "storageUri": uri} | draft.spec

    read = (_URI_VARIABLE, MORE_ARGUMENTS) if workload.through_shell else (_URI_VARIABLE,)
    variables = [variable for variable in variables if str(variable.get("name")) not in values.keys() & read]
    if is_llm or "://" in location:
        others = environment.import_download_variables(draft, variables)
        variables = others if is_llm else variables  # a Python model may need them too
    environment.import_variables(draft, variables)
    _import_initializer(draft, pod)
    import_placement(draft, pod)
    gpus = import_resources(draft, container)

    if is_llm:
        servers.import_limits(draft, arguments)
        draft.notes += servers.model_name_notes(draft, arguments, workload.model_name)
        _finish_language_model(draft, gpus if server is ModelServer.HUGGING_FACE else 0)
    if gpus not in (0, used := draft.llm.get("tensorParallelism", 1)):
        more = "build.llm.tensorParallelism if the model needs more" if is_llm else "`replicas` to use more"
        draft.notes.append(f"its {gpus} GPUs: a pod gets {used}. Raise {more}")
    draft.notes += servers.unused_argument_notes(server, arguments)


def _import_initializer(draft: ModelDraft, pod: Section) -> None:
    download = dict.fromkeys((*advice.CONTAINER, "command", "args", "resources"), "the operator's own pod downloads")
    initializer = pod.item("initContainers", lambda item: item.get("name") == "storage-initializer", download)
    initializer.take("name", str)
    for variable in environment.import_download_variables(draft, initializer.mappings("env")):
        draft.notes.append(f"the variable {variable.get('name')} of {initializer.path}: the download does not read it")
    initializer.take("env", list)


def _finish_language_model(draft: ModelDraft, gpus_in_use: int) -> None:
    """Completes the spec of a language model.

    `gpus_in_use` is for the Hugging Face server, which spreads a model over all its GPUs whatever its arguments say.
    """
    if gpus_in_use > 1:
        draft.llm["tensorParallelism"] = gpus_in_use
    draft.spec["protocol"] = "openai"
    draft.add("build", {"llm": draft.llm} if draft.llm else None)
    draft.notes.insert(0, "its runtime: set `runtime` to one of the chart's that has a tensorrtLlmVersion")
