"""A node's own cgroup in every hierarchy, as near as can be to that of the process that starts it."""

import errno
from pathlib import Path

from e2e.cluster.shell import wait_until

ROOT = Path("/sys/fs/cgroup")
_KUBELET_NEEDS = ("cpu", "memory", "pids")
_DAEMONS = "daemons"


def is_v2() -> bool:
    return (ROOT / "cgroup.controllers").exists()


def missing() -> list[str]:
    if not is_v2():
        return [] if "memory" in hierarchies() else ["cgroups with the memory controller"]
    return [] if _v2_parents() else [f"{', '.join(_KUBELET_NEEDS)} in {ROOT}/cgroup.subtree_control"]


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


def _v2_parents() -> list[Path]:
    """The nearest cgroup above this process that passes the controllers on, which one with processes cannot."""
    own = ROOT / Path("/proc/self/cgroup").read_text().partition("0::/")[2].strip()
    above = (group for group in (own, *own.parents) if group.is_relative_to(ROOT) and group.is_dir())
    return [g for g in above if set(_KUBELET_NEEDS) <= set((g / "cgroup.subtree_control").read_text().split())][:1]


def create(name: str, record: Path) -> list[str]:
    """Returns the start of a command that runs its rest in a cgroup namespace, with these cgroups as its root."""
    groups = [parent / name for parent in (_v2_parents() if is_v2() else hierarchies().values())]
    record.write_text("\n".join(map(str, groups)))
    for group in groups:
        group.mkdir()
    # In v2 the node's own processes leave its root again, so that it can pass the controllers on.
    leaves = [group / _DAEMONS for group in groups if is_v2()]
    for leaf in leaves:
        leaf.mkdir()
    # In v1 a new cpuset is empty, and no process can join it.
    for setting in (group / file for group in groups for file in ("cpuset.cpus", "cpuset.mems") if not is_v2()):
        if setting.exists():
            setting.write_text((setting.parent.parent / setting.name).read_text())
    return [*_joining(groups), "unshare", "--cgroup", *_joining(leaves)]


def _joining(groups: list[Path]) -> list[str]:
    script = 'until [ "$1" = -- ]; do echo $$ >"$1/cgroup.procs"; shift; done; shift; exec "$@"'
    return ["sh", "-ec", script, "sh", *map(str, groups), "--"]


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
