"""The reference matches transformers and PyTorch, and its limits tell a correct SmolLM2 from a faulty one."""

import json
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from e2e.cluster.shell import run
from e2e.models import checkpoints
from e2e.real_models.files import pytorch_python
from enginefleet.diagnosis import Failure
from enginefleet.engine.llm.checkpoint.transformers4 import to_v4_config
from enginefleet.engine.llm.verification.reference.model import ReferenceModel
from enginefleet.engine.llm.verification.reference.token_tree import TokenTree
from enginefleet.engine.llm.verification.reference.weights import SafetensorsReader
from tests.unit.engine.llm.configs import refusal
from tests.unit.engine.llm.verification.without_server import budget, checked

pytestmark = [pytest.mark.long, pytest.mark.timeout(1200)]  # the first test installs PyTorch


def rope(kind: str = "default", base: float = 123456.0, **fields: object) -> dict:
    return {"rope_parameters": {"rope_type": kind, "rope_theta": base, **fields}}


TOKENS = np.random.default_rng(0).integers(3, 100, 300).tolist()
SIZES = {"vocab_size": 100, "hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 3, "pad_token_id": 0}
DENSE = SIZES | {"intermediate_size": 48, "num_key_value_heads": 2, "max_position_embeddings": 512} | rope()
ORIGINAL = {"original_max_position_embeddings": 128}
LAYERS = {"full_attention": rope("linear", factor=8.0), "sliding_attention": rope(base=777.0)}
FAMILIES = {
    "llama": DENSE | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "llama-linear": DENSE | rope("linear", factor=4.0),
    "llama-dynamic": DENSE | rope("dynamic", factor=4.0),
    "llama-llama3": DENSE | rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL),
    "mistral": DENSE | {"sliding_window": 40},
    "mixtral": DENSE | {"num_local_experts": 4},
    "qwen2": DENSE | {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 2},
    "qwen3": DENSE | {"head_dim": 24} | rope("yarn", factor=4.0, **ORIGINAL),
    "qwen3_moe": DENSE | {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 16},
    "phi3": DENSE | {"sliding_window": 40} | rope(partial_rotary_factor=0.75),
    "gemma3_text": DENSE
    | {"head_dim": 24, "query_pre_attn_scalar": 30, "sliding_window": 40, "num_hidden_layers": 6}
    | {"rope_parameters": {name: layer["rope_parameters"] for name, layer in LAYERS.items()}},
    "gpt2": SIZES,
}


def pytorch(step: str, **arguments: object):
    script = Path(__file__).with_name("pytorch_models.py")
    return json.loads(run(pytorch_python(), "-P", script, step, input=json.dumps(arguments, default=str)))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    families = {name: fields | {"model_type": name.partition("-")[0]} for name, fields in FAMILIES.items()}
    directory = tmp_path_factory.mktemp("saved")
    return directory, pytorch("save", directory=directory, families=families, tokens=TOKENS)


@pytest.mark.parametrize("form", [dict, to_v4_config], ids=["transformers 5", "transformers 4"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_logits_are_those_of_transformers(saved, family, form, tmp_path):
    directory, logits = saved
    config = shutil.copytree(directory / family, tmp_path / family) / "config.json"
    config.write_text(json.dumps(form(json.loads(config.read_text()))))
    tree = TokenTree()
    tree.add([*TOKENS[:50], 1, 2, 1])  # a branch, which the rest must not see
    nodes = tree.add(TOKENS)

    np.testing.assert_allclose(ReferenceModel(config.parent).logits(tree, nodes), logits[family], atol=2e-3)


@pytest.mark.parametrize("scales", ["matrix", "rows", "blocks"])
def test_fp8_weights_are_read_as_pytorch_reads_them(tmp_path, scales):
    from_pytorch = pytorch("save_fp8", file=tmp_path / "model.safetensors", scales=scales)
    found = SafetensorsReader(tmp_path, ["model.safetensors"]).project(np.eye(200, dtype=np.float32), "a.weight").T
    np.testing.assert_allclose(found, from_pytorch, rtol=1e-6)


def smollm_checked(source: Path | None = None, **engine: object):
    """Checks SmolLM2 with PyTorch as the engine. A first round without answers records the prompts."""
    asked = []
    with suppress(Failure):
        checked(checkpoints.smollm(), lambda *ask: asked.append(ask) or "", budget(memory_bytes=0), max_input_len=1024)
    answers = dict(zip(asked, pytorch("answer", source=checkpoints.smollm(), prompts=asked, **engine), strict=True))
    return checked(source or checkpoints.smollm(), lambda *ask: answers[ask], max_input_len=1024)


def test_smollm_passes_in_bfloat16():
    assert "after prompts of up to 1018 tokens" in smollm_checked(dtype="bfloat16").compared_with


def test_smollm_passes_in_fp8(tmp_path):
    source = shutil.copytree(checkpoints.smollm(), tmp_path / "fp8")
    pytorch("fp8_copy", source=checkpoints.smollm(), target=source)
    (source / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    assert smollm_checked(source, dtype="bfloat16", fault="fp8").not_checked is None


def test_smollm_with_the_default_rope_base_fails_on_the_long_prompts():
    reason, message = refusal(smollm_checked, dtype="bfloat16", **rope(base=10000.0))
    assert reason == "AccuracyLoss"
    assert "after prompts of 255 to 1018 tokens" in message
