"""Read the facts that limits and memory depend on from a checkpoint's configuration files."""

import math
from collections.abc import Callable
from typing import Annotated, TypeVar

from pydantic import AliasChoices, BaseModel, Field, ValidationError

from enginefleet.api.llm import Checkpoint, Dtype
from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.llm.families import LLAVA, VILA, VILA_PROJECTOR, VILA_TOWER, language_part
from enginefleet.engine.llm.files import CONFIG, Json

_Size = Annotated[int, Field(gt=0, le=1 << 24)]
_ModelType = Annotated[str, Field(pattern=r"^[\w.-]{1,64}$")]
_Parsed = TypeVar("_Parsed", bound=BaseModel)
_DTYPES: dict[str | None, Dtype] = {"float16": "float16", "bfloat16": "bfloat16", "float32": "float32", None: "float32"}
_CLIP = "clip_vision_model"
# LLaVA's text_config holds only what differs from Llama's defaults, which are those of the 7B model.
_LLAMA_DEFAULTS = {
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "vocab_size": 32000,
}


class _Kind(BaseModel):
    model_type: _ModelType
    architectures: list[str] | None = None
    quantization_config: Json | None = None
    auto_map: Json | None = None
    text_config: Json = {}
    vision_config: Json | None = None


class _Language(BaseModel):
    hidden_size: _Size = Field(validation_alias=AliasChoices("hidden_size", "n_embd"))
    layers: _Size = Field(validation_alias=AliasChoices("num_hidden_layers", "n_layer"))
    heads: _Size = Field(validation_alias=AliasChoices("num_attention_heads", "n_head"))
    context: _Size = Field(validation_alias=AliasChoices("max_position_embeddings", "n_positions"))
    dtype: str | None = Field(None, validation_alias=AliasChoices("dtype", "torch_dtype"))
    vocab_size: _Size
    num_key_value_heads: _Size | None = None
    head_dim: _Size | None = None
    intermediate_size: _Size | None = None
    tie_word_embeddings: bool = False


class _Vision(BaseModel):
    model_type: _ModelType = _CLIP
    image_size: _Size
    patch_size: _Size
    hidden_size: _Size = 768
    num_hidden_layers: _Size = 12


def check_kind(config: Json) -> str:
    """The model's type, if it is a kind of model that can be served at all."""
    kind = _parse(_Kind, config, CONFIG)
    if kind.quantization_config:
        method = kind.quantization_config.get("quant_method", "an unnamed method")
        raise _unsupported(f"the checkpoint is quantised with {method}; only unquantised weights are supported")
    if kind.auto_map:
        raise _unsupported(f"{CONFIG} has an auto_map, which asks to run the checkpoint's own code")
    if kind.model_type in (LLAVA, VILA):
        return kind.model_type
    if kind.vision_config is not None:
        raise _unsupported(f"of vision-language models, only LLaVA and VILA are supported, not {kind.model_type}")
    if not any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in kind.architectures or []):
        raise _unsupported(f"the architectures {kind.architectures or []} of {CONFIG} name no text generator")
    return kind.model_type


def read_facts(read: Callable[[str], Json]) -> Checkpoint:
    """`read` gives a JSON file by its name. The number of parameters is an estimate."""
    config = read(CONFIG)
    model_type = check_kind(config)
    text, name = config, CONFIG
    vision, visual_tokens = None, 0
    if model_type == LLAVA:
        outer = {key: config[key] for key in ("dtype", "torch_dtype") if key in config}
        text, name = _LLAMA_DEFAULTS | outer | config.get("text_config", {}), f"text_config in {CONFIG}"
        vision = _parse(_Vision, config.get("vision_config") or {}, f"vision_config in {CONFIG}")
        if vision.model_type != _CLIP:  # the builder drops the first token, which only in CLIP is not a patch
            raise _unsupported(f"LLaVA's vision encoder must be {_CLIP}, not {vision.model_type}")
        visual_tokens = (vision.image_size // vision.patch_size) ** 2
    elif model_type == VILA:
        text = read(name := language_part(VILA) + CONFIG)
        vision = _parse(_Vision, read(VILA_TOWER + CONFIG), VILA_TOWER + CONFIG)
        visual_tokens = _projected_side(vision, read(VILA_PROJECTOR + CONFIG)) ** 2
    if vision:
        _check_vision_language(text, visual_tokens, vision)
    language = _parse(_Language, text, name)
    if language.dtype not in _DTYPES:
        raise _unsupported(f"the weights are {language.dtype}; only float16, bfloat16 and float32 are supported")
    head_size = language.head_dim or language.hidden_size // language.heads
    kv_heads = language.num_key_value_heads or language.heads
    tower = 12 * vision.hidden_size**2 * vision.num_hidden_layers if vision else 0
    return Checkpoint(
        model_type=model_type,
        dtype=_DTYPES[language.dtype],
        context_length=language.context,
        layers=language.layers,
        heads=language.heads,
        kv_heads=kv_heads,
        head_size=head_size,
        parameters=_estimate_parameters(language, kv_heads, head_size) + tower,
        visual_tokens=visual_tokens,
        image_size=vision.image_size if vision else 0,
    )


def _check_vision_language(text: Json, visual_tokens: int, vision: _Vision) -> None:
    if (inner := text.get("model_type", "llama")) not in ("llama", "mistral"):
        raise _unsupported(f"the language model inside is of type {inner}; the converter takes llama and mistral")
    if not visual_tokens:
        message = f"the image_size {vision.image_size} is below the patch_size {vision.patch_size}"
        raise Failure(Reason.CORRUPT_CHECKPOINT, message)


def _projected_side(vision: _Vision, projector: Json) -> int:
    side = vision.image_size // vision.patch_size
    kind = projector.get("mm_projector_type")
    if kind == "mlp_downsample":  # joins 2 x 2 patches, and pads an odd side
        return math.ceil(side / 2)
    if kind in ("linear", "mlp2x_gelu"):
        return side
    raise _unsupported(f"the number of visual tokens is not known for the mm_projector_type {kind!r}")


def _estimate_parameters(model: _Language, kv_heads: int, head_size: int) -> int:
    """Of a dense model. Without an intermediate_size it is GPT-2's shape: no gate, and tied embeddings."""
    attention = 2 * (model.heads + kv_heads) * head_size
    feed_forward = 3 * model.intermediate_size if model.intermediate_size else 8 * model.hidden_size
    embeddings = model.vocab_size * (1 if model.tie_word_embeddings or not model.intermediate_size else 2)
    return model.hidden_size * (model.layers * (attention + feed_forward) + embeddings)


def _parse(kind: type[_Parsed], fields: Json, name: str) -> _Parsed:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        faults = "; ".join(f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors())
        raise Failure(Reason.CORRUPT_CHECKPOINT, f"{name} does not describe a model: {faults}") from error


def _unsupported(message: str) -> Failure:
    return Failure(Reason.UNSUPPORTED_MODEL, message)
