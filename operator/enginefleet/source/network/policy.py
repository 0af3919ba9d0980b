"""Decides which schemes, hosts and addresses a download may use. It does no I/O."""

import socket
from fnmatch import fnmatchcase
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

from enginefleet.api.source.fetch import SourcePolicy
from enginefleet.diagnosis import Failure, Reason

_LOCAL_NETWORKS = [
    ip_network(network)
    for network in (
        "0.0.0.0/8",  # Linux connects 0.0.0.0 to the host itself
        "127.0.0.0/8",
        "169.254.0.0/16",
        "fe80::/10",
        # Instance metadata outside the link-local ranges: AWS, Google Cloud, Alibaba Cloud.
        "fd00:ec2::/32",
        "fd20:ce::254/128",
        "100.100.100.200/32",
    )
]
# Compatible (which covers :: and ::1), mapped and NAT64 addresses end in an IPv4 address.
_IPV4_CARRIERS = [ip_network(network) for network in ("::/96", "::ffff:0:0/96", "64:ff9b::/96")]


def check_scheme(policy: SourcePolicy, scheme: str) -> None:
    if policy.schemes and scheme not in policy.schemes:
        raise Failure(Reason.SOURCE_FORBIDDEN, f"the scheme {scheme} is not one of {', '.join(policy.schemes)}")


def check_host(policy: SourcePolicy, host: str) -> None:
    host = host.lower().rstrip(".")
    if policy.hosts and not any(fnmatchcase(host, pattern.lower()) for pattern in policy.hosts):
        raise Failure(Reason.SOURCE_FORBIDDEN, f"the host {host} matches none of {', '.join(policy.hosts)}")
    check_address(policy, host)


def check_address(policy: SourcePolicy, address: str) -> None:
    if not policy.allow_local_addresses and is_local(address):
        raise Failure(
            Reason.SOURCE_FORBIDDEN,
            f"the download leads to {address}, a loopback, link-local or instance-metadata address",
        )


def is_local(host: str) -> bool:
    """Whether a name or an address, in any spelling, is known to be local without asking DNS."""
    address = _parse_address(host)
    if address is None:
        return host.rpartition(".")[2] == "localhost"
    if any(address in carrier for carrier in _IPV4_CARRIERS):
        address = IPv4Address(address.packed[-4:])
    return any(address in network for network in _LOCAL_NETWORKS)


def _parse_address(host: str) -> IPv4Address | IPv6Address | None:
    try:
        # inet_aton reads what the resolver reads: 127.1, 0x7f000001, 2130706433.
        return ip_address(host if ":" in host else socket.inet_aton(host))
    except (OSError, ValueError):
        return None
