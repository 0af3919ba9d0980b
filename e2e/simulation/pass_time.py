"""How a simulated pass's time grows with its batch. Times are multiples of a GPU's `pass_milliseconds`."""

from typing import Literal

Precision = Literal["default", "fp16", "int8"]

# The fixed part and the part for each row. The first two are fitted to MiniLM, BERT-base and ResNet-50 in PyTorch on an
# H200. INT8 has the gain over FP16 that NVIDIA reports for BERT-base: 1.1 at one row, and 1.9 at 128.
_PARTS: dict[Precision, tuple[float, float]] = {"default": (0.91, 0.09), "fp16": (0.61, 0.04), "int8": (0.57, 0.019)}
_TOKENS_IN_A_ROW = 128
_CUDA_GRAPH = 0.25  # of the fixed part; made up
_SEQUENCE = 0.01  # made up, and small because a decoding step mostly reads weights


def engine_pass(rows: int, precision: Precision, *, as_cuda_graph: bool) -> float:
    fixed, row = _PARTS[precision]
    return fixed * (_CUDA_GRAPH if as_cuda_graph else 1) + row * rows


def llm_step(sequences: int, prompt_tokens: int) -> float:
    """Returns the time of a step that gives each sequence a token, and reads the prompts of those that just joined."""
    return 1 + _SEQUENCE * (sequences - 1) + _PARTS["default"][1] * prompt_tokens / _TOKENS_IN_A_ROW
