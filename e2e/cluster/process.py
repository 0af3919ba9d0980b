"""Daemons that outlive the process that starts them, found again through their pid files."""

import os
import select
import signal
import subprocess
import threading
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Daemon:
    directory: Path
    name: str

    @property
    def log(self) -> Path:
        return self.directory / f"{self.name}.log"

    @property
    def pid(self) -> int | None:
        """None unless the very process that was recorded still runs: a pid alone may have been reused."""
        try:
            pid, identity = self._record.read_text().split()
        except (FileNotFoundError, ValueError):
            return None
        return int(pid) if _identity(int(pid)) == identity else None

    def start(self, *command: str | Path) -> None:
        with self.log.open("w") as log:
            child = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, cwd="/", start_new_session=True
            )
        self._record.write_text(f"{child.pid} {_identity(child.pid)}")
        threading.Thread(target=child.wait, daemon=True).start()

    def require(self) -> int:
        if (pid := self.pid) is None:
            ending = self.log.read_text(errors="replace")[-3000:] if self.log.exists() else ""
            raise RuntimeError(f"{self.name} is not running in {self.directory}\n{ending}")
        return pid

    def kill(self) -> None:
        if pid := self.pid:
            with suppress(ProcessLookupError):
                handle = os.pidfd_open(pid)
                try:
                    signal.pidfd_send_signal(handle, signal.SIGKILL)
                    exit_watch = select.poll()
                    exit_watch.register(handle, select.POLLIN)
                    exit_watch.poll(30_000)
                finally:
                    os.close(handle)
        self._record.unlink(missing_ok=True)

    @property
    def _record(self) -> Path:
        return self.directory / f"{self.name}.pid"


def kill_all(directory: Path) -> None:
    for record in directory.glob("*.pid"):
        Daemon(directory, record.stem).kill()


def _identity(pid: int) -> str | None:
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None
    boot, start_time = Path("/proc/sys/kernel/random/boot_id").read_text().strip(), fields[18]
    return None if state == "Z" else f"{boot}/{start_time}"
