"""Finds the traceback of a Python model that kept Triton from starting, in Triton's log."""

import re
from collections.abc import Iterable

_ENTRY = re.compile(r"^[IWEF]\d{4} ", re.MULTILINE)
_LOADING = r"failed to load '([^']+)' version \d+: [\w ]+: "
_FAILED = re.compile(rf"{_LOADING}(.*?)\s+At:\n(.*)", re.DOTALL)
# Where no line of the model has run, as after a syntax error, the exception has no traceback.
_FAILED_AT_ONCE = re.compile(rf'{_LOADING}([A-Z]\w+Error: .*?)"?()$', re.MULTILINE)
_FRAME = re.compile(r"^ +(?:\S*?repository/)?([^<\s].*\(\d+\): \S+)$", re.MULTILINE)
_MOST_FRAMES = 5
_LONGEST_LINE = 200


def python_failure(lines: Iterable[str]) -> dict[str, object]:
    """Returns the failure as fields of a `TerminationMessage`, or nothing if Python raised no exception."""
    for entry in _ENTRY.split("".join(lines)):
        # Since 24.05, Triton writes an entry as one quoted line.
        text = entry.replace("\\n", "\n").replace('\\"', '"')
        if found := _FAILED.search(text) or _FAILED_AT_ONCE.search(text):
            model, error = found[1], " ".join(found[2].split())[:_LONGEST_LINE]
            frames = [f"at {frame[-_LONGEST_LINE:]}" for frame in _FRAME.findall(found[3])[:_MOST_FRAMES]]
            return {
                "scope": "Model",
                "reason": "MissingPythonModule" if error.startswith("ModuleNotFoundError") else "PythonModelFailed",
                "message": f"the Python model {model!r} failed to load: {', '.join([error, *frames[:1]])}",
                "evidence": [error, *frames],
            }
    return {}
