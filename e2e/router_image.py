"""The router's image: the chart's own where Docker can pull it, and otherwise Debian's HAProxy with its libraries."""

import re
import shutil
from pathlib import Path

from e2e.cluster import toolchain
from e2e.cluster.image_builder import docker_runs, ensure_from
from e2e.cluster.shell import digest, run
from enginefleet.controller.settings import RouterSettings

# The official image's path, user and stop signal.
_FROM_DEBIAN = """FROM scratch
COPY root /
ENV PATH=/usr/local/sbin
USER 99
STOPSIGNAL SIGUSR1
"""


def router_image() -> str:
    if docker_runs():
        official = f"FROM {RouterSettings().image}"
        return ensure_from("haproxy", digest(official), official, lambda context: None)
    program, environment = toolchain.haproxy()

    def fill(context: Path) -> None:
        linked = run("env", *(f"{name}={value}" for name, value in environment.items()), "ldd", program)
        files = {f"usr/lib/{name}": path for name, path in re.findall(r"(\S+) => (/\S+)", linked)}
        files |= {path.lstrip("/"): path for path in re.findall(r"^\s*(/\S+) \(", linked, re.MULTILINE)}
        for place, path in (files | {"usr/local/sbin/haproxy": program}).items():
            (context / "root" / place).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, context / "root" / place)

    return ensure_from("haproxy", digest(_FROM_DEBIAN, program), _FROM_DEBIAN, fill)
