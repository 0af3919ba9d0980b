"""Rules for the events of the kubelet and the scheduler. More specific rules for their messages rank higher."""

from enginefleet.diagnosis import outcomes
from enginefleet.diagnosis.phrases import LinePattern
from enginefleet.diagnosis.reasons import Reason
from enginefleet.diagnosis.rules.rule import DiagnosisRule

_NO_DEVICE = (
    "requested number of (devices|gpus) unavailable",
    "(no healthy devices present|cannot allocate unhealthy devices|cannot allocate unregistered device)",
    "(outofnvidia com gpu|outofcpu|outofpods|topologyaffinityerror)",
    "maximum request size for shared resources is 1",
)

EVENTS = (
    DiagnosisRule(Reason.UNSCHEDULABLE, LinePattern(*_NO_DEVICE)),
    DiagnosisRule(
        Reason.IMAGE_PULL_FAILED,
        LinePattern(
            "(imagepullbackoff|errimagepull|errimageneverpull|invalidimagename|imageinspecterror)",
            "(failed to pull|back-off pulling|failed to pull and unpack) image",
            "(pull access denied for|manifest unknown|no matching manifest for)",
            "error response from daemon manifest for ... not found",
        ),
        resolved_by=outcomes.IMAGE_PULLED,
    ),
    DiagnosisRule(
        Reason.POD_EVICTED,
        LinePattern(
            "^ (evicted|preempted)",
            "(reason|warning|0 1|0 2) evicted",
            "preempted (by|in order to admit)",
            "node was low on resource",
            "terminated in response to imminent node shutdown",
            "taintmanagereviction marking for deletion",
        ),
    ),
    DiagnosisRule(
        Reason.POD_REJECTED,
        LinePattern(
            "failedcreate",
            "createcontainerconfigerror",
            "is forbidden ... (exceeded quota|failed quota|violates podsecurity|serviceaccount|runtimeclass)",
            "is forbidden ... (usage per container|usage per pod|unable to validate against any)",
            "admission webhook ... denied the request",
            "validatingadmissionpolicy ... denied request",
            "container has runasnonroot and image",
            # The kubelet's own admission.
            "(unexpectedadmissionerror|allocate failed due to)",
            unless=_NO_DEVICE,
        ),
    ),
    DiagnosisRule(
        Reason.VOLUME_MOUNT_FAILED,
        LinePattern(
            "(failedmount|failedattachvolume|failedmapvolume)",
            "mountvolume (setup|mountdevice) failed",
            "unable to (attach or|) mount volumes",
            "multi-attach error",
            unless=["object ... not registered"],  # the kubelet has already dropped the pod
        ),
        resolved_by=outcomes.VOLUMES_MOUNTED,
    ),
    DiagnosisRule(
        Reason.UNSCHEDULABLE,
        LinePattern(
            "^ unschedulable",
            "reason unschedulable",
            "failedscheduling",
            "0 ... nodes are available",
            "insufficient nvidia com",
            "(pod didn t trigger scale-up|didn t match pod s node affinity)",
            unless=[
                "^ unschedulable (true|false) $",  # a field of `kubectl describe node`
                "is in the cache so can t be assumed",  # it has been scheduled
            ],
        ),
        resolved_by=outcomes.POD_SCHEDULED,
    ),
)

GUESSES = (
    DiagnosisRule(Reason.PROBE_FAILED, LinePattern("failed (liveness|startup) probe")),
    # Probes that a pod failed while it started do not matter once it is ready.
    DiagnosisRule(
        Reason.PROBE_FAILED,
        LinePattern(
            "warning unhealthy ... probe (failed|errored)", "liveness probe (failed|errored)", "probe failed probetype"
        ),
        refuted_by=outcomes.POD_READY,
    ),
    # SIGKILL, where no probe explains it.
    DiagnosisRule(Reason.HOST_OUT_OF_MEMORY, LinePattern("(exit|exited with) (code|status) 137")),
)
