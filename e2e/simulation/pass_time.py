"""How a simulated pass's time grows with its batch. Times are multiples of a GPU's `pass_milliseconds`."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

Precision = Literal["default", "fp16", "int8", "fp8"]

# The fixed part and the part for each row. The first two are fitted to MiniLM, BERT-base and ResNet-50 in PyTorch on an
# H200. INT8 has the gain over FP16 that NVIDIA reports for BERT-base: 1.1 at one row, and 1.9 at 128. FP8 is made up.
_PARTS: dict[Precision, tuple[float, float]] = {
    "default": (0.91, 0.09),
    "fp16": (0.61, 0.04),
    "int8": (0.57, 0.019),
    "fp8": (0.58, 0.022),
}
# Of the fixed part. Busy instances then do 1.7 times the work of one at a batch of 8, as ResNet-50s did on the H200.
_OVERLAP = 0.75
_TOKENS_IN_A_ROW = 128
_CUDA_GRAPH = 0.25  # of the fixed part; made up
_SEQUENCE = 0.01  # made up, and small because a decoding step mostly reads weights


class Pass(NamedTuple):
    whole: float
    # How much of it may run beside another instance's pass.
    overlap: float


def engine_pass(rows: int, shares: Mapping[Precision, float], *, as_cuda_graph: bool) -> Pass:
    """`shares` says how much of the graph runs in each precision."""
    fixed, row = (sum(share * _PARTS[precision][part] for precision, share in shares.items()) for part in (0, 1))
    fixed *= _CUDA_GRAPH if as_cuda_graph else 1
    return Pass(fixed + row * rows, fixed * _OVERLAP)


def llm_step(sequences: int, prompt_tokens: int) -> float:
    """Returns the time of a step that gives each sequence a token, and reads the prompts of those that just joined."""
    return 1 + _SEQUENCE * (sequences - 1) + _PARTS["default"][1] * prompt_tokens / _TOKENS_IN_A_ROW
