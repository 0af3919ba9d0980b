"""What an engine computes: a Llama, Qwen or GPT-2, with a KV cache. It shares no code with the product.

Like TensorRT-LLM, it reads its configuration as transformers 4 does, and so passes over `rope_parameters`.
"""

import json
from pathlib import Path

import numpy as np

_STORED = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}

Cache = list[np.ndarray]
"""For each layer, [keys and values, heads, tokens, head size]."""


def read_tensors(directory: Path) -> dict[str, np.ndarray]:
    tensors = {}
    for path in directory.glob("*.safetensors"):
        data = path.read_bytes()
        start = 8 + int.from_bytes(data[:8], "little")
        for name, entry in json.loads(data[8:start]).items():
            if name != "__metadata__":
                first, last = entry["data_offsets"]
                stored = np.frombuffer(data[start + first : start + last], _STORED[entry["dtype"]])
                values = (stored.astype(np.uint32) << 16).view(np.float32) if entry["dtype"] == "BF16" else stored
                key = name.removeprefix("language_model.").removeprefix("model.").removeprefix("transformer.")
                tensors[key] = values.astype(np.float32).reshape(entry["shape"])
    return tensors


class Network:
    def __init__(self, config: dict, directory: Path, dtype: str, error: float = 0) -> None:
        """`error` is the relative size of the noise that a faulty GPU adds to every weight."""
        self._config, self._dtype, self._tensors = config, dtype, read_tensors(directory)
        seeded = np.random.default_rng(0)
        for _, tensor in sorted(self._tensors.items()) if error else ():
            tensor *= 1 + error * seeded.standard_normal(tensor.shape, np.float32)
        self._is_gpt2 = config["model_type"] == "gpt2"
        self._layers = config.get("num_hidden_layers") or config["n_layer"]
        self._embedding = self._tensors["wte.weight" if self._is_gpt2 else "embed_tokens.weight"]
        self.vocab_size, width = self._embedding.shape
        self._head_size = config.get("head_dim") or width // (config.get("num_attention_heads") or config["n_head"])
        is_tied = config.get("tie_word_embeddings", self._is_gpt2)
        self._head = np.ascontiguousarray((self._embedding if is_tied else self._tensors["lm_head.weight"]).T)
        self._frequencies = config.get("rope_theta", 10000.0) ** -(np.arange(0, self._head_size, 2) / self._head_size)
        if scaling := config.get("rope_scaling"):
            if scaling.get("type") != "linear":
                raise NotImplementedError(f"the stand-in does not compute the rope scaling {scaling}")
            self._frequencies /= scaling["factor"]

    def step(self, tokens: list[int], cache: Cache, table: np.ndarray | None = None) -> tuple[np.ndarray, Cache]:
        """The logits after these further tokens. One beyond the vocabulary names a row of `table`."""
        known = cache[0].shape[2] if cache else 0
        positions, size = np.arange(known, known + len(tokens)), self.vocab_size
        state = np.array([self._embedding[t] if t < size else table[t - size] for t in tokens], np.float32)
        if self._is_gpt2:
            state += self._tensors["wpe.weight"][positions]
        grown = []
        for layer in range(self._layers):
            queries, fresh = self._project(state, layer, positions)
            grown.append(np.concatenate([cache[layer], fresh], axis=2) if cache else fresh)
            state = self._rounded(self._mix(state, _attend(queries, *grown[-1]), layer))
        return self._rounded(self._norm(state[-1], "ln_f" if self._is_gpt2 else "norm") @ self._head), grown

    def _project(self, state: np.ndarray, layer: int, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if self._is_gpt2:
            parts = np.split(self._linear(self._norm(state, f"h.{layer}.ln_1"), f"h.{layer}.attn.c_attn"), 3, axis=1)
        else:
            normed = self._norm(state, f"layers.{layer}.input_layernorm")
            parts = [self._linear(normed, f"layers.{layer}.self_attn.{part}_proj") for part in "qkv"]
        queries, keys, values = (part.reshape(len(state), -1, self._head_size).swapaxes(0, 1) for part in parts)
        if self._config["model_type"] == "qwen3":
            name = f"layers.{layer}.self_attn"
            queries, keys = self._norm(queries, f"{name}.q_norm"), self._norm(keys, f"{name}.k_norm")
        if not self._is_gpt2:
            turn = np.exp(1j * np.outer(positions, self._frequencies)).astype(np.complex64)
            queries, keys = _rotated(queries, turn), _rotated(keys, turn)
        return queries, self._rounded(np.stack([keys, values]))

    def _mix(self, state: np.ndarray, attended: np.ndarray, layer: int) -> np.ndarray:
        if self._is_gpt2:
            state = state + self._linear(attended, f"h.{layer}.attn.c_proj")
            inner = self._linear(self._norm(state, f"h.{layer}.ln_2"), f"h.{layer}.mlp.c_fc")
            inner = inner * (1 + np.tanh(0.7978846 * (inner + 0.044715 * inner**3))) / 2
            return state + self._linear(inner, f"h.{layer}.mlp.c_proj")
        state = state + self._linear(attended, f"layers.{layer}.self_attn.o_proj")
        normed = self._norm(state, f"layers.{layer}.post_attention_layernorm")
        gate, up = (self._linear(normed, f"layers.{layer}.mlp.{part}_proj") for part in ("gate", "up"))
        return state + self._linear(up * gate / (1 + np.exp(-gate.clip(-80))), f"layers.{layer}.mlp.down_proj")

    def _linear(self, state: np.ndarray, name: str) -> np.ndarray:
        matrix = self._tensors[f"{name}.weight"]
        return state @ (matrix if self._is_gpt2 else matrix.T) + self._tensors.get(f"{name}.bias", 0)

    def _norm(self, state: np.ndarray, name: str) -> np.ndarray:
        state = state - state.mean(-1, keepdims=True) if self._is_gpt2 else state
        epsilon = self._config.get("layer_norm_epsilon") or self._config.get("rms_norm_eps", 1e-6)
        scaled = state / np.sqrt((state * state).mean(-1, keepdims=True) + epsilon)
        return scaled * self._tensors[f"{name}.weight"] + self._tensors.get(f"{name}.bias", 0)

    def _rounded(self, values: np.ndarray) -> np.ndarray:
        if self._dtype == "bfloat16":
            return ((values.view(np.uint32) + np.uint32(0x8000)) & np.uint32(0xFFFF0000)).view(np.float32)
        return values.astype(self._dtype).astype(np.float32)


def _rotated(heads: np.ndarray, turn: np.ndarray) -> np.ndarray:
    real, imaginary = np.split(heads, 2, axis=-1)
    turned = (real + np.complex64(1j) * imaginary) * turn
    return np.concatenate([turned.real, turned.imag], axis=-1)


def _attend(queries: np.ndarray, keys: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The queries are those of the last tokens."""
    (_, count, size), total = queries.shape, keys.shape[1]
    scores = (queries / size**0.5).reshape(len(keys), -1, count, size) @ keys[:, None].swapaxes(-1, -2)
    scores[..., total - count :] += np.triu(np.full((count, count), -np.inf, np.float32), 1)
    shares = np.exp((scores - scores.max(-1, keepdims=True)).clip(-50))
    attended = shares @ values[:, None] / shares.sum(-1, keepdims=True)
    return attended.reshape(-1, count, size).swapaxes(0, 1).reshape(count, -1)
