"""Recognises a sticky CUDA error in Triton's log.

After one, every CUDA call of the process fails, yet Triton lives on and stays ready. Only the process that has the CUDA
context can see the error, so its log is the only sign.
"""

import re

# A client's text gets into the log too, so a line counts only if a GPU library wrote it.
_ENTRY = r"[IWE]\d{4} \S+ \d+ "
_GPU_LIBRARIES = (
    _ENTRY + r"(logging|instance_state|backend_memory|backend_input_collector|backend_output_responder)\.cc:\d+\]",
    _ENTRY + r"pb_stub\.cc:\d+\] \"?Failed to process the request\(s\) for model '[^']*', message: "
    r"(RuntimeError|AcceleratorError|CUDA\w+Error): (CUDA error:|cudaError|CUDA_ERROR)",
    r"\S*\d{4}-\S+ \S+ \[E:onnxruntime:[^,]*, (cuda_call\.cc|tensorrt_execution_provider\.h):",
    r"\[TensorRT-LLM\]\[ERROR\].*CUDA runtime error in",
)
_FROM_GPU_LIBRARY = re.compile("|".join(_GPU_LIBRARIES))
# By reason: cudaGetErrorString's words for the errors that end a context, and the numbers that TensorRT gives instead.
_STICKY = {
    "GPUXid": re.compile(
        r"uncorrectable (ECC|NVLink) error|over nvlink or a hardware error|(CUDA error |failed \()(214|220|226)\b"
    ),
    "IllegalMemoryAccess": re.compile(
        r"an illegal (memory access|instruction) was encountered|misaligned address|unspecified launch failure"
        r"|device-side assert triggered|hardware stack error|invalid program counter|on global/shared address space"
        r"|tensor memory not completely freed|(CUDA error |failed \()(700|710|71[4-9]|721)\b"
    ),
    # TensorRT often keeps CUDA's error to itself, and says only that it could not launch a kernel.
    "KernelLaunchFailed": re.compile(
        r"the launch timed out and was terminated|the MPS client has been terminated"
        r"|Error Code 1: (Cask \(Cask \w+ execut|Myelin \(.*Platform \(Cuda\) error|Cu(dnn|blas) \(.*EXECUTION_FAILED)"
    ),
}


def sticky_error(line: str) -> str | None:
    """Returns the `Reason` value of the sticky error in this log line, or None if it has none."""
    if not _FROM_GPU_LIBRARY.match(line):
        return None
    return next((reason for reason, words in _STICKY.items() if words.search(line)), None)
