"""Read the facts that limits and memory depend on from a checkpoint's configuration files."""

import math
from collections.abc import Callable
from typing import Annotated, TypeVar

from pydantic import AliasChoices, BaseModel, Field, ValidationError

from enginefleet.api.llm import Checkpoint, Dtype
from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.llm.decoder import Decoder, Size
from enginefleet.engine.llm.families import FAMILIES, LLAVA, VILA, VILA_PROJECTOR, VILA_TOWER, language_part
from enginefleet.engine.llm.files import CONFIG, Json
from enginefleet.engine.llm.older_form import older_config
from enginefleet.engine.llm.quantisation import SCHEMES, scheme_of
from enginefleet.engine.llm.rope import ENGINE_TYPES, check_rope, kind_of

_ModelType = Annotated[str, Field(pattern=r"^[\w.-]{1,64}$")]
_Parsed = TypeVar("_Parsed", bound=BaseModel)
_DTYPES: dict[str | None, Dtype] = {"float16": "float16", "bfloat16": "bfloat16", "float32": "float32", None: "float32"}
_CLIP = "clip_vision_model"
_LLAMA_DEFAULTS = {
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "vocab_size": 32000,
}
_GEMMA_DEFAULTS = {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "vocab_size": 262208,
    "tie_word_embeddings": True,
}
# A text_config that transformers 4 saved holds only what differs from these.
_DEFAULTS: dict[str, Json] = {"llama": _LLAMA_DEFAULTS, "mistral": _LLAMA_DEFAULTS, "gemma3_text": _GEMMA_DEFAULTS}


class _Kind(BaseModel):
    model_type: _ModelType
    architectures: list[_ModelType] | None = None
    quantization_config: Json | None = None
    auto_map: Json | None = None
    text_config: Json = {}
    vision_config: Json | None = None


class _Tower(BaseModel):
    hidden_size: Size = Field(768, validation_alias=AliasChoices("embed_dim", "hidden_size"))
    num_hidden_layers: Size = Field(12, validation_alias=AliasChoices("num_hidden_layers", "depth"))


class _Vision(_Tower):
    model_type: _ModelType = _CLIP
    image_size: Size
    patch_size: Size


def check_kind(config: Json) -> str:
    """The model's type, if it is a kind of model that can be served at all."""
    kind = _parse(_Kind, config, CONFIG)
    endings = ("ForCausalLM", "LMHeadModel", *(["ForConditionalGeneration"] if kind.vision_config is not None else []))
    if kind.model_type not in (LLAVA, VILA) and not any(name.endswith(endings) for name in kind.architectures or []):
        raise _unsupported(f"the architectures {kind.architectures or []} of {CONFIG} name no text generator")
    return kind.model_type


def read_facts(read: Callable[[str], Json], exported: Json | None = None) -> Checkpoint:
    """`read` gives a JSON file by its name, and `exported` is hf_quant_config.json. The sizes are estimates."""
    config = read(CONFIG)
    model_type, kind = check_kind(config), _parse(_Kind, config, CONFIG)
    text, name = _language_settings(model_type, older_config(config), read)
    check_rope(text)
    vision, visual_tokens = _encoder(model_type, config, read)
    if vision:
        _check_vision_language(text, visual_tokens, vision)
    language = _parse(Decoder, text, name)
    if language.dtype not in _DTYPES:
        raise _unsupported(f"the weights are {language.dtype}; only float16, bfloat16 and float32 are supported")
    quantization = scheme_of(kind.quantization_config or text.get("quantization_config"), exported)
    linear, other = language.linear_parameters, language.embedding_parameters + _tower_parameters(vision, kind)
    kv_heads, head_size = language.cached_shape
    return Checkpoint(
        model_type=model_type,
        dtype=_DTYPES[language.dtype],
        context_length=language.context,
        layers=language.layers,
        heads=language.heads,
        kv_heads=kv_heads,
        head_size=head_size,
        parameters=linear + other,
        visual_tokens=visual_tokens,
        image_size=vision.image_size if vision else 0,
        architecture=next(iter(kind.architectures or []), None),
        has_own_code=bool(kind.auto_map) or None,
        quantization=quantization,
        weight_bytes=int(linear * SCHEMES[quantization].bits / 8) + 2 * other if quantization else None,
        attention_window=language.sliding_window if text.get("model_type") == "mistral" else None,
        not_for_engines=_lost_in_an_engine(text) if model_type in FAMILIES else None,
    )


def _language_settings(model_type: str, config: Json, read: Callable[[str], Json]) -> tuple[Json, str]:
    """With the name of their place."""
    if model_type == VILA:
        return older_config(read(name := language_part(VILA) + CONFIG)), name
    if model_type != LLAVA and not config.get("text_config"):
        return config, CONFIG
    inner = config.get("text_config", {})
    outer = {key: config[key] for key in ("dtype", "torch_dtype") if key in config}
    return _DEFAULTS.get(str(inner.get("model_type", "llama")), {}) | outer | inner, f"text_config in {CONFIG}"


def _encoder(model_type: str, config: Json, read: Callable[[str], Json]) -> tuple[_Vision | None, int]:
    """One that is built into an engine, and its tokens for each image. PyTorch's backend brings its own."""
    if model_type == LLAVA:
        vision = _parse(_Vision, config.get("vision_config") or {}, f"vision_config in {CONFIG}")
        if vision.model_type != _CLIP:  # the builder drops the first token, which only in CLIP is not a patch
            raise _unsupported(f"LLaVA's vision encoder must be {_CLIP}, not {vision.model_type}")
        return vision, (vision.image_size // vision.patch_size) ** 2
    if model_type == VILA:
        vision = _parse(_Vision, read(VILA_TOWER + CONFIG), VILA_TOWER + CONFIG)
        return vision, _projected_side(vision, read(VILA_PROJECTOR + CONFIG)) ** 2
    return None, 0


def _tower_parameters(vision: _Vision | None, kind: _Kind) -> int:
    tower = vision or (kind.vision_config and _parse(_Tower, kind.vision_config, f"vision_config in {CONFIG}"))
    return 12 * tower.hidden_size**2 * tower.num_hidden_layers if tower else 0


def _lost_in_an_engine(text: Json) -> str | None:
    if (scaling := kind_of(text.get("rope_scaling") or {})) not in ("default", *ENGINE_TYPES):
        return f"the rope type {scaling}"
    neutral = {"partial_rotary_factor": 1, "use_sliding_window": False}
    return next((name for name, value in neutral.items() if text.get(name) not in (None, value)), None)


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


def _parse(kind: type[_Parsed], fields: Json, name: str) -> _Parsed:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        faults = "; ".join(f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors())
        raise Failure(Reason.CORRUPT_CHECKPOINT, f"{name} does not describe a model: {faults}") from error


def _unsupported(message: str) -> Failure:
    return Failure(Reason.UNSUPPORTED_MODEL, message)
