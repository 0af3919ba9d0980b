"""A node's own cgroup in every v1 hierarchy, below that of the process that starts it."""

import errno
from pathlib import Path

from e2e.cluster.shell import wait_until

ROOT = Path("/sys/fs/cgroup")


def hierarchies() -> dict[str, Path]:
    """This process's cgroup in each mounted v1 hierarchy, by the hierarchy's mount options."""
    found = {}
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        mount = ROOT / controllers.removeprefix("name=")
        if controllers and (mount / "cgroup.procs").exists():
            # In a container, the mount's root may already be our own cgroup.
            own = mount / path.lstrip("/")
            found[controllers] = own if own.is_dir() else mount
    return found


def create(name: str, record: Path) -> list[Path]:
    groups = [parent / name for parent in hierarchies().values()]
    record.write_text("\n".join(map(str, groups)))
    for group in groups:
        group.mkdir()
        # A new cpuset is empty, and no process can join it.
        for setting in ("cpuset.cpus", "cpuset.mems"):
            if (group / setting).exists():
                (group / setting).write_text((group.parent / setting).read_text())
    return groups


def remove(record: Path) -> None:
    """Remove the recorded cgroups, waiting for their killed processes to go."""
    if record.exists():
        groups = [Path(line) for line in record.read_text().splitlines()]
        wait_until("a node's processes to end", lambda: all(map(_remove_tree, groups)), 60)


def _remove_tree(group: Path) -> bool:
    try:
        for child in group.iterdir():
            if child.is_dir():
                _remove_tree(child)
        group.rmdir()
    except OSError as error:
        if error.errno not in (errno.EBUSY, errno.ENOENT):
            raise
    return not group.exists()
