"""The Debian root that all Docker-free nodes share."""

from pathlib import Path

from e2e.cluster import toolchain
from e2e.cluster.shell import cached, digest

# Debian 12's containerd predates CDI, through which a DRA driver gives a container its devices.
_RELEASE = "trixie"
_PACKAGES = (
    *("base-files", "coreutils", "dash", "findutils", "grep", "jq", "mount", "util-linux"),
    *("containerd", "runc", "containernetworking-plugins", "conntrack", "iproute2", "iptables"),
)


def node_root() -> Path:
    return cached("node-root", digest(_RELEASE, *_PACKAGES), _extract)


def _extract(root: Path) -> None:
    # Unpacking is several times faster than installing, and lacks only these links.
    toolchain.bootstrap_debian(root, "extract", _PACKAGES, _RELEASE)
    for family in ("iptables", "ip6tables"):
        for suffix in ("", "-save", "-restore"):
            (root / "usr/sbin" / f"{family}{suffix}").symlink_to("xtables-nft-multi")
    (root / "var/lib/containerd").mkdir(parents=True, exist_ok=True)
