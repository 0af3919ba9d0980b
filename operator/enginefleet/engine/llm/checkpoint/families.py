"""Lists the models that TensorRT-LLM supports: as engines by `model_type`, and in PyTorch by architecture."""

from dataclasses import dataclass

LLAVA, VILA = "llava", "llava_llama"


@dataclass(frozen=True)
class EngineFamily:
    """Says how the checkpoints of one `model_type` are converted into engines."""

    converter: str
    """The directory in the image's examples that holds its `convert_checkpoint.py`."""
    converter_flags: tuple[str, ...] = ()
    encoder: str | None = None
    """The multimodal builder's name for its vision encoder, if it has one."""
    in_llm_api: bool = True
    """Whether TensorRT-LLM's LLM API, and so the PyTorch backend, can load it too."""


ENGINE_FAMILIES = {
    "llama": EngineFamily("llama"),
    "mistral": EngineFamily("llama"),
    "qwen2": EngineFamily("qwen"),
    "qwen3": EngineFamily("qwen"),
    # Without this flag, the converter guesses the variant from the directory's name.
    "gpt2": EngineFamily("gpt", ("--gpt_variant", "gpt2"), in_llm_api=False),
    LLAVA: EngineFamily("llama", encoder="llava", in_llm_api=False),
    VILA: EngineFamily("llama", encoder="vila", in_llm_api=False),
}

# The PyTorch backend's architectures in 1.3.0rc3, which include those of every earlier release.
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
# The architectures that were added after 1.3.0rc3. Their configurations are not rewritten for transformers 4.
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
    """Returns the path prefix of the language model's and the tokenizer's files."""
    return "llm/" if model_type == VILA else ""


def component_prefixes(model_type: object) -> list[str]:
    """Returns the path prefix of each component that has its own configuration and weights."""
    return [language_prefix(model_type), *([VILA_TOWER, VILA_PROJECTOR] if model_type == VILA else [])]
