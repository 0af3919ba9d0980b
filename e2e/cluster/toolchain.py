"""The programs that the tests need, installed on first use: from conda-forge under build/, or with apt."""

import os
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

from e2e.cluster.shell import cached, digest, locked, run

KUBERNETES_VERSION = "1.34.3"

_KUBERNETES = (
    *(f"kubernetes-{part}={KUBERNETES_VERSION}" for part in ("server", "node", "client")),
    "kubernetes-helm=4.2.0",
    "etcd=3.4.16",
    "coredns=1.8.4",
)
_ALONE = {
    "prometheus": ("prometheus=2.34.0",),  # Debian's is built without Kubernetes discovery
    "traefik": ("traefik=3.7.1",),
}

# Program to Debian package.
_DEBIAN = {
    "buildah": "buildah",
    "gcc": "gcc",
    "ip": "iproute2",
    "mmdebstrap": "mmdebstrap",
    "openssl": "openssl",
}
_DEBIAN_RELEASE = "bookworm"
_RELEASE_WITH_HAPROXY_3 = "trixie"

_CONDA_INSTALL = """
import asyncio, os, sys, rattler

async def install(prefix, *specs):
    records = await rattler.solve(["conda-forge"], specs, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, show_progress=False)

asyncio.run(install(*sys.argv[1:]))
os._exit(0)  # Rattler's native threads can outlive the interpreter's shutdown.
"""


def binary(name: str) -> Path:
    """The path of helm, kubectl, kube-apiserver, etcd, prometheus, promtool, buildah and the like."""
    if name in _DEBIAN:
        return _debian_program(name)
    if name == "promtool":
        # conda-forge's Prometheus has no promtool.
        return cached("promtool", "debian", partial(unpack_debian_package, "prometheus")) / "usr/bin" / name
    packages = _ALONE.get(name, _KUBERNETES)
    prefix = cached("conda", digest(*packages), lambda to: run(sys.executable, "-c", _CONDA_INSTALL, to, *packages))
    path = prefix / "bin" / name
    if not path.exists():
        raise LookupError(f"the toolchain has no {name}")
    return path


def missing_programs() -> list[str]:
    """Debian packages that are absent and that this user cannot install."""
    if os.geteuid() == 0 and shutil.which("apt-get"):
        return []
    return [package for program, package in _DEBIAN.items() if not shutil.which(program)]


def bootstrap_debian(target: Path, variant: str, packages: tuple[str, ...], release: str = _DEBIAN_RELEASE) -> None:
    """Make a Debian root, as a directory or a tar file."""
    sources = "".join(path.read_text() for path in _apt_sources()).replace(_DEBIAN_RELEASE, release)
    with tempfile.NamedTemporaryFile("w", suffix=".sources" if "Types:" in sources else ".list") as file:
        print(sources, file=file, flush=True)
        run(
            *("unshare", "--mount", binary("mmdebstrap"), "--mode=root", f"--variant={variant}"),
            f"--include={','.join(packages)}",
            "--dpkgopt=force-unsafe-io",
            *(f"--dpkgopt=path-exclude=/usr/share/{part}/*" for part in ("doc", "info", "locale", "man")),
            *(release, target, *([file.name] if sources else [])),
        )


def haproxy_root() -> Path:
    """Debian's HAProxy 3.0 with all of its libraries, the C library included, and a shell as the official image has."""
    return cached(
        "haproxy",
        f"{_RELEASE_WITH_HAPROXY_3}-dash",
        lambda to: bootstrap_debian(to, "extract", ("haproxy", "dash"), _RELEASE_WITH_HAPROXY_3),
    )


def haproxy_command() -> list[str | Path]:
    usr = haproxy_root() / "usr"
    libraries = usr / "lib/x86_64-linux-gnu"
    return [libraries / "ld-linux-x86-64.so.2", "--library-path", f"{libraries}:{usr / 'lib'}", usr / "sbin/haproxy"]


def unpack_debian_package(name: str, directory: Path) -> None:
    """Unpacks it without installing it, which might start a service."""
    if os.geteuid() == 0:
        with locked("apt"):
            run("apt-get", "update")
    run("env", "--chdir", directory, "apt-get", "download", name)
    [package] = directory.glob("*.deb")
    run("dpkg-deb", "--extract", package, directory)
    package.unlink()


def _apt_sources() -> list[Path]:
    """This machine's own mirror if it serves the release, or else none, for mmdebstrap's default."""
    for path in (Path("/etc/apt/sources.list.d/debian.sources"), Path("/etc/apt/sources.list")):
        if path.exists() and _DEBIAN_RELEASE in path.read_text():
            return [path]
    return []


def _debian_program(name: str) -> Path:
    with locked("apt"):
        if not shutil.which(name):
            if missing_programs():
                raise LookupError(f"{name} is not installed: install the package {_DEBIAN[name]}")
            absent = [package for program, package in _DEBIAN.items() if not shutil.which(program)]
            env = {**os.environ, "DEBIAN_FRONTEND": "noninteractive"}
            run("apt-get", "update", env=env)
            # gcc alone does not bring the C library's headers, nor mmdebstrap the keys that Ubuntu lacks.
            implied = ("libc6-dev", "debian-archive-keyring")
            run("apt-get", "install", "--yes", "--no-install-recommends", *implied, *absent, env=env)
    return Path(shutil.which(name) or name)
