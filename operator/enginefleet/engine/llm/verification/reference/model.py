"""Implements the forward pass of a decoder in NumPy."""

import math
import re
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from enginefleet.engine.llm.checkpoint import files
from enginefleet.engine.llm.checkpoint.directory import weight_files
from enginefleet.engine.llm.verification.reference import NoReferenceError
from enginefleet.engine.llm.verification.reference.config import GEMMA, GPT2, read_config
from enginefleet.engine.llm.verification.reference.rotary import RotaryEmbedding
from enginefleet.engine.llm.verification.reference.token_tree import TokenTree
from enginefleet.engine.llm.verification.reference.weights import Floats, SafetensorsReader

_QUERIES_AT_ONCE = 256
_HEAD = "lm_head.weight"
# A tensor with any other name would affect the answer in a way that the reference does not compute.
_KNOWN_TENSOR = re.compile(
    r"(.*\.)?((embed_tokens|lm_head|wte|wpe|norm|\w+_layernorm|[qk]_norm|ln_[12f]|\w+_proj|c_attn|c_fc|gate|w[123])"
    r"\.(weight|bias|weight_scale(_inv)?|(input|output|k|v|kv_cache)_scale)|attn\.(masked_)?bias|inv_freq|[kv]_scale)"
)


class ReferenceModel:
    """Runs a checkpoint layer by layer, and reads each weight from disk when it is needed."""

    def __init__(self, directory: Path) -> None:
        self.config = read_config(files.read_json(directory, files.CONFIG))
        self._weights = SafetensorsReader(directory, weight_files(directory, ""))
        if unknown := [name for name in self._weights.sizes if not _KNOWN_TENSOR.fullmatch(name)]:
            raise NoReferenceError(f"the reference does not know the tensor {unknown[0]}")
        self._is_gpt2, self._is_gemma = self.config.model_type == GPT2, self.config.model_type == GEMMA
        self._root = "transformer." * ("transformer.wte.weight" in self._weights) if self._is_gpt2 else "model."
        self._embedding = f"{self._root}{'wte' if self._is_gpt2 else 'embed_tokens'}.weight"

    @property
    def stored_weights(self) -> int:
        return sum(self._weights.sizes.values())

    @property
    def weights_per_token(self) -> int:
        """The number of weights that one token uses, which counts only its active experts."""
        idle = 1 - self.config.num_experts_per_tok / (self.config.experts or math.inf)
        experts = sum(size for name, size in self._weights.sizes.items() if ".experts." in name)
        return self.stored_weights - int(idle * experts)

    def logits(self, tree: TokenTree, nodes: Sequence[int], before_layer: Callable[[], None] = lambda: None) -> Floats:
        """Returns one row for each of the nodes, with the logits of the token that follows it."""
        config, weights, visible = self.config, self._weights, cache(tree.visible)
        state = weights.look_up(self._embedding, tree.tokens)
        if self._is_gpt2:
            state += weights.look_up(f"{self._root}wpe.weight", tree.positions)
        elif self._is_gemma:
            state *= math.sqrt(config.hidden_size)
        for layer in range(config.layers):
            before_layer()
            mask = visible(config.window(layer))
            if self._is_gpt2:
                state = self._gpt2_layer(state, f"{self._root}h.{layer}.", mask)
            else:
                rotation = RotaryEmbedding(config.rope(layer), config.head_size, config.context, tree.positions)
                state = self._layer(state, f"model.layers.{layer}.", mask, rotation)
        last = self._norm(state[list(nodes)], self._root + ("ln_f" if self._is_gpt2 else "norm"))
        return weights.project(last, self._embedding if config.tie_word_embeddings else _HEAD)

    def _layer(self, state: Floats, name: str, mask: NDArray[np.bool_], rotation: RotaryEmbedding) -> Floats:
        attended = self._attention(self._norm(state, f"{name}input_layernorm"), f"{name}self_attn.", mask, rotation)
        if self._is_gemma:
            state = state + self._norm(attended, f"{name}post_attention_layernorm")
            fed = self._feed_forward(self._norm(state, f"{name}pre_feedforward_layernorm"), f"{name}mlp.")
            return state + self._norm(fed, f"{name}post_feedforward_layernorm")
        state = state + attended
        block = "block_sparse_moe." if f"{name}block_sparse_moe.gate.weight" in self._weights else "mlp."
        return state + self._feed_forward(self._norm(state, f"{name}post_attention_layernorm"), name + block)

    def _gpt2_layer(self, state: Floats, name: str, mask: NDArray[np.bool_]) -> Floats:
        joint = self._linear(self._norm(state, f"{name}ln_1"), f"{name}attn.c_attn")
        queries, keys, values = map(self._by_head, np.split(joint, 3, axis=1))
        state = state + self._linear(self._attend(queries, keys, values, mask), f"{name}attn.c_proj")
        inner = self._activate(self._linear(self._norm(state, f"{name}ln_2"), f"{name}mlp.c_fc"))
        return state + self._linear(inner, f"{name}mlp.c_proj")

    def _attention(self, state: Floats, name: str, mask: NDArray[np.bool_], rotation: RotaryEmbedding) -> Floats:
        if f"{name}qkv_proj.weight" in self._weights:
            joint, heads = self._by_head(self._linear(state, f"{name}qkv_proj")), self.config.heads
            queries, keys, values = joint[:heads], *np.split(joint[heads:], 2)
        else:
            queries, keys, values = (self._by_head(self._linear(state, f"{name}{part}_proj")) for part in "qkv")
        if f"{name}q_norm.weight" in self._weights:
            queries, keys = self._norm(queries, f"{name}q_norm"), self._norm(keys, f"{name}k_norm")
        return self._linear(self._attend(rotation(queries), rotation(keys), values, mask), f"{name}o_proj")

    def _attend(self, queries: Floats, keys: Floats, values: Floats, mask: NDArray[np.bool_]) -> Floats:
        heads, tokens, size = queries.shape
        scale, group = 1 / math.sqrt(self.config.query_pre_attn_scalar or size), heads // len(keys)
        attended = np.empty((tokens, heads, size), np.float32)
        for start in range(0, tokens, _QUERIES_AT_ONCE):
            stop = start + _QUERIES_AT_ONCE
            hidden = np.where(mask[start:stop, :stop], np.float32(0), np.float32(-np.inf))
            for head in range(heads):
                scores = (queries[head, start:stop] * scale) @ keys[head // group, :stop].T
                scores += hidden
                attended[start:stop, head] = _softmax(scores) @ values[head // group, :stop]
        return attended.reshape(tokens, -1)

    def _feed_forward(self, state: Floats, name: str) -> Floats:
        if f"{name}gate.weight" in self._weights:
            return self._experts(state, name)
        names = ("w1", "w3", "w2") if f"{name}w1.weight" in self._weights else ("gate_proj", "up_proj", "down_proj")
        if f"{name}gate_up_proj.weight" in self._weights:
            gate, up = np.split(self._linear(state, f"{name}gate_up_proj"), 2, axis=1)
        else:
            gate, up = self._linear(state, name + names[0]), self._linear(state, name + names[1])
        up *= self._activate(gate)
        return self._linear(up, name + names[2])

    def _experts(self, state: Floats, name: str) -> Floats:
        shares = _softmax(self._linear(state, f"{name}gate"))
        np.put_along_axis(shares, np.argsort(shares)[:, : -self.config.num_experts_per_tok], 0, axis=1)
        if self.config.norm_topk_prob:
            shares /= shares.sum(axis=1, keepdims=True)
        mixed = np.zeros_like(state)
        for expert, share in enumerate(shares.T):
            if len(rows := np.flatnonzero(share)):
                mixed[rows] += share[rows, np.newaxis] * self._feed_forward(state[rows], f"{name}experts.{expert}.")
        return mixed

    def _linear(self, state: Floats, name: str) -> Floats:
        weights, matrix = self._weights, f"{name}.weight"
        # GPT-2 stores its matrices transposed.
        return self._with_bias(state @ weights.whole(matrix) if self._is_gpt2 else weights.project(state, matrix), name)

    def _norm(self, state: Floats, name: str) -> Floats:
        if self._is_gpt2:
            state = state - state.mean(axis=-1, keepdims=True)
        state = state / np.sqrt(np.square(state).mean(axis=-1, keepdims=True) + self.config.epsilon)
        state *= self._weights.whole(f"{name}.weight") + (1 if self._is_gemma else 0)
        return self._with_bias(state, name)

    def _with_bias(self, state: Floats, name: str) -> Floats:
        if f"{name}.bias" in self._weights:
            state += self._weights.whole(f"{name}.bias")
        return state

    def _activate(self, state: Floats) -> Floats:
        """Applies SiLU or the tanh form of GELU. Both equal x (1 + tanh f(x)) / 2, which cannot overflow."""
        result = state * np.float32(0.5 if self.config.activation == "silu" else math.sqrt(2 / math.pi))
        if self.config.activation != "silu":
            result *= 1 + 0.044715 * np.square(state)
        np.tanh(result, out=result)
        result += 1
        result *= state
        result /= 2
        return result

    def _by_head(self, state: Floats) -> Floats:
        return state.reshape(len(state), -1, self.config.head_size).swapaxes(0, 1)


def _softmax(scores: Floats) -> Floats:
    """Applies softmax in place. The floor avoids subnormal results, which CPUs multiply many times more slowly."""
    scores -= scores.max(axis=-1, keepdims=True)
    np.exp(np.maximum(scores, -50, out=scores), out=scores)
    scores /= scores.sum(axis=-1, keepdims=True)
    return scores
