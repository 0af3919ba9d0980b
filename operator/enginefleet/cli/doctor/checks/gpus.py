"""Checks drivers and GPUs: from the agents' reports, or before the install from NVIDIA's node labels."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from enginefleet.agent.gpus.compatibility import NvmlDevice, SoftwareStack, incompatibility
from enginefleet.api.gpunode import AgentReport, Gpu
from enginefleet.api.problem import Problem
from enginefleet.cli.doctor.cluster_state import ClusterState
from enginefleet.cli.doctor.finding import DoctorCheck, Finding, FindingLevel, counted
from enginefleet.cli.output import listed
from enginefleet.diagnosis import Reason

DEFAULT_TENSORRT, _DEFAULT_CUDA, _DEFAULT_DRIVER = "10.16.1.11", 13, 580
_DRIVER_LABELS = ("nvidia.com/cuda.driver-version.major", "nvidia.com/cuda.driver.major")
_PRODUCT_LABEL, _SM_LABELS = "nvidia.com/gpu.product", ("nvidia.com/gpu.compute.major", "nvidia.com/gpu.compute.minor")
_LATER = "Run this again after the install, when the agents have reported."
_DRIVER, _CLASSES = DoctorCheck("driver"), DoctorCheck("GPU classes")


def drivers(cluster: ClusterState) -> Iterator[Finding]:
    if not cluster.installation:
        yield from _labelled_drivers(cluster)
        return
    for runtime in cluster.installation.settings.runtimes:
        reports = cluster.reports(runtime)
        faults = [(node, problem) for node, report in reports.items() for problem in _node_problems(report)]
        faulty = {node for node, _ in faults}
        sound = {node: report.driver_version or "unknown" for node, report in reports.items() if node not in faulty}
        if sound:
            suits = f"{listed(sorted(set(sound.values())))} suits runtime {runtime}"
            yield _DRIVER.ok(f"{suits} on {counted(len(sound), 'node')}")
        yield from _grouped(_DRIVER, _level(reports), f"runtime {runtime}", faults)


def classes(cluster: ClusterState) -> Iterator[Finding]:
    if not cluster.installation:
        yield from _labelled_classes(cluster)
        return
    for runtime in cluster.installation.settings.runtimes:
        reports, by_class = cluster.reports(runtime), defaultdict[str, list[tuple[str, Gpu]]](list)
        for node, report in reports.items():
            for gpu in report.gpus:
                by_class[gpu.gpu_class].append((node, gpu))
        for name, gpus in sorted(by_class.items()):
            subject = f"{name} with runtime {runtime}"
            if usable := [node for node, gpu in gpus if not gpu.problem]:
                yield _CLASSES.ok(f"{subject}: {counted(len(usable), 'GPU')} on {counted(len(set(usable)), 'node')}")
            faults = [(node, gpu.problem) for node, gpu in gpus if gpu.problem and not _is_driver_problem(gpu.problem)]
            yield from _grouped(_CLASSES, _level(reports), subject, faults)
            yield from _grouped(
                _CLASSES, FindingLevel.NOTE, subject, [(n, g.limitation) for n, g in gpus if g.limitation]
            )
        if empty := [node for node, report in reports.items() if not (report.gpus or report.problems)]:
            remedy = "Keep the agents off such nodes with the chart's agent.nodeSelector, or check agent.gpuAccess."
            yield _CLASSES.found(_level(reports), f"the agent of runtime {runtime} finds no GPU", remedy, empty)


def _is_driver_problem(problem: Problem) -> bool:
    return problem.reason == Reason.DRIVER_TOO_OLD


def _node_problems(report: AgentReport) -> list[Problem]:
    return [*report.problems, *(gpu.problem for gpu in report.gpus if gpu.problem and _is_driver_problem(gpu.problem))]


def _level(reports: Mapping[str, AgentReport]) -> FindingLevel:
    """Returns `failed` if the runtime is left with no usable GPU, and otherwise `warning`."""
    sound = (report for report in reports.values() if all(p.reason == Reason.GPU_LOST for p in report.problems))
    return (
        FindingLevel.WARNING if any(not gpu.problem for report in sound for gpu in report.gpus) else FindingLevel.FAILED
    )


def _grouped(
    check: DoctorCheck, level: FindingLevel, subject: str, faults: Iterable[tuple[str, Problem]]
) -> Iterator[Finding]:
    """Yields one finding for each reason, with all the nodes that have it."""
    by_reason = defaultdict[str, dict[str, Problem]](dict)
    for node, problem in faults:
        by_reason[problem.reason][node] = problem
    for by_node in by_reason.values():
        problem = by_node[min(by_node)]
        yield check.found(level, f"{subject}: {problem}", problem.remedy, list(by_node), problem.evidence)


def _labelled_drivers(cluster: ClusterState) -> Iterator[Finding]:
    labels = {n.name: next(filter(None, map(n.labels.get, _DRIVER_LABELS)), "") for n in cluster.nodes_with_gpus}
    branches = {node: int(label) for node, label in labels.items() if label.isdecimal()}
    needs = f"the default runtime needs r{_DEFAULT_DRIVER} or later"
    if new := sorted({f"r{branch}" for branch in branches.values() if branch >= _DEFAULT_DRIVER}):
        yield _DRIVER.ok(f"{listed(new)} suits the default runtime")
    if old := {node: f"r{branch}" for node, branch in branches.items() if branch < _DEFAULT_DRIVER}:
        # This is only a warning, since another runtime or CUDA's forward compatibility may work.
        message = f"the driver is {listed(sorted(set(old.values())))}, and {needs}"
        yield _DRIVER.found(FindingLevel.WARNING, message, Reason.DRIVER_TOO_OLD.remedy, list(old))
    if unknown := list(labels.keys() - branches.keys()):
        yield _DRIVER.found(FindingLevel.NOTE, f"{needs}, and no label gives the version", _LATER, unknown)


def _labelled_classes(cluster: ClusterState) -> Iterator[Finding]:
    by_product, unknown = defaultdict(list), []
    for node in cluster.nodes_with_gpus:
        major, minor = (node.labels.get(label, "") for label in _SM_LABELS)
        if major.isdecimal() and minor.isdecimal():
            by_product[node.labels.get(_PRODUCT_LABEL, "the GPU"), int(major + minor)].append(node.name)
        else:
            unknown.append(node.name)
    stack = SoftwareStack(
        driver="", driver_cuda=_DEFAULT_CUDA * 1000, tensorrt=DEFAULT_TENSORRT, cuda_major=_DEFAULT_CUDA
    )
    for (product, sm), nodes in sorted(by_product.items()):
        if problem := incompatibility(NvmlDevice(uuid="", product=product, sm=sm), stack):
            yield _CLASSES.found(FindingLevel.WARNING, problem.message, problem.remedy, nodes)
        else:
            yield _CLASSES.ok(f"{product} on {counted(len(nodes), 'node')} suits the default runtime")
    if unknown:
        yield _CLASSES.found(FindingLevel.NOTE, "no label says which GPUs there are", _LATER, unknown)
