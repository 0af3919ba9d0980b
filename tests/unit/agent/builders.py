"""Builds the assignments and assigned engines that the agent's tests use."""

from enginefleet.agent.assigned import AssignedEngine
from enginefleet.api.gpunode import Assignment, EngineOrder, Gpu
from enginefleet.api.revision import CONVERTER_VERSION, Revision
from enginefleet.api.runtime import Runtime

RUNTIME = Runtime(triton_image="triton.test/server:25.08", tensorrt_version="10.13.2.6")
GPUS = [Gpu(uuid=uuid, product="NVIDIA L4", sm=89, gpu_class="l4-sm89", memory_mib=10240) for uuid in "ab"]
COMPILE = EngineOrder(gpu_class="l4-sm89", compile=True)


def assignment(name="m", engine=COMPILE, gpus=1, **fields):
    options = {"llm": {"tensor_parallelism": gpus}}
    revision = Revision(engine=options, name=f"{name}-1", runtime_name="default", runtime=RUNTIME, source_digest=name)
    digest = fields["sources"][0].digest if fields.get("sources") else name
    revision = revision.replace(conversion=CONVERTER_VERSION, source_digest=digest, model_digest=name)
    fields = {"token": f"token of {name}", "owner": name} | fields
    return Assignment(namespace="team", model=name, revision=revision, engines=[engine], **fields)


def order(name="m", engine=COMPILE, driver="580", **fields):
    return AssignedEngine(assignment(name, engine, **fields), engine, GPUS, driver)
