"""The events of the kubelet and the scheduler, once nothing more specific was found in their messages."""

from enginefleet.diagnosis import outcomes
from enginefleet.diagnosis.phrases import Sign
from enginefleet.diagnosis.reasons import Reason
from enginefleet.diagnosis.rules.rule import Rule

EVENTS = (
    Rule(
        Reason.IMAGE_PULL_FAILED,
        Sign(
            "(imagepullbackoff|errimagepull|errimageneverpull|invalidimagename|imageinspecterror)",
            "(failed to pull|back-off pulling|failed to pull and unpack) image",
            "(pull access denied for|manifest unknown|no matching manifest for)",
            "error response from daemon manifest for ... not found",
        ),
        healed_by=outcomes.IMAGE_PULLED,
    ),
    Rule(
        Reason.POD_EVICTED,
        Sign(
            "^ (evicted|preempted)",
            "(reason|warning|0 1|0 2) evicted",
            "preempted (by|in order to admit)",
            "node was low on resource",
            "terminated in response to imminent node shutdown",
            "taintmanagereviction marking for deletion",
        ),
    ),
    Rule(
        Reason.POD_REJECTED,
        Sign(
            "failedcreate",
            "createcontainerconfigerror",
            "is forbidden ... (exceeded quota|failed quota|violates podsecurity|serviceaccount|runtimeclass)",
            "is forbidden ... (usage per container|usage per pod|unable to validate against any)",
            "admission webhook ... denied the request",
            "validatingadmissionpolicy ... denied request",
            "container has runasnonroot and image",
        ),
    ),
    Rule(
        Reason.VOLUME_MOUNT_FAILED,
        Sign(
            "(failedmount|failedattachvolume|failedmapvolume)",
            "mountvolume (setup|mountdevice) failed",
            "unable to (attach or|) mount volumes",
            "multi-attach error",
        ),
        healed_by=outcomes.CONTAINER_STARTED,
    ),
    Rule(
        Reason.UNSCHEDULABLE,
        Sign(
            "^ unschedulable",
            "reason unschedulable",
            "failedscheduling",
            "0 ... nodes are available",
            "insufficient nvidia com",
            unless=["^ unschedulable (true|false) $"],  # a field of `kubectl describe node`
        ),
        healed_by=outcomes.POD_SCHEDULED,
    ),
    Rule(
        Reason.UNSCHEDULABLE,
        Sign(
            "unexpectedadmissionerror",
            "requested number of (devices|gpus) unavailable",
            "allocate failed due to",
            "(pod didn t trigger scale-up|didn t match pod s node affinity)",
            "(no healthy devices present|cannot allocate unhealthy devices)",
            "(outofnvidia com gpu|outofcpu|outofpods|topologyaffinityerror)",
            "maximum request size for shared resources is 1",
        ),
    ),
)

GUESSES = (
    Rule(Reason.PROBE_FAILED, Sign("failed (liveness|startup) probe")),
    # A pod that is ready has outlived the probes that it missed while it started.
    Rule(
        Reason.PROBE_FAILED,
        Sign(
            "warning unhealthy ... probe (failed|errored)", "liveness probe (failed|errored)", "probe failed probetype"
        ),
        refuted_by=outcomes.POD_READY,
    ),
    # SIGKILL, where no probe explains it.
    Rule(Reason.HOST_OUT_OF_MEMORY, Sign("(exit|exited with) (code|status) 137")),
)
