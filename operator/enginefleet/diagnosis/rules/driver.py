"""Rules for the GPU and its driver: messages of CUDA, NVML, NCCL, the container toolkit and the driver's installer."""

from enginefleet.diagnosis import outcomes
from enginefleet.diagnosis.phrases import LinePattern
from enginefleet.diagnosis.reasons import Reason
from enginefleet.diagnosis.rules.rule import SKIPPED, DiagnosisRule, cuda_code

_SM_LOOKUP = (
    "(smverhex2dig|smverdig2hex|smversion|getsmversion|sm_version|trtsmtocask|computecapability|knb_packed_kernels)"
)
# Triton and its image print these at every start without a GPU, and keep running.
_STARTS_WITHOUT = "(pinned memory pool will not be available|unable to read cuda capable devices)"
_STARTS_WITHOUT_DEVICE = (
    "nvidia driver was not detected",
    f"{_STARTS_WITHOUT} ... (no cuda-capable device|status 100)",
)
_STARTS_WITHOUT_DRIVER = f"{_STARTS_WITHOUT} ... (driver version is insufficient|status 35)"
_GPU_NEEDED = LinePattern(
    "(but no gpus are available|supports only gpu device|invalid or unsupported gpu id)",
    "(unable|failed) to (create|load) (tensorrt|trt|plan)",
    "(cuda|nvml|cuinit|cudagetdevicecount|cudasetdevice) ... (error|failure|failed|insufficient)",
    "(driver version is insufficient|cudaerrorinsufficientdriver)",
    *cuda_code("35"),
    unless=[_STARTS_WITHOUT],
)

FAULTS = (
    DiagnosisRule(
        Reason.GPU_LOST,
        LinePattern(
            "gpu is lost",
            "(nvml_error|error|nv_err)_gpu_is_lost",
            "nvmlerror_gpuislost",
            "fallen off the bus",
            "unable to determine the device handle for",
            "xid 79",
        ),
    ),
    DiagnosisRule(
        Reason.GPU_XID,
        LinePattern(
            "nvrm xid",
            "xidcriticalerror",
            "xid ... (unhealthy|on device)",
            "uncorrectable (ecc|nvlink) error (encountered|detected)",
            "cuda_error_(ecc|nvlink)_uncorrectable",
            "cudaerror(ecc|nvlink)uncorrectable",
            "gpu requires (reset|restart)",
            "(nvmlerror_resetrequired|nvml_error_reset_required|nv_err_reset_required)",
            "timeout ... waiting for rpc (response|) from ... gsp",
            *cuda_code("214|220"),
            unless=["(skipping|ignoring) ... (event|xid|xids)"],
        ),
    ),
)

UNFIT = (
    DiagnosisRule(
        Reason.DRIVER_INSTALL_FAILED,
        LinePattern(
            "could not (resolve|locate) linux kernel version",
            "unable to (find|locate) (the|) kernel (source|header|headers|development)",
            "(unable to locate package|no match for argument|unable to find a match) ... (kernel|headers|modules)",
            "kernel headers for kernel ... cannot be found",
            "(unable|failed) to (load|build) the (nvidia-drm|nvidia|) kernel module",
            "unable to load the nvidia-drm kernel module",
            "error occurred while performing the step ... kernel modules",
            "nvidia kernel module was not created",
            "installation has failed ... nvidia-installer",
            "(driver installation failed|failed to run gpu driver installer)",
            "failed to install (nvidia|gpu) driver",
            "(could not insert|modprobe fatal module) (module ...|) nvidia(|_uvm|_drm|_modeset|-uvm)",
            "bad return status for module build",
            "make ... (nvidia|nvidia-uvm|nvidia-drm|nvidia-modeset|nvidia-peermem) ... (o|ko) error",
            "nouveau (kernel|) driver is currently in use",
            "nvidia kernel module ... already (be|) loaded",
            "could not unload nvidia driver kernel modules",
            "nvidia probe routine (failed|was not called)",
            "nvrm ... (is not supported by|requires use of) (the|open) (nvidia|open)",
            "gpl-incompatible module nvidia",
            "failed to (install elfutils-libel-devel|install elfutils|reach rhel package repositories)",
            "failed to (find nvidia driver source|load nvidia driver|load nvidia-peermem module)",
        ),
    ),
    DiagnosisRule(
        Reason.DRIVER_INSTALL_FAILED,
        LinePattern(
            "unable to locate package",
            "(failed to fetch|failed to download metadata|unable to find a match|no match for argument)",
            "^ (error|fatal|e)",
            "make ... error",
            "modprobe (error|fatal)",
            "key was rejected by service",
        ),
        hint=True,
        given=LinePattern(
            "starting installation of nvidia driver",
            "(installing linux kernel headers|compiling nvidia driver kernel modules)",
            "(unloading nvidia driver kernel modules|unmounting nvidia driver rootfs)",
        ),
    ),
    DiagnosisRule(
        Reason.FABRIC_MANAGER_NOT_READY,
        LinePattern(
            "system not yet initialized",
            "(cuda_error_system_not_ready|cudaerrorsystemnotready)",
            "fabric manager ... (t match with driver version|not running|not installed|not started)",
            "failed to start (nvidia fabric manager|nvidia-fabricmanager)",
            "nvidia-fabricmanager ... (failed|failure)",
            "request to query nvswitch device information ... failed",
            *cuda_code("802"),
        ),
    ),
    DiagnosisRule(
        Reason.UNSUPPORTED_SM,
        LinePattern(
            "unsupported sm",
            "sm ... is not supported by this tensorrt",
            "no kernel image is available",
            "cuda_error_no_binary_for_gpu",
            "(cudaerrornokernelimagefordevice|cudaerrorinvaliddevicefunction|invalid device function)",
            "(arch unsupported for|no valid ... gemm tactic)",
            "with cuda capability ... is not compatible",
            "(unsupported|not supported ... for) (gpu architecture|compute capability)",
            "does not support this compute capability",
            "which is not (yet|) supported (in|by) this (version of the|) container",
            "no supported gpu s detected",
            "minimum (required|supported) (cuda|) compute (capability|compatibility)",
            "compute capability ... less than the minimum supported",
            "(cublas|cudnn)_status_arch_mismatch",
            "invalid value for --gpu-architecture",
            "assertion failed ... unsupported (arch|architecture)",
            "(not supported|unsupported) ... (pre-ampere|pre-turing|pre-hopper)",
            "(only supports|requires|only supported on) ... (ampere|ada|hopper) (gpus|gpu|architecture|) (or|and)",
            # An older TensorRT only fails an assertion, in the code that looks the GPU up.
            f"{_SM_LOOKUP} ... (assertion|internal error|unsupported)",
            f"assertion ... {_SM_LOOKUP}",
            "assertion major 0 major",
            *cuda_code("98|209"),
            unless=["warning fall back", "tactic ... due to", "warning ... fall back", "loading a module"],
        ),
        resolved_by=outcomes.ENGINE_BUILT,
    ),
    DiagnosisRule(
        Reason.DTYPE_NOT_ON_GPU,
        LinePattern(
            "(bf16|bfloat16|fp8|fp4) ... (requires|require|only supported on) ... (hardware|ampere|capability|gpus)",
            "(bf16|bfloat16|fp8|fp4) ... not supported (on|by|in) ... (hardware|gpu|gpus|device|platform|sm)",
            "unsupported data type pre sm 80",
            "pre sm 80 gpus do not support",
            "fp8 ... (cannot|can only) be (enabled|used) (on|except on)",
        ),
        errors_only=True,
    ),
    DiagnosisRule(
        Reason.MIG_NOT_CONFIGURED,
        LinePattern(
            "(migenabled true|mig ... enabled) ... no mig (devices|instances)",
            "has no mig devices configured",
            "invalid mig configuration",
            "migenabled true was not configured correctly",
            "must be configured with the same migenabled value",
            "more than one mig device type present",
            "no (mig-enabled devices|gpu instances) found",
        ),
    ),
    # No driver at all also gives the old driver's error 35.
    DiagnosisRule(Reason.DRIVER_NOT_VISIBLE, LinePattern(*_STARTS_WITHOUT_DEVICE), hint=True, given=_GPU_NEEDED),
    DiagnosisRule(
        Reason.DRIVER_NOT_VISIBLE,
        LinePattern(
            "found no nvidia driver",
            "(libcuda|libnvidia-ml) so ... (cannot open shared object|no such file|file too short|not found)",
            "(find|load|open|locate) (libcuda|libnvidia-ml) so",
            "driver (is|) not loaded",
            "(could not load nvml library|nvml shared library not found)",
            "nvmlerror_(librarynotfound|drivernotloaded)",
            "(nvml_|)error_(library_not_found|driver_not_loaded)",
            "communicate with the nvidia driver",
            "could not select device driver",
            "no runtime for nvidia is configured",
            "(unknown or invalid runtime name|unknown runtime specified) nvidia",
            "runtimehandler nvidia not supported",
            "(exec|stat) ... nvidia-container-(runtime|runtime-hook|toolkit|cli) ... (no such file|not found)",
            "find binary nvidia-container-cli",
            "failed to discover gpu vendor from cdi",
            "unresolvable cdi devices",
            "nvidia-smi (command not found|not found|executable file not found)",
            "(cuda_error_stub_library|cudaerrorstublibrary|driver is a stub library)",
            "incompatible (platform|strategy) detected",
            "invalid device discovery strategy",
            "did you (set the docker default runtime|configure the nvidia container toolkit)",
            "wsl environment detected but no adapters",
            *cuda_code("34"),
        ),
    ),
    DiagnosisRule(
        Reason.DRIVER_TOO_OLD,
        LinePattern(
            "driver version is insufficient",
            "(cudaerrorinsufficientdriver|cuda_error_insufficient_driver)",
            "container was built for nvidia driver release",
            "compatibility mode is unavailable",
            "forward compatibility was attempted",
            "(cuda_error_compat_not_supported_on_device|cudaerrorcompatnotsupportedondevice)",
            "unsatisfied condition (cuda|driver|brand)",
            "driver on your system is too old",
            "ptx was compiled with an unsupported toolchain",
            "(cuda_error_unsupported_ptx_version|cudaerrorunsupportedptxversion)",
            "requires a newer (cuda|) driver",
            "cudaerrorcallrequiresnewerdriver",
            "not supported in the installed cuda driver",
            "(libcuda|libnvidia-ml) so ... undefined symbol",
            "nvmlerror_functionnotfound",
            *cuda_code("35|36|222|804"),
            unless=[_STARTS_WITHOUT_DRIVER],
        ),
        resolved_by=outcomes.COMPATIBILITY_MODE,
    ),
    DiagnosisRule(Reason.DRIVER_TOO_OLD, LinePattern(_STARTS_WITHOUT_DRIVER), hint=True, given=_GPU_NEEDED),
    DiagnosisRule(
        Reason.NVML_INIT_FAILURE,
        LinePattern(
            "failed to (initialize|init) nvml",
            "nvml (init|initialization) failed",
            "driver library version mismatch",
            "nvrm api mismatch",
            "nvml rm version mismatch",
            "kernel version ... does not match dso version",
            "rminitadapter failed",
            "nvidia-container-cli ... (nvml error|driver error|driver rpc error|cuda error|detection error)",
            "nvmlerror_(unknown|librmversionmismatch|nopermission|uninitialized)",
            "unsupported display driver cuda driver combination",
            "(cuda_error_system_driver_mismatch|cudaerrorsystemdrivermismatch)",
            "cuinit ... (cuda_error_unknown|999|unknown error)",
            "cuda initialization failure with error 999",
            "cuda unknown error ... incorrectly set up environment",
            "(unable to get number of cuda devices|cudagetdevicecount) ... (unknown|initialization) error",
            "cuda driver initialization failed",
            *cuda_code("803"),
            unless=["userwarning ... (initialize|init) nvml"],
        ),
        resolved_by=outcomes.COMPATIBILITY_MODE,
    ),
    DiagnosisRule(
        Reason.DRIVER_NOT_VISIBLE,
        LinePattern(
            "no cuda-capable device is detected",
            "(cuda_error_no_device|cudaerrornodevice)",
            "no cuda gpus are available",
            "no nvidia gpu device is present",
            "but no gpus are available",
            "^ no devices (were|) found",
            "no devices found waiting indefinitely",
            "nvidia-container-cli ... (device error|mount error|ldcache error|initialization error|container error)",
            *cuda_code("100"),
            unless=_STARTS_WITHOUT_DEVICE,
        ),
    ),
    DiagnosisRule(
        Reason.GPU_BUSY,
        LinePattern(
            "busy or unavailable",
            "(cuda_error_device_unavailable|cudaerrordevicesunavailable)",
            "(cuda_error_context_already_in_use|cudaerrordevicealreadyinuse)",
            "exclusive-thread device already in use",
            "(gpu|device) ... in use by another (client|process)",
            "(cudaerrormpsmaxclientsreached|cuda_error_mps_max_clients_reached)",
            *cuda_code("46|216"),
        ),
    ),
    DiagnosisRule(
        Reason.NO_PEER_ACCESS,
        LinePattern(
            "peer access is not supported between",
            "(cuda_error_peer_access_unsupported|cudaerrorpeeraccessunsupported)",
            "(cuda_error_too_many_peers|cudaerrortoomanypeers|peer mapping resources exhausted)",
            "(cuda_error_peer_access_not_enabled|cudaerrorpeeraccessnotenabled|peer access has not been enabled)",
            "p2p is disabled between nvlink connected gpus",
            "(failed to|could not) (peer with device|enable p2p between)",
            *cuda_code("217|705|711"),
            unless=["(warning|w) ... (some device pairs|custom all-reduce|fall back|fallback)"],
        ),
    ),
    DiagnosisRule(
        Reason.MEMORY_POOLS_UNSUPPORTED,
        LinePattern(
            "(cudadevicegetdefaultmempool|cudamallocasync|cudamempoolcreate|cudamempoolsetattribute"
            "|cudadevicegetmempool|cudamallocfrompoolasync|cumemallocasync|cumempoolcreate"
            "|cudevicegetdefaultmempool|cumemgetallocationgranularity|mallocasync)"
            " ... (not supported|cudaerrornotsupported|cuda_error_not_supported|801)",
            "(not supported|cudaerrornotsupported|801) ... (cudamallocasync|cudamempoolcreate)",
            "(memory pools|stream-ordered allocation) (are|is|) not supported",
            "does not support (cuda|) memory pools",
            unless=SKIPPED,
        ),
    ),
)

GUESSES = (
    # CUDA's errors 3 and 999 say only that the driver could not be used, whoever called it.
    DiagnosisRule(
        Reason.NVML_INIT_FAILURE,
        LinePattern(
            "(cuda|cudasetdevice|cuinit) ... initialization error",
            "(cudaerrorinitializationerror|cuda_error_not_initialized)",
            "(initialize|initialization|init|cudasetdevice) ... (cuda|) unknown error",
            "(failed|unable) to (initialize|init) cuda",
            "cuda (initialization failure|initialization failed|failed to initialize)",
            "cuda driver is present but cuda failed",
            *cuda_code("3|999"),
            "unable to get (number of cuda devices|cuda device properties|cuda device count)",
        ),
        errors_only=True,
        resolved_by=outcomes.COMPATIBILITY_MODE,
    ),
    # Whatever stops the container toolkit leaves the container without a GPU.
    DiagnosisRule(
        Reason.DRIVER_NOT_VISIBLE,
        LinePattern(
            "error running (prestart|createcontainer|) hook ... (nvidia|auto-detected mode)",
            "nvidia-container-(cli|runtime|runtime-hook) ... (error|did not terminate successfully)",
            "(cdi device injection failed|failed to inject cdi devices|failed to generate cdi spec)",
            "dev (nvidia0|nvidiactl|nvidia-uvm|nvidia-uvm-tools|nvidia-modeset) ... (no such file|not found|not exist)",
            "cuda is not available",
            "no (gpu|gpus|cuda devices) (found|detected|available)",
        ),
        errors_only=True,
    ),
)

_OTHER_FAULT = LinePattern("failed to load ... (version|models)", "poll failed for model")
WITHOUT_GPU = (
    DiagnosisRule(Reason.DRIVER_NOT_VISIBLE, LinePattern(*_STARTS_WITHOUT_DEVICE), refuted_by=_OTHER_FAULT),
    DiagnosisRule(Reason.DRIVER_TOO_OLD, LinePattern(_STARTS_WITHOUT_DRIVER), refuted_by=_OTHER_FAULT),
)
