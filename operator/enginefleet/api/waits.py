"""Everything that a model or an engine can wait for, with how long that is normal and the remedy after that."""

from datetime import timedelta
from enum import StrEnum
from typing import Self

from enginefleet.api.problem import Problem, Stage


class WaitReason(StrEnum):
    """A reason to wait. Its value is the name used in statuses, events and metrics."""

    patience: timedelta
    stage: Stage
    remedy: str

    def __new__(cls, value: str, seconds: int = 0, stage: Stage = Stage.CHECK, remedy: str = "") -> Self:
        member = str.__new__(cls, value)
        member._value_ = value
        member.patience, member.stage, member.remedy = timedelta(seconds=seconds), stage, remedy
        return member

    def overdue(self, message: str) -> Problem:
        """Builds the problem to report once the wait has lasted longer than `patience`."""
        return Problem(reason=self.value, message=message, remedy=self.remedy, stage=self.stage, transient=True)

    # What an engine on a node waits for
    QUEUED = (
        "Queued",
        3600,
        Stage.BUILD,
        "A node works on one engine at a time. See what it is busy with in `kubectl describe gpunode NODE`, and "
        "lower that model's build.timeoutSeconds if its build hangs.",
    )
    RESERVING_GPU = (
        "ReservingGpu",
        300,
        Stage.BUILD,
        "The pod that reserves a GPU for the build has not started. See why with `kubectl describe pods -l "
        "enginefleet.dev/role=holder` in the operator's namespace.",
    )
    GPU = (
        "WaitingForGpu",
        600,
        Stage.BUILD,
        "No GPU of this class is free, or has enough free memory for a build. Free one, add a node of the class, "
        "or allow build.shareGpu.",
    )
    GPU_MEMORY = (
        "WaitingForGpuMemory",
        600,
        Stage.BUILD,
        "Every GPU of this class serves, and the work does not fit beside what their pods need at their largest "
        "shapes. Free a GPU or add a node of the class, or lower build.profiles or triton.instanceCount.",
    )
    BUILDER = (
        "WaitingForBuilder",
        3600,
        Stage.BUILD,
        "Another node of the class compiles the engine. `enginefleet logs MODEL` shows how far it has got.",
    )
    CALIBRATION = (
        "WaitingForCalibration",
        3600,
        Stage.BUILD,
        "One node works out on its CPU how to quantize the model. `enginefleet logs MODEL` shows how far it has got. "
        "Fewer samples make it faster.",
    )
    RUNTIME = (
        "WaitingForRuntime",
        900,
        Stage.BUILD,
        "The node's agent still runs another image than the runtime asks for. Check that the agents' DaemonSet "
        "finishes its rollout.",
    )
    SOURCE = (
        "WaitingForSource",
        1800,
        Stage.FETCH,
        "The model's files have not reached the node. Check the model's source pod, and that network policies let "
        "the agents reach it.",
    )
    AGENT = (
        "WaitingForAgent",
        300,
        Stage.BUILD,
        "The node's agent has not taken up its assignment: it is down, or older than the operator. Check that the "
        "agents' DaemonSet is ready and up to date.",
    )

    # What a model waits for
    FETCHING = (
        "Fetching",
        1800,
        Stage.FETCH,
        "The download is slow, or its pod does not start. Look at the progress in the status and at the model's "
        "source pod, and move the model to a faster source if need be.",
    )
    BUILDING = (
        "Building",
        3600,
        Stage.BUILD,
        "Engines are still being made. `enginefleet status MODEL` shows what each GPU class is doing.",
    )
    COMPARISON = (
        "ComparingCanary",
        600,
        Stage.VERIFY,
        "No node has compared the canary's answers with the serving release's. Check that the agents are ready, and "
        "see what the node is busy with in `kubectl describe gpunode NODE`. To go on without the comparison, remove "
        "rollout.maxCanaryDifference.",
    )
    CAPACITY = (
        "WaitingForCapacity",
        15,
        Stage.SCHEDULE,
        "The nodes that the change allows have no room for the replicas that serve now. Uncordon or add nodes, "
        "widen acceleratorSelector or nodeSelector, or lower replicas.",
    )
    ROLLING_OUT = (
        "RollingOut",
        900,
        Stage.LOAD,
        "No new pod has become ready for a long time. See what they are doing with `kubectl describe pods -l "
        "enginefleet.dev/model=MODEL`.",
    )
    STOPPING_POD = (
        "WaitingForStoppingPod",
        120,
        Stage.SCHEDULE,
        "The GPU that the new pod needs is held by a pod that is slow to stop. It is waited for until 30 s after its "
        "grace period ends, so that no pod that serves has to stop. To go on sooner, free or add another GPU.",
    )
    DOWNTIME = (
        "WaitingForDowntime",
        0,
        Stage.SCHEDULE,
        "The only pod that serves keeps the new pod from being scheduled. Set rollout.allowDowntime: true, or "
        "make room for a second pod.",
    )
    REPLICA = (
        "WaitingForReplica",
        15,
        Stage.SCHEDULE,
        "A replica was stopped for a change and has not come back, so no other one is stopped. Free or add a GPU, "
        "lower replicas, or set the annotation enginefleet.dev/retry to a new value to go on with those that serve.",
    )
    GATE = (
        "SchedulingGated",
        60,
        Stage.SCHEDULE,
        "Another controller holds the pod back from the scheduler. For Kueue, `kubectl describe workloads` says why: "
        "give the queue quota for one more pod, or lower replicas by one until the change has rolled out.",
    )
    ADMISSION = (
        "WaitingForAdmission",
        60,
        Stage.SCHEDULE,
        "A pod on a time-sliced GPU starts only once memory is set aside for it there. Check that the node's agent is "
        "ready, and that the device plugin's allocation policy is distributed, as docs/sharing.md says.",
    )
    LOOKUP = (
        "WaitingForApiServer",
        60,
        Stage.SCHEDULE,
        "The operator's log has the API server's answer. Check the API server's health, and that the operator's "
        "ClusterRole is the chart's. What serves goes on meanwhile.",
    )
    ROUTER = (
        "WaitingForRouter",
        60,
        Stage.LOAD,
        "See what the router's pods are doing with `kubectl describe pods -l "
        "enginefleet.dev/model=MODEL,enginefleet.dev/role=router`. Network policies must let them reach the "
        "Triton pods' ports 8000 to 8003, and let the operator reach their port 8404. A model without tokens or "
        "TLS can do without them: set router.enabled: false.",
    )
    OLD_ROUTERS = (
        "WaitingForOldRouters",
        1200,
        Stage.ACCESS,
        "Routers with the earlier tokens or TLS still run. A stopping one serves its open streams until its grace "
        "period ends, and the others stop once their successors are ready. See both with `kubectl get pods -l "
        "enginefleet.dev/model=MODEL,enginefleet.dev/role=router`.",
    )
    PAUSED = (
        "RolloutPaused",
        0,
        Stage.SCHEDULE,
        "One of the model's Deployments is paused, so no change rolls out. Run `kubectl rollout resume` on it.",
    )
