"""Patterns that show whether a run succeeded or failed, but not why."""

from enginefleet.diagnosis.phrases import LinePattern

# The program reports success, so no earlier error was fatal.
PASSED = LinePattern("^ passed tensorrt", "passed ... runtime ... command")

ENGINE_BUILT = LinePattern(
    "engine (generation completed|built) in",
    "finished engine building in",
    "total time of building",
    "tensorrt export success",
)
SERVER_STARTED = LinePattern("started (httpservice|grpcinferenceservice) at")
# Ends the banner of an NVIDIA image that found a way to run on this driver, after it lists what did not work.
COMPATIBILITY_MODE = LinePattern("deploy cuda-compatibility for details")
POD_SCHEDULED = LinePattern("successfully assigned")
# The kubelet pulls images and starts containers only after it has mounted the volumes.
VOLUMES_MOUNTED = LinePattern(
    "(pulling|pulled|failed to pull) image",
    "already present on machine",
    "(created|started) container",
    "container (created|started)",
)
IMAGE_PULLED = LinePattern("successfully pulled image")
POD_READY = LinePattern("^ containersready true $")
POD_PROGRESS = (POD_SCHEDULED, VOLUMES_MOUNTED, IMAGE_PULLED)

# A failure that no later success undoes. These lines seldom say why.
FATAL = LinePattern(
    "^ failed tensorrt",
    "failed ... runtime ... command",
    "traceback most recent call last",
    "terminate called",
    "segmentation fault",
    "core dumped",
    "signal (4|6|8|11) received",
    "(caught|received|exited on) signal (4|6|8|11)",
    "process received signal",
    "(received|interrupted by|terminated by|killed by|died with) ... (sigsegv|sigabrt|sigbus|sigfpe)",
    "0xc0000005",
    "(double free or corruption|free invalid pointer|stack smashing detected)",
    "mpi_abort was invoked",
    "stub process ... (is not healthy|is unhealthy)",
    "(exited with|exit|non-zero exit) (code|status) (1|2|126|127|128|132|134|135|137|139|255)",
    "failed to load all models",
    "failed to load ... version",
    "unavailable (internal|invalid argument|not found|unsupported|unknown|unavailable)",
    "not loaded no model version",
    "engine (set up|building|creation|deserialization) failed",
    "crashloopbackoff",
    "back-off restarting failed container",
    "^ reason error $",
    "^ error exit code",
    "(starterror|runcontainererror|createcontainererror|containercannotrun)",
)

# Errors that come with no level when a program passes on only a library's message.
BARE_ERROR = LinePattern(
    "error code ... (internal error|api usage error|serialization|cuda runtime|cuda driver|myelin|cask)",
    "assertion failed",
    "assertion ... failed $",
    "failed with cuda error",
    "onnxruntimeerror",
    "in node ... (invalid_node|invalid_graph|invalid_value)",
    "cuda (runtime|) error",
    "(no space left on device|disk quota exceeded|too many open files|cannot allocate memory $)",
    "oci runtime create failed",
    "nvidia-container-cli ... error",
    "failedcreatepodsandbox",
    "^ warning (failed|backoff|failedkillpod|failedsync|networknotready|nodenotready|failedpoststarthook)",
    "^ warning (failedcreatepodcontainer|failedpreparedynamicresources|failedvalidation|inspectfailed)",
    "nccl warn ... (failure|error)",
    "(could not|failed to) (register|start) device plugin",
    "marking ... as unhealthy",
    "(load|loading|infer|inference|request|build|export|startup) (failed|failure)",
    "failed to (load model|initialize python stub|stop onnxloader)",
    "^ http (1 0|1 1|2) (400|401|403|404|405|413|429|500|502|503|504)",
    unless=["(w|v|i|warning|verbose|info) (trt|skipping)", "trt (w|v|i)", "tensorrt (warning|verbose|info)"],
)

# The words of error messages in general. On a line with no log level, only these tell an error from progress.
ERROR_WORDS = LinePattern(
    "(error|errno|exception|fatal|panic|failed|failure|fails|aborted|aborting|crashed|killed)",
    "(cannot|can not|can t|could not|couldn t|unable to|not able to)",
    "(not found|no such file|does not exist|not supported|unsupported|not permitted|not allowed|not implemented)",
    "(denied|refused|forbidden|unauthorized|timed out|deadline exceeded|deadline_exceeded|unavailable)",
    "(invalid|illegal|mismatch|incompatible|insufficient|exceeds|broken pipe|connection reset)",
    unless=[
        "(no|0|without|zero) (error|failure|failed)",
        "(failed|failure|killed|unavailable|invalid|mismatch) (0|false|none|null|nil|n a)",
        "error (0 $|false|none|null|nil|n a)",
        "(absolute|relative|mean|max|squared|elemwise|standard) error",
        "error (metrics|rate|correction|handling|reporting|recorder)",
        "(ignoring|ignored|skipping|retrying|falling back|fall back|fallback|instead|optional|deprecated|if)",
        "(log_level|loglevel|log-level|log_severity|verbosity|severity)",
        "success ... failure",  # a probe's settings
        "(max unavailable|0 unavailable|not-ready|unreachable noexecute)",
        "^ (help|type) ... (counter|gauge|number of)",  # Prometheus metrics
        "failure occurred no",  # nvidia-smi -q
        "^ (note|insufficient for)",  # the banner of NVIDIA's images
        "(may|might) (be|fail)",
        "warnings warn",
    ],
)

# Printed as errors, yet they prove nothing: most also appear in runs that succeed.
HARMLESS = LinePattern(
    "tactic device request",
    "destroying a ... before destroying",
    "unable to register (cudnn|cufft|cublas) factory",
    "dependency resolver does not currently",
    "unable to get (power|energy)",
    "driver shutting down",
    "cudadriverhelper has not been initialized",
    "--- (begin|end) node ---",
    "unable to determine gpu memory usage",
    "could not register plugin creator",
    "module verification failed ... tainting kernel",
)
