"""What NetworkPolicies mean for one node, as iptables rules. Debian and conda-forge have no plugin that does this.

The rules are in the `security` table, which kube-proxy leaves alone. Its FORWARD chain sees a packet after a Service's
address has become a pod's, and never sees those between a pod and its own node, which Kubernetes always allows.
A refused packet is dropped, so the caller waits for its time-out, as with Calico and Cilium.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from ipaddress import IPv4Network, ip_network
from typing import Any

Json = dict[str, Any]


@dataclass(frozen=True)
class _Direction:
    policy_type: str
    peers: str
    own_flag: str
    peer_flag: str


_DIRECTIONS = (_Direction("Egress", "to", "-s", "-d"), _Direction("Ingress", "from", "-d", "-s"))


@dataclass(frozen=True)
class Objects:
    pods: Sequence[Json]
    namespaces: Sequence[Json]
    policies: Sequence[Json]


def rules_for(node: str, objects: Objects) -> str:
    """The input of `iptables-restore`. Each isolated pod has a chain for each direction, which returns or drops."""
    pods = sorted(filter(_has_own_address, objects.pods), key=_address)
    namespaces = {found["metadata"]["name"]: found["metadata"].get("labels", {}) for found in objects.namespaces}
    chains, rules = [], ["-A FORWARD -m conntrack --ctstate ESTABLISHED,RELATED -j ACCEPT"]
    for pod in (pod for pod in pods if pod["spec"].get("nodeName") == node):
        for direction in _DIRECTIONS:
            if policies := [policy for policy in objects.policies if _isolates(policy, pod, direction)]:
                chain = f"{direction.policy_type}-{_address(pod)}"
                allowed = {match for p in policies for match in _allowed(p, pod, direction, pods, namespaces)}
                allowed.add(f"{direction.peer_flag} {_address(pod)}")  # a pod cannot be closed to itself
                chains.append(f":{chain} - [0:0]")
                rules.append(f"-A FORWARD {direction.own_flag} {_address(pod)} -j {chain}")
                rules += [*(f"-A {chain} {match} -j RETURN" for match in sorted(allowed)), f"-A {chain} -j DROP"]
    return "\n".join(["*security", *dict.fromkeys(chains), *rules, "COMMIT", ""])


def _isolates(policy: Json, pod: Json, direction: _Direction) -> bool:
    return (
        policy["metadata"]["namespace"] == pod["metadata"]["namespace"]
        and direction.policy_type in policy["spec"]["policyTypes"]
        and _selects(policy["spec"].get("podSelector", {}), pod["metadata"].get("labels", {}))
    )


def _allowed(
    policy: Json, pod: Json, direction: _Direction, pods: Sequence[Json], namespaces: Mapping[str, Mapping[str, str]]
) -> Iterator[str]:
    for rule in policy["spec"].get(direction.policy_type.lower(), []):
        for peer in rule.get(direction.peers) or [{"ipBlock": {"cidr": "0.0.0.0/0"}}]:
            if "ipBlock" in peer:
                ranges = _ranges(peer["ipBlock"])
                others = [other for other in pods if any(ip_network(_address(other)).subnet_of(r) for r in ranges)]
            else:
                ranges = []
                others = [other for other in pods if _is_peer(peer, other, policy["metadata"]["namespace"], namespaces)]
            for port in rule.get("ports") or [None]:
                if port and isinstance(port.get("port"), str) and direction.policy_type == "Egress":
                    # A port's name means what it does in the pod that is called.
                    targets = [(_address(other), other) for other in others]
                else:
                    addresses = map(str, ranges) if "ipBlock" in peer else map(_address, others)
                    targets = [(address, pod) for address in addresses]
                for address, called in targets:
                    yield from (f"{direction.peer_flag} {address}{match}" for match in _port_matches(port, called))


def _port_matches(port: Json | None, called: Json) -> list[str]:
    if port is None:
        return [""]
    protocol, wanted = port.get("protocol", "TCP"), port.get("port")
    match = f" -p {protocol.lower()}"
    if wanted is None:
        return [match]
    if isinstance(wanted, int):
        return [f"{match} --dport {wanted}:{port.get('endPort', wanted)}"]
    return [
        f"{match} --dport {declared['containerPort']}"
        for container in called["spec"]["containers"]
        for declared in container.get("ports", [])
        if (declared.get("name"), declared.get("protocol", "TCP")) == (wanted, protocol)
    ]


def _ranges(block: Json) -> list[IPv4Network]:
    """The cluster has no IPv6."""
    if ":" in block["cidr"]:
        return []
    ranges = [IPv4Network(block["cidr"], strict=False)]
    for hole in (IPv4Network(text, strict=False) for text in block.get("except", [])):
        outside = [whole for whole in ranges if not whole.subnet_of(hole)]
        ranges = [part for r in outside for part in (r.address_exclude(hole) if hole.subnet_of(r) else [r])]
    return ranges


def _is_peer(peer: Json, pod: Json, own_namespace: str, namespaces: Mapping[str, Mapping[str, str]]) -> bool:
    namespace = pod["metadata"]["namespace"]
    if "namespaceSelector" in peer:
        is_in_scope = namespace in namespaces and _selects(peer["namespaceSelector"], namespaces[namespace])
    else:
        is_in_scope = namespace == own_namespace
    return is_in_scope and _selects(peer.get("podSelector", {}), pod["metadata"].get("labels", {}))


def _selects(selector: Json, labels: Mapping[str, str]) -> bool:
    def holds(requirement: Json) -> bool:
        key, operator = requirement["key"], requirement["operator"]
        is_met = key in labels and (operator in ("Exists", "DoesNotExist") or labels[key] in requirement["values"])
        return is_met == (operator in ("In", "Exists"))

    has_labels = selector.get("matchLabels", {}).items() <= labels.items()
    return has_labels and all(map(holds, selector.get("matchExpressions", [])))


def _has_own_address(pod: Json) -> bool:
    """No selector matches a pod on its node's network, and a pod that has ended has given its address back."""
    has_ended = pod["status"].get("phase") in ("Succeeded", "Failed")
    return "podIP" in pod["status"] and not pod["spec"].get("hostNetwork") and not has_ended


def _address(pod: Json) -> str:
    return pod["status"]["podIP"]
