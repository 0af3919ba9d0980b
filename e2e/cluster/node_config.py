"""The configuration files of a Docker-free node."""

import json
import uuid

from e2e.cluster import network
from e2e.simulation.node import FEATURE_GATES, containerd_runtime


def files(slot: int, pause_image: str) -> dict[str, str]:
    """Contents, by path in the node."""
    return {
        "etc/machine-id": uuid.uuid4().hex + "\n",
        "etc/hosts": "127.0.0.1 localhost\n",
        "etc/resolv.conf": "",
        "etc/passwd": "root:x:0:0::/root:/bin/sh\n",
        "etc/group": "root:x:0:\n",
        "etc/containerd/config.toml": _containerd(pause_image),
        "etc/cni/net.d/10-pods.conflist": json.dumps(_cni(slot)),
        "etc/kubernetes/kubelet.json": json.dumps(_KUBELET),
        "etc/kubernetes/kube-proxy.json": json.dumps(_KUBE_PROXY),
    }


def _containerd(pause_image: str) -> str:
    return f"""version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{pause_image}"
# Lowering an OOM score takes CAP_SYS_RESOURCE, which root in a sandbox may lack.
restrict_oom_score_adj = true
disable_apparmor = true
enable_cdi = true
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "/usr/lib/cni"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
{containerd_runtime(systemd_cgroup=False)}"""


def _cni(slot: int) -> dict[str, object]:
    routes = [{"dst": to} for to in (network.POD_RANGE, network.SERVICE_RANGE, network.NODE_RANGE)]
    addresses = {"type": "host-local", "subnet": network.pod_range(slot), "routes": routes}
    bridge = {"type": "bridge", "bridge": "cni0", "isGateway": True, "hairpinMode": True, "ipam": addresses}
    return {"cniVersion": "0.4.0", "name": "pods", "plugins": [bridge]}


_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "authentication": {"x509": {"clientCAFile": "/etc/kubernetes/ca.crt"}},
    "tlsCertFile": "/etc/kubernetes/kubelet.crt",
    "tlsPrivateKeyFile": "/etc/kubernetes/kubelet.key",
    "clusterDNS": [network.HOST_ADDRESS],
    "clusterDomain": "cluster.local",
    "resolvConf": "",
    # The machine is not the kubelet's to manage.
    "cgroupDriver": "cgroupfs",
    "failCgroupV1": False,
    "failSwapOn": False,
    "oomScoreAdj": 0,
    "protectKernelDefaults": True,
    "evictionHard": {"memory.available": "0%", "nodefs.available": "0%", "imagefs.available": "0%"},
    "imageGCHighThresholdPercent": 100,
    # Tests would otherwise spend their time waiting for these.
    "nodeStatusUpdateFrequency": "1s",
    "syncFrequency": "10s",
    "featureGates": {"KubeletCrashLoopBackOffMax": True, **FEATURE_GATES},
    "crashLoopBackOff": {"maxContainerRestartPeriod": "10s"},
}

_KUBE_PROXY = {
    "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
    "kind": "KubeProxyConfiguration",
    "clientConnection": {"kubeconfig": "/etc/kubernetes/kube-proxy.conf"},
    "clusterCIDR": network.POD_RANGE,
    "iptables": {"minSyncPeriod": "100ms"},
    # Zero leaves the machine's own settings alone.
    "oomScoreAdj": 0,
    "conntrack": {"maxPerCore": 0, "tcpEstablishedTimeout": "0s", "tcpCloseWaitTimeout": "0s"},
}
