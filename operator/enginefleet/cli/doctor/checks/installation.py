"""Checks enginefleet's own versions, operator and agents."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta

from enginefleet.api.names import RUNTIME_LABEL
from enginefleet.api.problem import Stage
from enginefleet.api.schema import Json
from enginefleet.cli.doctor.cluster_state import ClusterState, Installation
from enginefleet.cli.doctor.finding import DoctorCheck, Finding, FindingLevel, counted
from enginefleet.cli.doctor.presets import fitting_preset
from enginefleet.controller.decide.common.pod_problems import reported_problem
from enginefleet.controller.views import Pod

OLDEST_KUBERNETES = (1, 32)
_CRD_COUNT = 2
_STALE_LEASE = timedelta(minutes=2)  # far above the lease's duration, since this machine's clock may be off
_APPLY_CRDS = "Run `kubectl apply --server-side --force-conflicts -f crds/`. Helm does not upgrade CRDs."


def versions(cluster: ClusterState) -> Iterator[Finding]:
    check, installed = DoctorCheck("versions"), cluster.installation
    if cluster.kubernetes_version < OLDEST_KUBERNETES:
        oldest = ".".join(map(str, OLDEST_KUBERNETES))
        yield check.found(
            FindingLevel.FAILED, f"Kubernetes {cluster.kubernetes} is too old", f"Upgrade it to {oldest} or later."
        )
    else:
        yield check.ok(f"Kubernetes {cluster.kubernetes}")
    chart = installed and installed.operator["metadata"].get("labels", {}).get("app.kubernetes.io/version")
    is_other_release = bool(installed) and chart != cluster.own_version
    if is_other_release:
        message = f"the chart is at {chart}, and this command at {cluster.own_version}"
        yield check.found(
            FindingLevel.WARNING, message, "Use the command of the chart's release, or upgrade the chart."
        )
    if not all(cluster.current_definitions.values()):
        message = f"the CRDs lack fields of {cluster.own_version}, whose operator does nothing until they have them"
        yield check.found(FindingLevel.WARNING if is_other_release else FindingLevel.FAILED, message, _APPLY_CRDS)
    elif installed and len(cluster.current_definitions) < _CRD_COUNT:
        yield check.found(FindingLevel.FAILED, "the CRD of InferenceModel or of GpuNode is missing", _APPLY_CRDS)
    elif installed and not is_other_release:
        yield check.ok(f"enginefleet {chart}, with its CRDs")


def operator(cluster: ClusterState) -> Iterator[Finding]:
    if not (installed := cluster.installation):
        return
    check, wanted = DoctorCheck("operator"), installed.operator["spec"]["replicas"]
    pods = [pod for pod in installed.pods if pod.role == "operator"]
    ready = sum(pod.ready for pod in pods)
    lease = installed.lease["spec"] if installed.lease else {}
    renewed = lease.get("holderIdentity") and lease.get("renewTime")
    has_leader = bool(renewed and cluster.now - datetime.fromisoformat(renewed) < _STALE_LEASE)
    if not wanted:
        yield check.found(
            FindingLevel.FAILED, "it is scaled to zero", "Set the chart's operator.replicas, and `helm upgrade`."
        )
    elif ready < wanted:
        level, count = FindingLevel.WARNING if ready else FindingLevel.FAILED, f"{ready} of {wanted} ready"
        if len(pods) < wanted:
            yield _creation_failure(
                check, level, count, installed, f"deployment/{installed.operator['metadata']['name']}"
            )
        yield from _unready_findings(check, level, count, [pod for pod in pods if not pod.ready])
    elif has_leader:
        yield check.ok(f"{counted(ready, 'pod')} ready, and one is the leader")
    if ready and not has_leader:
        remedy = f"Read `kubectl logs -n {cluster.namespace} -l enginefleet.dev/role=operator`."
        yield check.found(
            FindingLevel.FAILED, "by this machine's clock, no replica holds the lease, so none acts", remedy
        )


def agents(cluster: ClusterState) -> Iterator[Finding]:
    if not (installed := cluster.installation):
        return
    check = DoctorCheck("agents")
    sets = {found["spec"]["selector"]["matchLabels"].get(RUNTIME_LABEL): found for found in installed.agent_sets}
    for runtime in installed.settings.runtimes:
        if runtime in sets:
            yield from _agents_of(check, cluster, installed, runtime, sets[runtime])
        else:
            yield check.found(
                FindingLevel.FAILED, f"runtime {runtime} has no DaemonSet", "`helm upgrade` makes it again."
            )
    with_agent = {pod.node for runtime in installed.settings.runtimes for pod in cluster.agent_pods(runtime)}
    if with_agent and (without_agent := [node.name for node in cluster.nodes_with_gpus if node.name not in with_agent]):
        message = f"no agent runs on {counted(len(without_agent), 'GPU node')}, so no model will run there"
        yield check.found(FindingLevel.WARNING, message, _selector_remedy(cluster), without_agent)


def _agents_of(
    check: DoctorCheck, cluster: ClusterState, installed: Installation, runtime: str, found: Json
) -> Iterator[Finding]:
    name, pods, reports = f"runtime {runtime}", cluster.agent_pods(runtime), cluster.reports(runtime)
    wanted, ready = found.get("status", {}).get("desiredNumberScheduled", 0), [pod for pod in pods if pod.ready]
    # A DaemonSet whose every pod is refused may never get as far as counting its nodes.
    is_refused = found["metadata"]["name"] in installed.refusals and not pods
    if not (wanted or pods or is_refused):
        is_alone = not any(map(cluster.agent_pods, installed.settings.runtimes))
        message = f"{name}: no node matches its agents' selector"
        yield check.found(FindingLevel.FAILED if is_alone else FindingLevel.WARNING, message, _selector_remedy(cluster))
        return
    level = FindingLevel.WARNING if ready else FindingLevel.FAILED
    count = f"{name}: {len(ready)} of {max(wanted, len(pods))} ready"
    if len(pods) < wanted or is_refused:
        yield _creation_failure(check, level, count, installed, f"daemonset/{found['metadata']['name']}")
    yield from _unready_findings(check, level, count, [pod for pod in pods if not pod.ready])
    if unreported := [pod.node for pod in ready if pod.node not in reports]:
        example = next(pod.name for pod in ready if pod.node in unreported)
        remedy = f"Read its log: `kubectl logs -n {cluster.namespace} {example}`."
        yield check.found(
            FindingLevel.WARNING if reports else FindingLevel.FAILED,
            f"{name}: an agent has not reported",
            remedy,
            unreported,
        )
    elif len(ready) == len(pods) >= wanted and pods:
        yield check.ok(count)
    if stale := [node for node, report in reports.items() if report.runtime != installed.settings.runtimes[runtime]]:
        remedy = f"Wait for `kubectl rollout status -n {cluster.namespace} daemonset/{found['metadata']['name']}`."
        yield check.found(FindingLevel.WARNING, f"{name}: an agent still runs an earlier version of it", remedy, stale)


def _selector_remedy(cluster: ClusterState) -> str:
    fitting = fitting_preset(cluster)
    hint = f" The preset {fitting.name} looks for the label {fitting.node_label}." if fitting else ""
    return f"Label the GPU nodes to match the chart's agent.nodeSelector and the runtime's own, or change those.{hint}"


def _creation_failure(
    check: DoctorCheck, level: FindingLevel, count: str, installed: Installation, owner: str
) -> Finding:
    """Returns the finding for a Deployment or DaemonSet that cannot create its pods."""
    name = owner.partition("/")[2]
    refusals = [text for creator, text in installed.refusals.items() if name in (creator, creator.rpartition("-")[0])]
    remedy = f"`kubectl describe -n {installed.settings.namespace} {owner}` says what refuses them. Fix that."
    return check.found(level, f"{count}, since pods cannot be created", remedy, evidence=refusals[-1:])


def _unready_findings(check: DoctorCheck, level: FindingLevel, count: str, pods: Sequence[Pod]) -> Iterator[Finding]:
    """Yields one finding for each reason why pods are not ready."""
    by_reason = defaultdict(list)
    for pod in pods:
        problem = reported_problem(pod, Stage.CHECK)
        by_reason[problem and problem.reason].append((pod, problem))
    for alike in by_reason.values():
        (pod, problem), nodes = alike[0], [pod.node for pod, _ in alike if pod.node]
        describe = f"`kubectl describe pod -n {pod.metadata.namespace} {pod.name}`"
        if problem:
            yield check.found(
                level, f"{count}. {problem}", f"{problem.remedy} See {describe}.", nodes, problem.evidence
            )
        else:
            remedy = f"A first start pulls a large image. If it lasts, see {describe}."
            yield check.found(
                level, f"{count}. The others have not started", remedy, nodes, [*filter(None, [pod.unschedulable])]
            )
