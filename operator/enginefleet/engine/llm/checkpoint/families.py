"""The kinds of model that we know TensorRT-LLM to take: as engines by `model_type`, in PyTorch by architecture."""

from dataclasses import dataclass

LLAVA, VILA = "llava", "llava_llama"


@dataclass(frozen=True)
class EngineFamily:
    converter: str
    """A directory of the image's examples."""
    converter_flags: tuple[str, ...] = ()
    encoder: str | None = None
    """What the multimodal builder calls the vision encoder."""
    in_llm_api: bool = True


ENGINE_FAMILIES = {
    "llama": EngineFamily("llama"),
    "mistral": EngineFamily("llama"),
    "qwen2": EngineFamily("qwen"),
    "qwen3": EngineFamily("qwen"),
    # Left to itself, the converter guesses the variant from the directory's name.
    "gpt2": EngineFamily("gpt", ("--gpt_variant", "gpt2"), in_llm_api=False),
    LLAVA: EngineFamily("llama", encoder="llava", in_llm_api=False),
    VILA: EngineFamily("llama", encoder="vila", in_llm_api=False),
}

# The text generators of the PyTorch backend at 1.3.0rc3. No earlier release has others.
_TEXT_MODELS = (
    *("DeciLM", "DeepseekV3", "DeepseekV32", "Exaone4", "ExaoneMoE", "Gemma3", "Glm4Moe", "GptOss", "HCXVision"),
    *("HunYuanDenseV1", "HunYuanMoEV1", "Llama", "MiniMaxM2", "Mistral", "MistralLarge3", "Mixtral", "Nemotron"),
    *("NemotronH", "Phi3", "Phi4MM", "Qwen2", "Qwen2Moe", "Qwen3", "Qwen3Moe", "Qwen3Next", "SeedOss", "Starcoder2"),
)
_VISION_MODELS = (
    *("Gemma3", "Llama4", "LlavaNext", "Mistral3", "Mllama", "Pixtral"),
    *("Qwen2VL", "Qwen2_5_VL", "Qwen3VL", "Qwen3VLMoe"),
)
PYTORCH_ARCHITECTURES = {f"{name}ForCausalLM" for name in _TEXT_MODELS} | {
    f"{name}ForConditionalGeneration" for name in _VISION_MODELS
}
# Those that its table of supported models has gained since. They are loaded as they were saved.
_NEWER_TEXT_MODELS = (
    *("Afmoe", "Cohere2", "DeepseekV4", "DeepseekV41", "ExaoneMoe", "Gemma4", "GlmMoeDsa", "KimiLinear", "Laguna"),
    *("MiniMaxM3Sparse", "NemotronNAS", "Qwen3_5", "Qwen3_5Moe", "Qwen4Exp", "Step3p5"),
)
_NEWER_VISION_MODELS = (
    *("DeepseekV41", "Gemma4", "Gemma4Unified", "Glm5Next", "KimiK25", "KimiK3", "KimiK31", "MiniCPMV4_6"),
    *("MiniMaxM3Sparse", "Qwen3_5", "Qwen3_5Moe", "Qwen4Exp", "Step3p7"),
)
NEWER_ARCHITECTURES = {f"{name}ForCausalLM" for name in _NEWER_TEXT_MODELS}
NEWER_ARCHITECTURES |= {f"{name}ForConditionalGeneration" for name in _NEWER_VISION_MODELS}

VILA_TOWER, VILA_PROJECTOR = "vision_tower/", "mm_projector/"


def language_prefix(model_type: object) -> str:
    """The prefix of the language model's and the tokenizer's files."""
    return "llm/" if model_type == VILA else ""


def component_prefixes(model_type: object) -> list[str]:
    """The prefix of each directory that has a configuration and weights of its own."""
    return [language_prefix(model_type), *([VILA_TOWER, VILA_PROJECTOR] if model_type == VILA else [])]
