"""Find the Python model that kept Triton from starting, in Triton's log. Pure."""

import re
from collections.abc import Iterable

_ENTRY = re.compile(r"^[IWEF]\d{4} ", re.MULTILINE)
_FAILED = re.compile(r"failed to load '([^']+)' version \d+: [\w ]+: (.*?)\s+At:\n(.*)", re.DOTALL)
_FRAME = re.compile(r"^ +(?:\S*?repository/)?([^<\s].*\(\d+\): \S+)$", re.MULTILINE)
_MOST_FRAMES = 5
_LONGEST_LINE = 200


def python_failure(lines: Iterable[str]) -> dict[str, object]:
    """As fields of an `api.termination.LastWords`. Empty if there is no traceback."""
    for entry in _ENTRY.split("".join(lines)):
        # Since 24.05, Triton writes an entry as one quoted line.
        if found := _FAILED.search(entry.replace("\\n", "\n").replace('\\"', '"')):
            model, error = found[1], " ".join(found[2].split())[:_LONGEST_LINE]
            frames = [f"at {frame[-_LONGEST_LINE:]}" for frame in _FRAME.findall(found[3])[:_MOST_FRAMES]]
            return {
                "scope": "Model",
                "reason": "MissingPythonModule" if error.startswith("ModuleNotFoundError") else "PythonModelFailed",
                "message": f"the Python model {model!r} failed to load: {', '.join([error, *frames[:1]])}",
                "evidence": [error, *frames],
            }
    return {}
