"""What a language model's layers come to: its weights, its KV cache and its recurrent state. Pure."""

from collections import Counter
from dataclasses import dataclass

from enginefleet.api.spec.llm import CachedLayers
from enginefleet.engine.llm.checkpoint.decoder.layer_config import LARGEST_SIZE, LayerConfig
from enginefleet.engine.llm.checkpoint.decoder.layer_types import hybrid_pattern, hybrid_sublayer, sublayers_of
from enginefleet.engine.llm.checkpoint.decoder.sublayers import head_size_of, heads_of
from enginefleet.engine.llm.checkpoint.errors import corrupt, unsupported
from enginefleet.engine.llm.checkpoint.files import Json

_WIDTH = ("hidden_size", "n_embd", "d_model")
_LAYERS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
_HEADS = ("num_attention_heads", "n_head", "n_heads")
_CONTEXT = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "model_max_length")
_LISTS_OF_LAYERS = ("layer_types", "layers_block_type", "block_configs")
_TIED_UNLESS_STATED = ("gpt2", "gpt_bigcode", "gemma", "starcoder2", "cohere", "opt", "bloom")
_MOST_LAYERS, _MOST_KINDS_OF_CACHE, _MOST_PARAMETERS = 4096, 16, 10**15


@dataclass(frozen=True)
class DecoderTotals:
    layers: int
    heads: int
    context: int
    linear_parameters: int
    embedding_parameters: int
    cache: list[CachedLayers]
    """The commonest kind first."""
    state: int
    """The values that recurrent layers keep for each sequence."""
    cached_shape: tuple[int, int]
    """The KV heads and their width, in most of the layers that have any."""


def read_decoder(config: Json, name: str) -> DecoderTotals:
    """`name` says where the settings are from."""
    config = {key: int(v) if isinstance(v, float) and v.is_integer() else v for key, v in config.items()}
    width, heads, vocabulary = (_required(config, names, name) for names in (_WIDTH, _HEADS, ("vocab_size",)))
    pattern, sizes = hybrid_pattern(config), LayerConfig(config)
    layers = len(pattern) if pattern else _count_layers(config, name)
    if layers > _MOST_LAYERS:
        raise unsupported(f"reads models of up to {_MOST_LAYERS} layers, and {name} has {layers}")
    each = [LayerConfig(config, layer) for layer in range(layers)]
    if pattern:
        found = list(map(hybrid_sublayer, each, pattern))
    else:
        found = [block for layer in each for block in sublayers_of(layer, layers)]
    kinds = Counter(block.cache for block in found if block.cache).most_common(_MOST_KINDS_OF_CACHE)
    cache = [kind.replace(layers=count) for kind, count in kinds]

    is_tied = config.get("tie_word_embeddings", sizes.model_type.startswith(_TIED_UNLESS_STATED))
    embeddings = width * vocabulary * (1 if is_tied else 2)
    embeddings += layers * sizes("hidden_size_per_layer_input") * (sizes("vocab_size_per_layer_input") + 3 * width)
    linear, state = sum(block.parameters for block in found), sum(block.state for block in found)
    if linear + embeddings + state > _MOST_PARAMETERS:
        raise unsupported(f"reads models of up to {_MOST_PARAMETERS:.0e} parameters, and {name} describes more")
    return DecoderTotals(
        layers=layers,
        heads=heads,
        context=_context(config, name),
        linear_parameters=linear,
        embedding_parameters=embeddings,
        cache=cache,
        state=state,
        cached_shape=(cache[0].kv_heads, cache[0].head_size) if cache else (heads_of(sizes), head_size_of(sizes)),
    )


def _count_layers(config: Json, name: str) -> int:
    listed = next((value for key in _LISTS_OF_LAYERS if isinstance(value := config.get(key), list) and value), None)
    return len(listed) if listed and not LayerConfig(config)(*_LAYERS) else _required(config, _LAYERS, name)


def _context(config: Json, name: str) -> int:
    stated = next((value for key in _CONTEXT if isinstance(value := config.get(key), int) and value > 0), None)
    if not stated:
        raise _missing_setting(_CONTEXT, name)
    return min(stated, LARGEST_SIZE)


def _required(config: Json, names: tuple[str, ...], name: str) -> int:
    key = next((key for key in names if config.get(key) is not None), names[0])
    if isinstance(value := config.get(key), str) or (isinstance(value, int | float) and value <= 0):
        raise corrupt(f"{name} does not describe a model: {key} is {value!r:.40}, and must be a number above 0")
    if not (isinstance(value, int) and value <= LARGEST_SIZE):
        raise _missing_setting(names, name)
    return value


def _missing_setting(names: tuple[str, ...], name: str) -> Exception:
    return unsupported(
        f"needs {names[0]} to work out limits and memory, as one whole number up to {LARGEST_SIZE:,},"
        f" and {name} does not give it so"
    )
