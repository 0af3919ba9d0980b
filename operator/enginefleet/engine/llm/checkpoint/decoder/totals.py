"""Adds up a decoder's layers into its parameters, its KV cache and its recurrent state."""

from collections import Counter
from dataclasses import dataclass

from enginefleet.api.spec.llm import CachedLayers
from enginefleet.engine.llm.checkpoint.decoder.layer_config import MAX_SIZE, LayerConfig
from enginefleet.engine.llm.checkpoint.decoder.layer_types import hybrid_pattern, hybrid_sublayer, sublayers_of
from enginefleet.engine.llm.checkpoint.decoder.sublayers import head_size_of, heads_of
from enginefleet.engine.llm.checkpoint.errors import corrupt, unsupported
from enginefleet.engine.llm.checkpoint.files import Json

_WIDTH = ("hidden_size", "n_embd", "d_model")
_LAYERS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
_HEADS = ("num_attention_heads", "n_head", "n_heads")
_CONTEXT = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "model_max_length")
_LAYER_LISTS = ("layer_types", "layers_block_type", "block_configs")
_TIED_BY_DEFAULT = ("gpt2", "gpt_bigcode", "gemma", "starcoder2", "cohere", "opt", "bloom")
_MAX_LAYERS, _MAX_CACHE_SHAPES, _MAX_PARAMETERS = 4096, 16, 10**15


@dataclass(frozen=True)
class DecoderTotals:
    """Holds the sizes of a whole decoder."""

    layers: int
    heads: int
    context: int
    linear_parameters: int
    embedding_parameters: int
    cache: list[CachedLayers]
    """The layers with a KV cache, grouped by its shape, with the most common shape first."""
    state: int
    """The number of values that the recurrent layers keep for each sequence."""
    cached_shape: tuple[int, int]
    """The most common number of KV heads, and their size."""


def read_decoder(config: Json, name: str) -> DecoderTotals:
    """Returns the totals for a language model's configuration. `name` names that file in error messages."""
    config = {key: int(v) if isinstance(v, float) and v.is_integer() else v for key, v in config.items()}
    width, heads, vocabulary = (_required(config, names, name) for names in (_WIDTH, _HEADS, ("vocab_size",)))
    pattern, settings = hybrid_pattern(config), LayerConfig(config)
    layers = len(pattern) if pattern else _count_layers(config, name)
    if layers > _MAX_LAYERS:
        raise unsupported(f"reads models of up to {_MAX_LAYERS} layers, and {name} has {layers}")
    by_layer = [LayerConfig(config, layer) for layer in range(layers)]
    if pattern:
        found = list(map(hybrid_sublayer, by_layer, pattern))
    else:
        found = [sublayer for layer in by_layer for sublayer in sublayers_of(layer, layers)]
    kinds = Counter(sublayer.cache for sublayer in found if sublayer.cache).most_common(_MAX_CACHE_SHAPES)
    cache = [kind.replace(layers=count) for kind, count in kinds]

    is_tied = config.get("tie_word_embeddings", settings.model_type.startswith(_TIED_BY_DEFAULT))
    embeddings = width * vocabulary * (1 if is_tied else 2)
    embeddings += (
        layers * settings("hidden_size_per_layer_input") * (settings("vocab_size_per_layer_input") + 3 * width)
    )
    linear, state = sum(sublayer.parameters for sublayer in found), sum(sublayer.state for sublayer in found)
    if linear + embeddings + state > _MAX_PARAMETERS:
        raise unsupported(f"reads models of up to {_MAX_PARAMETERS:.0e} parameters, and {name} describes more")
    return DecoderTotals(
        layers=layers,
        heads=heads,
        context=_context(config, name),
        linear_parameters=linear,
        embedding_parameters=embeddings,
        cache=cache,
        state=state,
        cached_shape=(cache[0].kv_heads, cache[0].head_size) if cache else (heads_of(settings), head_size_of(settings)),
    )


def _count_layers(config: Json, name: str) -> int:
    listed = next((value for key in _LAYER_LISTS if isinstance(value := config.get(key), list) and value), None)
    return len(listed) if listed and not LayerConfig(config)(*_LAYERS) else _required(config, _LAYERS, name)


def _context(config: Json, name: str) -> int:
    stated = next((value for key in _CONTEXT if isinstance(value := config.get(key), int) and value > 0), None)
    if not stated:
        raise _missing_setting(_CONTEXT, name)
    return min(stated, MAX_SIZE)


def _required(config: Json, names: tuple[str, ...], name: str) -> int:
    key = next((key for key in names if config.get(key) is not None), names[0])
    if isinstance(value := config.get(key), str) or (isinstance(value, int | float) and value <= 0):
        raise corrupt(f"{name} does not describe a model: {key} is {value!r:.40}, and must be a number above 0")
    if not (isinstance(value, int) and value <= MAX_SIZE):
        raise _missing_setting(names, name)
    return value


def _missing_setting(names: tuple[str, ...], name: str) -> Exception:
    return unsupported(
        f"needs {names[0]} to work out limits and memory, as one whole number up to {MAX_SIZE:,},"
        f" and {name} has no such value"
    )
