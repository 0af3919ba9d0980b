"""Generates the Triton repository that serves a compiled TensorRT-LLM engine."""

from pathlib import Path

from enginefleet.api.interface import Interface
from enginefleet.api.spec.llm import Checkpoint
from enginefleet.engine.llm import image
from enginefleet.engine.llm.build_commands import LANGUAGE_ENGINE, VISION_ENGINE
from enginefleet.engine.llm.checkpoint import files
from enginefleet.engine.llm.checkpoint.families import language_prefix
from enginefleet.engine.llm.checkpoint.transformers4 import runtime_files
from enginefleet.engine.llm.planning.limits import LlmLimits
from enginefleet.engine.llm.repository import engine_steps
from enginefleet.engine.llm.repository.ensemble import render_configs
from enginefleet.engine.triton.repository import Launch, Repository

_TRITON_POOL_BYTES = 64 << 20  # Triton's default

# The image's encoder initializes MPI when it imports TensorRT-LLM. Only the first rank loads the encoder, so it
# must not join Triton's MPI job.
_WRAPPER = '''"""Written by enginefleet: runs the stock encoder outside the MPI job of the Triton that started it."""

import os

for name in [name for name in os.environ if name.startswith(("OMPI_", "ORTE_", "PMIX_", "PMI_"))]:
    del os.environ[name]

import stock_encoder


class TritonPythonModel(stock_encoder.TritonPythonModel):
    """The image's own encoder."""
'''
# The image's encoder sends one response for each image, but Triton needs one for each request.
_SEVERAL_IMAGES = """
    def postprocess_output_tensors(self, features, requests, batch_sizes, image_counts, skipped, others):
        responses, start = [], 0
        for request, count in zip(requests, image_counts):
            table = features[start : start + count].reshape(1, -1, features.shape[-1])
            responses += super().postprocess_output_tensors(table, [request], [1], [1], [False], others)
            start += count
        return responses
"""


def engine_repository(
    name: str, checkpoint: Checkpoint, limits: LlmLimits, interface: Interface, engine: Path, source: Path
) -> Repository:
    prefix = language_prefix(checkpoint.model_type)
    present = [file for file in (files.CONFIG, *files.TOKENIZER_FILES) if (source / (prefix + file)).is_file()]
    tokenizer = runtime_files(source, {f"{engine_steps.TOKENIZER_FILES}/{file}": prefix + file for file in present})
    engines = {LANGUAGE_ENGINE: engine_steps.ENGINE_FILES} | (
        {VISION_ENGINE: engine_steps.VISION_FILES} if limits.images else {}
    )
    configs = render_configs(name, interface, engine_steps.ensemble_steps(interface, limits))
    return Repository(
        texts=configs | _model_code(limits) | tokenizer.texts,
        engine_files={
            f"{place}/{file}": f"{built}/{file}"
            for built, place in engines.items()
            for file in files.list_files(engine / built)
        },
        source_files=tokenizer.source_files,
        launch=Launch(
            ranks=limits.tensor_parallelism,
            sharded_model=engine_steps.ENGINE,
            arguments=_pool_flags(checkpoint, limits),
            environment=image.ENVIRONMENT,
        ),
    )


def _model_code(limits: LlmLimits) -> dict[str, str]:
    """Returns the code of the Python steps, which is copied from the image."""
    code = image.model_code("inflight_batcher_llm/preprocessing", engine_steps.PREPROCESSING)
    code |= image.model_code("inflight_batcher_llm/postprocessing", engine_steps.POSTPROCESSING)
    if limits.images:
        code |= image.model_code("multimodal/multimodal_encoders", engine_steps.VISION)
        entry = f"{engine_steps.VISION}/1/model.py"
        wrapper = _WRAPPER + (_SEVERAL_IMAGES if limits.images > 1 else "")
        code |= {f"{engine_steps.VISION}/1/stock_encoder.py": code[entry], entry: wrapper}
    return code


def _pool_flags(checkpoint: Checkpoint, limits: LlmLimits) -> list[str]:
    """Returns the flag that sizes Triton's CUDA memory pool, if the model takes images.

    Prompt tables pass from the encoder to the engine through that pool. It must hold two batches' tables, since the
    next is made while one is in use.
    """
    table_bytes = limits.prompt_table * checkpoint.heads * checkpoint.head_size * 2
    return [f"--cuda-memory-pool-byte-size=0:{_TRITON_POOL_BYTES + 2 * table_bytes}"] if table_bytes else []
