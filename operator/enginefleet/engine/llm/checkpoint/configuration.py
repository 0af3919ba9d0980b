"""Reads from a checkpoint's configuration files the facts that its limits and its memory depend on."""

import math
from collections.abc import Callable
from typing import Annotated, TypeVar

from pydantic import BaseModel, Field, ValidationError

from enginefleet.api.spec.llm import CachedLayers, Checkpoint, Dtype
from enginefleet.engine.export_advice import encoder_advice
from enginefleet.engine.llm.checkpoint.decoder.layer_config import MAX_SIZE, LayerConfig
from enginefleet.engine.llm.checkpoint.decoder.totals import read_decoder
from enginefleet.engine.llm.checkpoint.errors import corrupt, unsupported
from enginefleet.engine.llm.checkpoint.families import (
    ENGINE_FAMILIES,
    LLAVA,
    VILA,
    VILA_PROJECTOR,
    VILA_TOWER,
    language_prefix,
)
from enginefleet.engine.llm.checkpoint.files import CONFIG, Json
from enginefleet.engine.llm.checkpoint.quantization import read_quantization, schemes_in
from enginefleet.engine.llm.checkpoint.rope import (
    ENGINE_TYPES,
    check_rope,
    has_rope_by_layer_type,
    rope_type,
    to_v4_rope,
)
from enginefleet.engine.llm.checkpoint.transformers4 import needs_transformers_5, to_v4_config

_ModelType = Annotated[str, Field(pattern=r"^[\w.-]{1,64}$")]
_Size = Annotated[int, Field(gt=0, le=MAX_SIZE)]
_Parsed = TypeVar("_Parsed", bound=BaseModel)
_DTYPES: dict[str, Dtype] = {"float16": "float16", "bfloat16": "bfloat16", "float32": "float32", "auto": "float32"}
_INHERITED = ("dtype", "torch_dtype", "tie_word_embeddings")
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
    "sliding_window": 4096,
}
# A text_config that transformers 4 saved holds only what differs from these.
_DEFAULTS: dict[str, Json] = {"llama": _LLAMA_DEFAULTS, "mistral": _LLAMA_DEFAULTS, "gemma3_text": _GEMMA_DEFAULTS}


class _TopLevelConfig(BaseModel):
    """Holds the keys of config.json that say what kind of model it is."""

    model_type: _ModelType
    architectures: list[_ModelType] | None = None
    quantization_config: Json | None = None
    auto_map: Json | None = None
    text_config: Json | None = None
    vision_config: Json | None = None
    is_encoder_decoder: bool | None = None


class _VisionConfig(BaseModel):
    model_type: _ModelType = _CLIP
    image_size: _Size
    patch_size: _Size
    hidden_size: _Size = 768
    num_hidden_layers: _Size = 12


def check_model_type(config: Json) -> str:
    """Returns the configuration's `model_type`, or refuses a model that is not a text generator."""
    if "model_type" not in config and "architectures" not in config:
        raise corrupt(f"{CONFIG} does not describe a model: it has neither model_type nor architectures")
    top = _parse(_TopLevelConfig, config, CONFIG)
    wraps_a_decoder = (top.text_config or top.vision_config is not None) and not top.is_encoder_decoder
    endings = ("ForCausalLM", "LMHeadModel", *(["ForConditionalGeneration"] if wraps_a_decoder else []))
    if top.model_type not in (LLAVA, VILA) and not any(name.endswith(endings) for name in top.architectures or []):
        named = top.architectures or []
        advice = encoder_advice(config)
        raise unsupported(
            f"serves only decoders that write text: the architectures {named} of {CONFIG} name no text generator"
            " of that kind" + (f". The model is {advice} in the format onnx" if advice else "")
        )
    return top.model_type


def describe_config(
    read: Callable[[str], Json], exported: Json | None = None, by_layer: Json | None = None
) -> Checkpoint:
    """Describes a checkpoint from its configuration alone, so its sizes are estimates.

    `read` returns a JSON file by name. `exported` and `by_layer` are the contents of Model Optimizer's
    hf_quant_config.json and quant_cfg.json.
    """
    config = read(CONFIG)
    model_type, top = check_model_type(config), _parse(_TopLevelConfig, config, CONFIG)
    text, name = _text_config(model_type, config if needs_transformers_5(config) else to_v4_config(config), read)
    if not has_rope_by_layer_type(text):  # each family applies per-layer settings in its own way
        check_rope(to_v4_rope(text))
    vision, visual_tokens = _vision_encoder(model_type, config, read)
    if vision:
        _check_vision_language(text, visual_tokens, vision)
    decoder = read_decoder(text, name)
    quantization = read_quantization(top.quantization_config or text.get("quantization_config"), exported, by_layer)
    # In mixed precision, assume the fewest bits, which the largest matrices have.
    bits = min((scheme.bits for scheme in schemes_in(quantization.name).values()), default=None)
    linear, other = decoder.linear_parameters, decoder.embedding_parameters + _tower_parameters(vision, top)
    kv_heads, head_size = decoder.cached_shape
    is_uniform = decoder.cache == [CachedLayers(layers=decoder.layers, kv_heads=kv_heads, head_size=head_size)]
    return Checkpoint(
        model_type=model_type,
        dtype=_dtype(text),
        context_length=decoder.context,
        layers=decoder.layers,
        heads=decoder.heads,
        kv_heads=kv_heads,
        head_size=head_size,
        parameters=linear + other,
        visual_tokens=visual_tokens,
        image_size=vision.image_size if vision else 0,
        architecture=next(iter(top.architectures or []), None),
        has_own_code=bool(top.auto_map) or None,
        quantization=quantization.name,
        weight_bytes=int(linear * bits / 8) + 2 * other if bits else None,
        attention_window=_common_window(decoder.cache) if text.get("model_type") == "mistral" else None,
        not_for_engines=_setting_lost_in_engine(text) if model_type in ENGINE_FAMILIES else None,
        needs_newer_runtime=quantization.newer_form,
        kv_cache=None if is_uniform else decoder.cache,
        kv_cache_bits=quantization.cache_bits,
        recurrent_state=decoder.state or None,
    )


def _dtype(text: Json) -> Dtype:
    if (name := str(text.get("dtype") or text.get("torch_dtype") or "auto").removeprefix("torch.")) not in _DTYPES:
        raise unsupported(
            f"serves weights in float16, bfloat16 and float32, or quantized, and the weights are {name:.40}"
        )
    return _DTYPES[name]


def _common_window(cache: list[CachedLayers]) -> int | None:
    return cache[0].window if len(cache) == 1 else None


def _text_config(model_type: str, config: Json, read: Callable[[str], Json]) -> tuple[Json, str]:
    """Returns the language model's configuration, and where it was found, for use in error messages."""
    if model_type == VILA:
        return to_v4_config(read(name := language_prefix(VILA) + CONFIG)), name
    if model_type != LLAVA and not config.get("text_config"):
        return config, CONFIG
    inner = config.get("text_config") or {}
    outer = {key: config[key] for key in _INHERITED if key in config and inner.get(key) is None}
    return _DEFAULTS.get(str(inner.get("model_type", "llama")), {}) | inner | outer, f"text_config in {CONFIG}"


def _vision_encoder(model_type: str, config: Json, read: Callable[[str], Json]) -> tuple[_VisionConfig | None, int]:
    """Returns the vision encoder that is built into an engine, if there is one, and its tokens for each image.

    Other vision-language models run on the PyTorch backend, which loads their encoders itself.
    """
    if model_type == LLAVA:
        vision = _parse(_VisionConfig, config.get("vision_config") or {}, f"vision_config in {CONFIG}")
        if vision.model_type != _CLIP:  # the builder drops the first token, which only in CLIP is not a patch
            raise unsupported(f"serves LLaVA only with a {_CLIP}, not {vision.model_type}")
        return vision, (vision.image_size // vision.patch_size) ** 2
    if model_type == VILA:
        vision = _parse(_VisionConfig, read(VILA_TOWER + CONFIG), VILA_TOWER + CONFIG)
        return vision, _projected_side(vision, read(VILA_PROJECTOR + CONFIG)) ** 2
    return None, 0


def _tower_parameters(vision: _VisionConfig | None, top: _TopLevelConfig) -> int:
    """Estimates the parameters of the vision encoder."""
    tower = LayerConfig(vision.model_dump() if vision else top.vision_config or {})
    width = tower("embed_dim", "hidden_size", "vt_hidden_size", "width")
    return 12 * width**2 * tower("num_hidden_layers", "depth", "vt_num_hidden_layers", "layers")


def _setting_lost_in_engine(text: Json) -> str | None:
    """Names a setting that a compiled engine would ignore, if there is one."""
    if (scaling := rope_type(text.get("rope_scaling") or {})) not in ("default", *ENGINE_TYPES):
        return f"the rope type {scaling}"
    if isinstance(types := text.get("layer_types"), list) and any(name != types[0] for name in types):
        return "layer_types that differ"
    neutral = {"partial_rotary_factor": 1, "use_sliding_window": False}
    return next((name for name, value in neutral.items() if text.get(name) not in (None, value)), None)


def _check_vision_language(text: Json, visual_tokens: int, vision: _VisionConfig) -> None:
    if (inner := text.get("model_type", "llama")) not in ("llama", "mistral"):
        raise unsupported(f"serves LLaVA and VILA around llama and mistral, and the model inside is of type {inner}")
    if not visual_tokens:
        raise corrupt(f"the image_size {vision.image_size} is below the patch_size {vision.patch_size}")


def _projected_side(vision: _VisionConfig, projector: Json) -> int:
    """Returns the number of visual tokens along one side of an image, after VILA's projector."""
    side = vision.image_size // vision.patch_size
    projector_type = projector.get("mm_projector_type")
    if projector_type == "mlp_downsample":  # merges 2 x 2 patches, and pads an odd side
        return math.ceil(side / 2)
    if projector_type in ("linear", "mlp2x_gelu"):
        return side
    raise unsupported(f"does not know the number of visual tokens for the mm_projector_type {projector_type!r}")


def _parse(schema: type[_Parsed], fields: Json, name: str) -> _Parsed:
    try:
        return schema.model_validate(fields)
    except ValidationError as error:
        problems = "; ".join(f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}" for problem in error.errors())
        raise unsupported(f"cannot read {name}: {problems}") from error
