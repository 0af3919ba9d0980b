"""Kubernetes' control plane as plain processes."""

import socket
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from e2e.cluster import toolchain
from e2e.cluster.network import API_SERVICE_ADDRESS, SERVICE_RANGE
from e2e.cluster.pki import Authority
from e2e.cluster.process import Daemon, kill_all
from e2e.cluster.shell import REPOSITORY, run, wait_until
from e2e.simulation.node import FEATURE_GATES

_DNS_SECONDS = 30
_GATES = "--feature-gates=" + ",".join(f"{name}={is_on}" for name, is_on in FEATURE_GATES.items())


class ControlPlane:
    def __init__(self, directory: Path, address: str, port: int, prefix: Sequence[str] = ()) -> None:
        self.directory, self.address, self.port, self.prefix = directory, address, port, prefix
        self.url = f"https://{address}:{port}"
        self.kubeconfig = directory / "kubeconfig"
        self.authority = Authority(directory / "pki")

    def start_api_server(self, etcd_port: int, etcd_peer_port: int, *flags: str) -> None:
        ca = self.authority.create()
        names = [f"IP:{self.address}", f"IP:{API_SERVICE_ADDRESS}", "DNS:kubernetes.default.svc"]
        serving = self.authority.issue("api-server", "/CN=kube-apiserver", names)
        tokens = self.authority.issue("tokens", "/CN=service-accounts")
        admin = self.authority.issue("admin", "/O=system:masters/CN=admin")
        self.authority.write_kubeconfig(self.kubeconfig, self.url, admin)
        etcd = f"http://127.0.0.1:{etcd_port}"
        database = self._start(
            "etcd",
            f"--data-dir={self.directory / 'etcd'}",
            f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}",
            f"--listen-peer-urls=http://127.0.0.1:{etcd_peer_port}",
            "--unsafe-no-fsync",
        )
        server = self._start(
            "kube-apiserver",
            f"--etcd-servers={etcd}",
            f"--bind-address={self.address}",
            f"--advertise-address={self.address}",
            f"--secure-port={self.port}",
            f"--service-cluster-ip-range={SERVICE_RANGE}",
            "--authorization-mode=Node,RBAC",
            "--enable-admission-plugins=NodeRestriction",
            "--allow-privileged",
            _GATES,
            "--enable-aggregator-routing",
            f"--client-ca-file={ca.certificate}",
            f"--tls-cert-file={serving.certificate}",
            f"--tls-private-key-file={serving.key}",
            "--kubelet-preferred-address-types=InternalIP",
            f"--kubelet-client-certificate={admin.certificate}",
            f"--kubelet-client-key={admin.key}",
            "--service-account-issuer=https://kubernetes.default.svc",
            f"--service-account-key-file={tokens.certificate}",
            f"--service-account-signing-key-file={tokens.key}",
            *flags,
        )
        kubectl = (*self.prefix, toolchain.binary("kubectl"), f"--kubeconfig={self.kubeconfig}")
        wait_until(
            "the API server",
            lambda: (
                database.require()
                and server.require()
                and run(*kubectl, "get", "--raw=/readyz")
                and run(*kubectl, "get", "--raw=/api/v1/namespaces/default")
            ),
        )

    def start_controllers(self) -> None:
        common = (f"--kubeconfig={self.kubeconfig}", "--leader-elect=false", "--secure-port=0", _GATES)
        self._start("kube-scheduler", *common)
        self._start(
            "kube-controller-manager",
            *common,
            f"--service-account-private-key-file={self.authority.pair('tokens').key}",
            f"--root-ca-file={self.authority.pair('ca').certificate}",
            f"--flex-volume-plugin-dir={self.directory / 'flex-volumes'}",
            # Tests would otherwise spend their time waiting for these loops.
            "--pvclaimbinder-sync-period=1s",
            "--node-monitor-period=1s",
            "--horizontal-pod-autoscaler-sync-period=1s",  # the autoscaling benchmark depends on this value
            "--kube-api-qps=200",
            "--kube-api-burst=400",
        )

    def start_dns(self) -> None:
        """Answers and denials live for 30 seconds, and are cached, as with kube-dns or NodeLocal DNSCache."""
        corefile = self.directory / "Corefile"
        corefile.write_text(
            f"""cluster.local {{
                bind {self.address}
                kubernetes cluster.local {{
                    kubeconfig "{self.kubeconfig}" e2e
                    ttl {_DNS_SECONDS}
                }}
                cache {_DNS_SECONDS}
            }}
            {host_zone(self.address, f"bind {self.address}")}"""
        )
        self._start("coredns", "-conf", str(corefile))

    def start_policy_enforcer(self) -> None:
        module = ("env", f"--chdir={REPOSITORY}", sys.executable, "-m", "e2e.cluster.policy_enforcer")
        Daemon(self.directory, "policy-enforcer").start(*self.prefix, *module, self.directory, self.url)

    def _start(self, program: str, *flags: str) -> Daemon:
        daemon = Daemon(self.directory, program)
        daemon.start(*self.prefix, toolchain.binary(program), *flags)
        return daemon


def host_zone(address: str, options: str = "") -> str:
    """A CoreDNS server block that resolves every name under .test to the address."""
    return f"""test {{
        {options}
        template IN A {{
            answer "{{{{ .Name }}}} 60 IN A {address}"
        }}
        template ANY ANY {{
            rcode NOERROR
        }}
    }}
    """


@contextmanager
def api_server() -> Iterator[Path]:
    """An API server with RBAC on loopback, with no controllers or nodes. Gives an admin's kubeconfig."""
    with tempfile.TemporaryDirectory(prefix="api-server-") as directory:
        port, etcd_port, etcd_peer_port = _free_ports(3)
        plane = ControlPlane(Path(directory), "127.0.0.1", port)
        try:
            plane.start_api_server(
                etcd_port,
                etcd_peer_port,
                # Endpoints may not be on loopback, and no controller makes the default service accounts.
                "--endpoint-reconciler-type=none",
                "--disable-admission-plugins=ServiceAccount",
            )
            yield plane.kubeconfig
        finally:
            kill_all(plane.directory)


def create_crds(kubeconfig: Path) -> None:
    """Creates our CRDs and waits until they are served. `kubectl wait` fails on a CRD with no conditions yet."""
    kubectl = (toolchain.binary("kubectl"), f"--kubeconfig={kubeconfig}", f"--cache-dir={kubeconfig.parent / 'cache'}")
    run(*kubectl, "create", "--filename", REPOSITORY / "crds")
    wait_until("the CRDs", lambda: run(*kubectl, "get", "inferencemodels,gpunodes", "--output=json"))


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in servers]
