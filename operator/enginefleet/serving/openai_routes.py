"""Runs `trtllm-serve` with only its routes for inference, metadata, statistics and health.

It has no option that closes the others, such as `/update_weights`. This file is the main part of the image's `python3
-c`, so it imports nothing of ours. The check runs in the server's own process, and adds no hop.
"""

import importlib
import json
import re
import runpy
import shutil
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

Application = Callable[[dict[str, Any], Any, Any], Awaitable[None]]

_OPEN = re.compile(
    r"/(v1/(completions|chat/completions|responses(/[\w-]+)?|models)"
    r"|health|health_generate|version|metrics|perf_metrics|prometheus/metrics)/?"
)
_MESSAGE = "This API is restricted: only inference, metadata, statistics and health are open"
_REFUSAL = json.dumps({"object": "error", "message": _MESSAGE, "type": "PermissionDeniedError", "code": 403}).encode()


def _restricted(application: Application) -> Application:
    async def answer(scope: dict[str, Any], receive: Any, send: Any) -> None:
        if scope["type"] == "lifespan" or _OPEN.fullmatch(scope["path"]):
            await application(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(_REFUSAL))]
            await send({"type": "http.response.start", "status": 403, "headers": headers})
            await send({"type": "http.response.body", "body": _REFUSAL})

    return answer


def main() -> None:
    """Runs the server's own command, which is given as the arguments."""
    del sys.argv[0]
    script = shutil.which(sys.argv[0]) or sys.argv[0]
    sys.path[:] = [entry or str(Path(script).parent) for entry in sys.path]  # as if it had been started itself
    config = importlib.import_module("uvicorn").Config
    load = config.load

    def load_restricted(self: Any) -> None:
        load(self)
        self.loaded_app = _restricted(self.loaded_app)

    config.load = load_restricted
    runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    main()
