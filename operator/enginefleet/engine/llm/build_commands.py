"""Builds the commands that turn a checkpoint into engines. Their paths are relative to the work directory."""

from dataclasses import dataclass
from pathlib import Path

from enginefleet.engine.llm import image
from enginefleet.engine.llm.checkpoint.families import ENGINE_FAMILIES, LLAVA, language_prefix
from enginefleet.engine.llm.planning.limits import LlmLimits
from enginefleet.engine.task import ENGINE_DIRECTORY, TIMING_CACHE_FILE

CONVERTED = "converted"
LANGUAGE_ENGINE, VISION_ENGINE = "language", "vision"


@dataclass(frozen=True)
class BuildCommand:
    """Holds one command, the progress message for it, and the files that it needs in the image."""

    phase: str
    command: list[str]
    needs: tuple[Path, ...] = ()


def checkpoint_name(model_type: str) -> str:
    """Returns the name of the directory in which the tools find the checkpoint.

    The converter picks the weights' layout by looking for "llava" or "vila" in the path, so the user's path is not
    used.
    """
    return "llava" if model_type == LLAVA else "checkpoint"


def build_commands(model_type: str, limits: LlmLimits, *, verbose: bool = False) -> list[BuildCommand]:
    """Returns the commands in order. The vision encoder comes first, because it is the quickest to fail."""
    encoder = ENGINE_FAMILIES[model_type].encoder
    vision = [_build_encoder(model_type, encoder, limits)] if encoder else []
    return [*vision, _convert(model_type, limits), _compile(limits, verbose)]


def _convert(model_type: str, limits: LlmLimits) -> BuildCommand:
    family = ENGINE_FAMILIES[model_type]
    script = image.EXAMPLES / family.converter / "convert_checkpoint.py"
    # VILA's language model is a plain Llama in a directory of its own, which converts without VILA's code.
    model = Path(checkpoint_name(model_type), language_prefix(model_type))
    flags = _flags(model_dir=model, output_dir=CONVERTED, dtype=limits.dtype, tp_size=limits.tensor_parallelism)
    return BuildCommand(
        "Converting the checkpoint", [image.PYTHON, str(script), *flags, *family.converter_flags], (script,)
    )


def _compile(limits: LlmLimits, verbose: bool) -> BuildCommand:
    flags = _flags(
        checkpoint_dir=CONVERTED,
        output_dir=f"{ENGINE_DIRECTORY}/{LANGUAGE_ENGINE}",
        gemm_plugin="auto",
        max_batch_size=limits.max_batch_size,
        max_input_len=limits.max_input_len,
        max_seq_len=limits.max_seq_len,
        max_num_tokens=limits.max_num_tokens,
        max_multimodal_len=limits.prompt_table,
        input_timing_cache=TIMING_CACHE_FILE,
        output_timing_cache=TIMING_CACHE_FILE,
        **({"log_level": "verbose"} if verbose else {}),
    )
    return BuildCommand("Building the language model", [image.BUILD_TOOL, *flags])


def _build_encoder(model_type: str, encoder: str, limits: LlmLimits) -> BuildCommand:
    script = image.EXAMPLES / "multimodal/build_multimodal_engine.py"
    source = {"vila_path": image.VILA_SOURCE} if encoder == "vila" else {}
    flags = _flags(
        model_type=encoder,
        model_path=checkpoint_name(model_type),
        output_dir=f"{ENGINE_DIRECTORY}/{VISION_ENGINE}",
        max_batch_size=limits.encoder_batch,
        **source,
    )
    return BuildCommand("Building the vision encoder", [image.PYTHON, str(script), *flags], (script, *source.values()))


def _flags(**values: object) -> list[str]:
    return [word for name, value in values.items() for word in (f"--{name}", str(value))]
