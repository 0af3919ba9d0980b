"""Recognizes a model that was given in place of an ONNX file, and says how to export it. The model is never loaded."""

import json
import re
import shlex
from pathlib import Path

from enginefleet.api.schema import Json
from enginefleet.diagnosis import Failure, Reason

CONFIG = "config.json"
LARGEST_CONFIG_BYTES = 16 << 20
_SIGNATURES = {
    rb".{4}\0{4}\{": "safetensors weights",
    rb"PK\x03\x04.{26}[^/]*/(data\.pkl|data/|code/|version|byteorder|archive_format)": "a PyTorch file",
    rb"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46": "a PyTorch file",  # as torch.save wrote before 1.6
    rb"\x89HDF": "Keras weights in HDF5",
    rb"GGUF": "a GGUF file",
}
# Maps the suffix of the class in `architectures` to a description of the model and Optimum's name for its task.
_TASKS = {
    "ForSequenceClassification": ("text classifier", "text-classification"),
    "ForTokenClassification": ("token classifier", "token-classification"),
    "ForQuestionAnswering": ("question-answering model", "question-answering"),
    "ForMaskedLM": ("encoder with a head that fills masks", "fill-mask"),
    "ForImageClassification": ("image classifier", "image-classification"),
    "Model": ("encoder", "feature-extraction"),
}
_CONDITIONAL = "ForConditionalGeneration"
_GENERATORS = ("ForCausalLM", "LMHeadModel", _CONDITIONAL)


def export_command(model: str = "MODEL", task: str = "TASK") -> str:
    export = shlex.join(["optimum-cli", "export", "onnx", "--model", model, "--task", task, "exported"])
    return f'`pip install "optimum-onnx[onnxruntime]" && {export}`'


def export_advice(config: Json, model: str) -> str | None:
    """Returns what a transformers configuration describes and how to serve it, or None for any other JSON.

    `model` is a name on the Hugging Face Hub, or a local directory.
    """
    if not (name := _architecture(config)):
        return None
    if config.get("is_encoder_decoder") and name.endswith(("Model", _CONDITIONAL)):
        return f"a Hugging Face encoder-decoder ({name}). It exports as several graphs, which need a Triton repository"
    if name.endswith(_GENERATORS):
        return f"a Hugging Face language model ({name}), which needs no ONNX file: set modelFormat.name: tensorrt-llm"
    return (
        encoder_advice(config, model) or f"a Hugging Face checkpoint ({name}). Export it with {export_command(model)}"
    )


def encoder_advice(config: Json, model: str = "DIRECTORY") -> str | None:
    """Returns the export command for a model that exports as one ONNX file, or None for any other."""
    name = _architecture(config) or ""
    if name.endswith(_GENERATORS) or (config.get("is_encoder_decoder") and name.endswith("Model")):
        return None
    for kind, task in (found for ending, found in _TASKS.items() if name.endswith(ending)):
        command = export_command(model, task)
        return f"a Hugging Face {kind} ({name}). Export it with {command}, and use exported/model.onnx"
    return None


def _architecture(config: Json) -> str | None:
    names = config.get("architectures")
    name = names[0] if isinstance(names, list) and names else config.get("model_type")
    return name if isinstance(name, str) and re.fullmatch(r"[\w-]{1,80}", name) else None


def advice_from(config: Path, model: str) -> str | None:
    """Returns `export_advice` for a config.json, or None if the file cannot be read."""
    try:
        with config.open("rb") as file:
            content = json.loads(file.read(LARGEST_CONFIG_BYTES))
    except (OSError, ValueError, RecursionError):
        return None
    return export_advice(content, model) if isinstance(content, dict) else None


def other_format(path: Path) -> str | None:
    """Names the format of a file that did not load as ONNX, from its first bytes. Returns None if it is unknown."""
    with path.open("rb") as file:
        start = file.read(512)
    kind = next((kind for signature, kind in _SIGNATURES.items() if re.match(signature, start, re.DOTALL)), None)
    return kind or ("a checkpoint's configuration" if advice_from(path, "") else None)


def not_onnx(what: str, advice: str | None) -> Failure:
    """Returns the failure for a model in another format, with general advice if there is no specific one."""
    if advice:
        return Failure(Reason.NOT_ONNX, f"{what}. The model is {advice}")
    unknown = (
        f"Export a Hugging Face checkpoint with {export_command()}, or another PyTorch model with torch.onnx.export"
    )
    return Failure(Reason.NOT_ONNX, f"{what}. {unknown}")
