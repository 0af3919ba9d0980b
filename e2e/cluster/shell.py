"""Running commands, waiting, and the cache under build/."""

import fcntl
import hashlib
import shlex
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

REPOSITORY = Path(__file__).resolve().parents[2]
BUILD = REPOSITORY / "build"

T = TypeVar("T")


class CommandError(Exception):
    """A command failed. The text ends with what it printed."""

    def __init__(self, command: list[str], returncode: int, stdout: str, stderr: str) -> None:
        super().__init__(f"{shlex.join(command)} exited with {returncode}\n{stdout[-3000:]}{stderr[-6000:]}")
        self.returncode, self.stdout, self.stderr = returncode, stdout, stderr


def run(*command: str | Path, input: str | None = None, env: dict[str, str] | None = None) -> str:
    words = [str(word) for word in command]
    done = subprocess.run(words, input=input or "", env=env, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise CommandError(words, done.returncode, done.stdout, done.stderr)
    return done.stdout


def wait_until(what: str, condition: Callable[[], object], timeout: float = 120) -> None:
    """Poll until the condition is true. A command that fails counts as not yet."""
    deadline = time.monotonic() + timeout
    failure = None
    while time.monotonic() < deadline:
        try:
            if condition():
                return
        except CommandError as error:
            failure = error
        time.sleep(0.25)
    raise TimeoutError(f"waited {timeout:.0f} s for {what}") from failure


def in_parallel(*jobs: Callable[[], T]) -> list[T]:
    with ThreadPoolExecutor(max(len(jobs), 1)) as pool:
        return [future.result() for future in [pool.submit(job) for job in jobs]]


@contextmanager
def locked(name: str) -> Iterator[None]:
    """Keep other threads and processes of this checkout out."""
    path = BUILD / "locks" / name.replace("/", "-")
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def digest(*inputs: str | Path) -> str:
    """A short hash of strings, and of the names and contents of files and directories."""
    result = hashlib.sha256()
    for item in inputs:
        if isinstance(item, str):
            result.update(item.encode() + b"\0")
            continue
        for file in sorted(item.rglob("*")) if item.is_dir() else [item]:
            if file.is_file() and "__pycache__" not in file.parts:
                result.update(bytes(file.relative_to(item.parent)) + b"\0" + file.read_bytes())
    return result.hexdigest()[:12]


def cached(name: str, key: str, fill: Callable[[Path], object]) -> Path:
    """A directory that `fill` has completed, once for each key."""
    directory = BUILD / "cache" / f"{name}-{key}"
    complete = directory.with_name(f"{directory.name}.complete")
    with locked(name):
        if not complete.exists():
            shutil.rmtree(directory, ignore_errors=True)
            directory.mkdir(parents=True)
            fill(directory)
            complete.touch()
    return directory
