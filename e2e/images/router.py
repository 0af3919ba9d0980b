"""The router's image: the chart's own where Docker can pull it, and otherwise Debian's HAProxy with its libraries."""

import shutil
from pathlib import Path

from e2e.cluster import toolchain
from e2e.cluster.image_builder import docker_runs, ensure_from
from e2e.cluster.shell import digest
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
    usr = toolchain.haproxy_root() / "usr"

    def fill(context: Path) -> None:
        root = context / "root"
        shutil.copytree(usr / "lib", root / "usr/lib", symlinks=True, ignore=shutil.ignore_patterns("gconv"))
        (root / "lib64").symlink_to("usr/lib/x86_64-linux-gnu")
        (root / "usr/local/sbin").mkdir(parents=True)
        shutil.copy(usr / "sbin/haproxy", root / "usr/local/sbin")
        (root / "bin").mkdir()
        shutil.copy(usr / "bin/dash", root / "bin/sh")

    return ensure_from("haproxy", digest(_FROM_DEBIAN, usr / "sbin/haproxy", usr / "bin/dash"), _FROM_DEBIAN, fill)
