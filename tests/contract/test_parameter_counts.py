"""Our estimate of a configuration's parameters matches the model that transformers builds from it."""

import pytest

from tests.contract.test_reference import pytorch
from tests.unit.engine.llm.configs import described
from tests.unit.engine.llm.hybrid_configs import GEMMA_4, QWEN_NEXT, SUPER, SUPER_AS_A_LIST

pytestmark = [pytest.mark.long, pytest.mark.timeout(1200)]  # it may have to install PyTorch

# With the library's defaults, which are those of a published model.
TYPES = (
    *("afmoe", "bamba", "cohere2", "deepseek_v3", "deepseek_v4", "ernie4_5_moe", "exaone4", "exaone_moe", "falcon_h1"),
    *("gemma3_text", "gemma3n_text", "gemma4_text", "glm4_moe", "glm_moe_dsa", "gpt_oss", "granitemoehybrid", "jamba"),
    *("kimi_linear", "laguna", "lfm2", "llama4_text", "minimax", "minimax_m2", "nemotron_h", "olmo_hybrid"),
    *("qwen2_moe", "qwen3_5_moe_text", "qwen3_5_text", "qwen3_next", "starcoder2"),
)
OWN = {"pattern": SUPER, "list": SUPER_AS_A_LIST, "interval": QWEN_NEXT, "global heads": GEMMA_4["text_config"]}


@pytest.fixture(scope="module")
def counted():
    return pytorch("count", configs={name: {"model_type": name} for name in TYPES} | OWN)


@pytest.mark.parametrize("name", [*TYPES, *OWN])
def test_the_configuration_gives_the_number_of_weights(counted, name):
    saved, parameters = counted[name]
    for config in (saved, {"architectures": saved["architectures"]} | OWN.get(name, saved)):
        assert described(config).parameters == pytest.approx(parameters, rel=0.03)
