"""Runs the server's own tokenizer. It is installed in the image's Python, and so runs as a subprocess."""

import json
import os
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, Protocol

from enginefleet.engine.llm import image
from enginefleet.engine.triton.server import TritonError

# Libraries print to standard output too, so the replies go to a duplicate of it, and the rest to standard error.
_SERVE = """
import json, os, sys
replies = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
from transformers import AutoTokenizer
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1], trust_remote_code=False)
for line in sys.stdin:
    method, value, options = json.loads(line)
    print(json.dumps(getattr(tokenizer, method)(value, **options)), file=replies, flush=True)
"""


class Tokenizer(Protocol):
    """Declares the methods of a transformers tokenizer that verification uses."""

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]: ...

    def decode(self, tokens: Sequence[int], *, skip_special_tokens: bool) -> str: ...


class _SubprocessTokenizer:
    def __init__(self, start: Callable[[], subprocess.Popen[str]]) -> None:
        self._started = cache(start)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        return list(self._call("encode", text, add_special_tokens=add_special_tokens))

    def decode(self, tokens: Sequence[int], *, skip_special_tokens: bool) -> str:
        return str(self._call("decode", list(tokens), skip_special_tokens=skip_special_tokens))

    def _call(self, method: str, value: object, **options: bool) -> Any:
        process = self._started()
        assert process.stdin is not None
        assert process.stdout is not None
        with suppress(BrokenPipeError):
            print(json.dumps([method, value, options]), file=process.stdin, flush=True)
        if not (reply := process.stdout.readline()):
            raise TritonError(f"the image's tokenizer exited with status {process.wait()}")
        return json.loads(reply)


@contextmanager
def image_tokenizer(directory: Path) -> Iterator[Tokenizer]:
    """Yields the tokenizer in the directory. It is loaded at the first call, so the files may be written later."""
    command, environment = [image.PYTHON, "-c", _SERVE, str(directory)], os.environ | image.ENVIRONMENT
    with ExitStack() as stack:

        def start() -> subprocess.Popen[str]:
            pipe = subprocess.PIPE
            process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment)
            stack.callback(process.communicate)
            stack.callback(process.kill)
            return process

        yield _SubprocessTokenizer(start)
