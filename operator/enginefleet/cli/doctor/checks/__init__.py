"""The checks of `enginefleet doctor`. Each is a pure function from the cluster's state to findings."""

from enginefleet.cli.doctor.checks import access, gpus, installation, monitoring, platform, sharing
from enginefleet.cli.doctor.cluster_state import ClusterState
from enginefleet.cli.doctor.finding import Finding

_CHECKS = (
    installation.versions,
    platform.preset,
    platform.device_plugin,
    sharing.mechanisms,
    platform.runtime_class,
    platform.pod_security,
    installation.operator,
    installation.agents,
    gpus.drivers,
    platform.driver_upgrades,
    gpus.classes,
    access.enforcement,
    access.upgrade,
    monitoring.monitoring,
)


def run_checks(cluster: ClusterState) -> list[Finding]:
    return [finding for check in _CHECKS for finding in check(cluster)]
