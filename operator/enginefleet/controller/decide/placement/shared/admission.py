"""Works out which pods are on a node's shared GPUs, and which new ones may start on a time-sliced GPU.

The device plugin counts slices and not memory, and says which GPU a pod gets only once the pod has its node. So a pod
waits there until it is in the GpuNode's `admitted`. One plan at a time writes that list, and no entry goes before its
pod does, so pods that arrive together cannot overfill a GPU.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from enginefleet.api.gpunode import AdmittedPod, Gpu, GpuUse
from enginefleet.api.names import DEFAULT_GPU_RESOURCE, RELEASE_LABEL, SHARING_LABEL
from enginefleet.controller.decide.placement.scheduling import gpus_behind
from enginefleet.controller.decide.placement.shared.room import Occupant, SharedGpu, SharedNode
from enginefleet.controller.fleet import NodeState, ShareState
from enginefleet.controller.views import Pod
from enginefleet.controller.views.memory_need import MemoryNeed


def shared_node(state: NodeState, need: MemoryNeed | None = None, leaving: Collection[str] = ()) -> SharedNode | None:
    """Returns the node's shared GPUs once the pods with the UIDs in `leaving` are gone, or None if it has none.

    With DRA, GPUs count as shared where a pod shares one, or where the pod with this `need` would.
    """
    agents = state.gpu_node.agents.values()
    gpus = list({gpu.uuid: gpu for agent in agents for gpu in agent.gpus}.values())
    reporting = (agent for name, agent in state.gpu_node.agents.items() if name in state.agents_up)
    use = next((agent.gpu_use for agent in (*reporting, *agents) if agent.gpu_use), {})
    shared = list(_time_sliced(state, gpus, use))
    would_claim = need is not None and need.shares and not need.resource
    if not shared and (would_claim or any(p.demands.claims and SHARING_LABEL in p.metadata.labels for p in state.pods)):
        shared = [SharedGpu(gpu, None) for gpu in gpus]
    if not shared:
        return None
    node = _Accounts(state, shared, use).with_pods([pod for pod in state.pods if pod.metadata.uid not in leaving])
    return node if need is None or node.offers(need) else None


def _time_sliced(state: NodeState, gpus: Sequence[Gpu], use: Mapping[str, GpuUse]) -> Iterator[SharedGpu]:
    """Yields the GPUs that are offered as several slices. Where the agent cannot tell, the Node's resources show it."""
    resources = sorted(name for name in state.node.allocatable if name.startswith("nvidia.com/"))
    was_sliced = state.gpu_node.spec and state.gpu_node.spec.time_sliced
    if was_sliced and not (state.uses_dra or any(map(state.node.devices, resources))):
        # The device plugin or the kubelet is restarting, and waiting pods must go on waiting.
        asked = [name for pod in state.pods if (name := MemoryNeed.of_pod(pod).resource)]
        resource = max([*asked, *resources, DEFAULT_GPU_RESOURCE], key=lambda name: name.endswith(".shared"))
        yield from (SharedGpu(gpu, resource) for gpu in gpus)
        return
    for resource in resources:
        offered, behind = state.node.devices(resource), gpus_behind(resource, gpus, state.node)
        reported = {gpu.uuid: use[gpu.uuid].slices for gpu in behind if gpu.uuid in use and use[gpu.uuid].slices}
        if offered and reported:
            # The plugin can slice some of a node's GPUs under a name of their own, and offer the others whole.
            if resource.endswith(".shared") or not state.node.devices(f"{resource}.shared"):
                yield from (SharedGpu(gpu, resource, reported[gpu.uuid]) for gpu in behind if gpu.uuid in reported)
        elif offered >= 2 * len(behind):
            yield from (SharedGpu(gpu, resource, offered // len(behind)) for gpu in behind)


class _Accounts:
    """Puts a node's pods on its GPUs: first those that run, and then the others in the order of their arrival."""

    def __init__(self, state: NodeState, gpus: Sequence[SharedGpu], use: Mapping[str, GpuUse]) -> None:
        self._use, spec = use, state.gpu_node.spec
        self._was_guarded = bool(spec and spec.time_sliced)
        self._earlier = {
            (entry.namespace, entry.name): entry
            for entry in (spec.admitted if spec else ())
            # A pod that turns out to have another GPU is still waiting, and is judged again.
            if all(uuid in entry.gpus for uuid in use if f"{entry.namespace}/{entry.name}" in use[uuid].pods)
        }
        self._shares = {(share.namespace, share.pod): share for share in state.shares}
        ours = {_name(pod) for pod in state.pods}
        without_ours = [
            replace(gpu, taken_slices=found.taken_slices - len(ours & {*found.pods}), foreign_mib=found.used_mib)
            for gpu, found in ((gpu, use.get(gpu.gpu.uuid, GpuUse())) for gpu in gpus)
        ]
        to_come = (share for share in state.shares if share.state in (ShareState.EXPECTED, ShareState.PROMISED))
        expected = [share for share in to_come if f"{share.namespace}/{share.pod}" not in ours]
        self._node = SharedNode(state.gpu_node, without_ours, state.agents_up, expected)

    def with_pods(self, pods: Sequence[Pod]) -> SharedNode:
        admitted, waiting, refused, unlocated = [], set(), set(), []
        for pod in sorted(pods, key=lambda pod: (not self._may_be_running(pod), str(pod.scheduled_at), _name(pod))):
            need = MemoryNeed.of_pod(pod)
            gpus, earlier = self._gpus_of(pod, need), self._earlier.get((pod.metadata.namespace, pod.name))
            measured = max((self._node.mib_on(gpu, need) for gpu in gpus), default=0)
            mib = (earlier and earlier.memory_mib) or measured  # a deleted model's engine is no longer reported
            if gpus and (self._may_be_running(pod) or (pod.is_live and all(gpu.has_room(mib) for gpu in gpus))):
                admitted.append(_entry(pod, [gpu.gpu.uuid for gpu in gpus], mib))
                self._add(pod, gpus, mib)
            elif gpus:
                waiting.add(pod.metadata.uid)
                if not all(_will_have_room(gpu, mib) for gpu in gpus):
                    refused.add(pod.metadata.uid)
                self._add(pod, gpus, 0)  # it has its slice, and takes no memory
            elif earlier or not self._node.offers(need):  # it has a whole GPU, or one that is not offered just now
                admitted.append(earlier or _entry(pod, self._node.gpu_node.gpu_uuids, 0))
            else:
                unlocated.append((pod, need))
        # These count last, so that a guess never decides an admission.
        for pod, need in unlocated:
            waiting |= {pod.metadata.uid} if need.resource else set()
            for gpu in (self._node.gpus_with_room(need) or self._node.likely_gpus(need))[:1]:
                self._add(pod, [gpu], self._node.mib_on(gpu, need))
        admitted = (
            sorted(admitted, key=lambda entry: (entry.namespace, entry.name)) if self._node.is_time_sliced else []
        )
        return replace(self._node, admitted=admitted, waiting=waiting, refused=refused)

    def _may_be_running(self, pod: Pod) -> bool:
        """Whether the pod is past waiting: it is admitted, or it started before its node was known to be shared."""
        return (pod.metadata.namespace, pod.name) in self._earlier or pod.ready or not self._was_guarded

    def _gpus_of(self, pod: Pod, need: MemoryNeed) -> list[SharedGpu]:
        """Returns the GPUs to charge the pod to, or none while the agent has yet to report which it got."""
        possible = [gpu for gpu in self._node.gpus if gpu.resource == need.resource]
        uses = [(gpu, self._use[gpu.gpu.uuid]) for gpu in self._node.gpus if gpu.gpu.uuid in self._use]
        if reported := [gpu for gpu, use in uses if _name(pod) in use.pods]:
            return reported
        if earlier := self._earlier.get((pod.metadata.namespace, pod.name)):
            return [gpu for gpu in possible if gpu.gpu.uuid in earlier.gpus]
        is_certain = len(possible) == 1
        return possible if is_certain or (need.resource and (not uses or self._may_be_running(pod))) else []

    def _add(self, pod: Pod, gpus: Sequence[SharedGpu], memory_mib: int) -> None:
        namespace, share = pod.metadata.namespace, self._shares.get((pod.metadata.namespace, pod.name))
        occupant = Occupant(
            namespace,
            pod.model or "",
            pod.name,
            memory_mib,
            release=pod.metadata.labels.get(RELEASE_LABEL, ""),
            load=share.load if share else 0,
            is_leaving=not pod.is_live or bool(share and share.state is ShareState.LEAVING),
        )
        self._node = self._node.with_occupant([gpu.gpu.uuid for gpu in gpus], occupant)


def _will_have_room(gpu: SharedGpu, memory_mib: int) -> bool:
    return replace(gpu, occupants=tuple(each for each in gpu.occupants if not each.is_leaving)).has_room(memory_mib)


def _entry(pod: Pod, gpus: Sequence[str], memory_mib: int) -> AdmittedPod:
    namespace, revision = pod.metadata.namespace, pod.revision or ""
    return AdmittedPod(namespace=namespace, name=pod.name, revision=revision, gpus=list(gpus), memory_mib=memory_mib)


def _name(pod: Pod) -> str:
    return f"{pod.metadata.namespace}/{pod.name}"
