"""Rules for exhausted memory and disks, and for the CUDA faults that look like them afterwards."""

from enginefleet.diagnosis import outcomes
from enginefleet.diagnosis.phrases import LinePattern
from enginefleet.diagnosis.reasons import Reason
from enginefleet.diagnosis.rules.rule import NOT_PERMITTED, SKIPPED, DiagnosisRule, cuda_code

# Linux answers ENOSPC, EDQUOT and ENOMEM at these limits of its own too, however much disk and memory are free.
_KERNEL_LIMITS = [
    "(inotify|inotify_add_watch|inotify_init|fsnotify|fanotify|max_user_watches)",
    "(to watch|add watch|adding watch|watch limit|watches|watcher|watchers|watching)",
    "(sys fs cgroup|cgroups|keyring|session key|keyctl|semget|shmget|msgget|bpf)",
    "(unshare|clone|namespace|namespaces|mount namespace|netns) (failed|) (no space left|cannot allocate)",
    "(ibv_reg_mr|ibv_reg_mr_iova2|ibv_create_qp|ibv_create_cq|mlock|memlock|max_map_count)",
]

EXHAUSTED = (
    DiagnosisRule(
        Reason.SHARED_MEMORY_TOO_SMALL,
        LinePattern(
            "failed to increase the shared memory pool",
            "unable to initialize shared memory key",
            "use --shm-size flag",
            "interprocess bad_alloc",
            "(failed to extend|error while creating shared memory segment) dev shm",
            "(dev shm|shared memory|shm_open|sem_open|posix_fallocate) ... no space left",
            "no space left ... dev shm",
            "(insufficient|out of) shared memory",
            "not enough space ... dev shm",
            "unable to allocate ... shared memory",
            unless=[*SKIPPED, *NOT_PERMITTED, "(file exists|no such file or directory)"],
        ),
    ),
    # Python's exception names no path. Its traceback shows that the file was in /dev/shm.
    DiagnosisRule(
        Reason.SHARED_MEMORY_TOO_SMALL,
        LinePattern("no space left on device"),
        hint=True,
        given=LinePattern("_multiprocessing semlock", "multiprocessing shared_memory py", "_share_(fd|filename)_cpu_"),
        errors_only=True,
    ),
    DiagnosisRule(
        Reason.DISK_FULL,
        LinePattern(
            "no space left on device",
            "enospc",
            "disk quota exceeded",
            "not enough space on the disk",
            "low on resource (ephemeral-storage|inodes)",
            "ephemeral (local|) storage usage exceeds",
            "exceeded its local ephemeral storage limit",
            "usage of emptydir volume ... exceeds",
            "node had condition diskpressure",
            "(freediskspacefailed|failed to garbage collect required amount of images)",
            unless=_KERNEL_LIMITS,
        ),
    ),
    DiagnosisRule(
        Reason.HOST_OUT_OF_MEMORY,
        LinePattern(
            "(oomkilled|oom-killed)",
            "(oom-kill|oom_kill|oomkilling|systemoom|invoked oom-killer)",
            "out of memory (kill|killed) process",
            "memory cgroup out of memory",
            "low on resource memory",
            unless=["oomkilled false", "oom_kill 0"],
        ),
    ),
    DiagnosisRule(
        Reason.ILLEGAL_MEMORY_ACCESS,
        LinePattern(
            "illegal memory access",
            "illegal instruction was encountered",
            "misaligned address",
            "unspecified launch failure",
            "(hardware stack error|invalid program counter)",
            "device-side assert triggered",
            "block ... thread ... assertion ... failed",
            "cuda_error_(illegal_address|illegal_instruction|misaligned_address|launch_failed)",
            "cudaerror(illegaladdress|illegalinstruction|misalignedaddress|launchfailure)",
            *cuda_code("700|710|714|715|716|718|719"),
        ),
    ),
    DiagnosisRule(
        Reason.GPU_OUT_OF_MEMORY,
        LinePattern(
            "(cuda|gpu|cudamalloc|cudamallocasync|cumemalloc|cumemcreate|cuctxcreate|myelin) ... out of memory",
            "(cuda_error_out_of_memory|cudaerrormemoryallocation|cnmem_status_out_of_memory)",
            "(cublas|cudnn)_status_alloc_failed",
            "outofmemory(|error)",
            "(error|failed|failure) out of memory",
            "oom when allocating tensor",
            "(bfc_arena|bfcarena) ... failed to allocate memory",
            "(failed|unable) to allocate (cuda|gpu|device) memory",
            "unable to allocate memory for (input|output)",
            "out of (gpu|device) memory",
            "memory limit set for gpu ... has exceeded",
            "(no available|not enough|insufficient) (gpu|) memory for (the|) (kv|) cache",
            # The KV cache gets what is free, so a log cannot tell a model that is too large from a GPU that is busy.
            "must be large enough to process at least 1 sequence",
            "impossible to fit in any sequence",
            "executor creation failed due to insufficient gpu memory",
            *cuda_code("2"),
            # TensorRT 7 says "OutOfMemory Error in computeCosts" whenever it finds no tactic.
            unless=[*SKIPPED, "pinned", "cudahostalloc", "cudamallochost", "error in computecosts"],
        ),
        resolved_by=outcomes.ENGINE_BUILT,
    ),
    DiagnosisRule(
        Reason.HOST_OUT_OF_MEMORY,
        LinePattern(
            "(std bad_alloc|bad allocation)",
            "^ memoryerror",
            "_arraymemoryerror",
            "cannot allocate memory",
            "(failed|unable) to allocate (host|cpu) memory",
            "failed to allocate non-pinned system memory",
            "defaultcpuallocator ... (allocate memory|not enough memory)",
            "(cudahostalloc|cudamallochost) ... out of memory",
            "^ killed $",
            "line ... killed",
            "killed (python|python3|trtexec|tritonserver|trtllm-build)",
            "(exited on|killed by|terminated by|terminated with) signal 9",
            "died with signals sigkill",
            unless=[*SKIPPED, *_KERNEL_LIMITS, "static tls block"],
        ),
    ),
)

GUESSES = (
    DiagnosisRule(
        Reason.SHARED_MEMORY_TOO_SMALL, LinePattern("^ bus error", "signal 7 (received|bus error)", "signal bus error")
    ),
    DiagnosisRule(
        Reason.GPU_OUT_OF_MEMORY,
        LinePattern(
            "(cudamalloc|cudamallocasync|cumemalloc|mem_alloc) ... (failed|failure)", "resource_exhausted ... memory"
        ),
        errors_only=True,
        resolved_by=outcomes.ENGINE_BUILT,
    ),
    DiagnosisRule(
        Reason.KERNEL_LAUNCH_FAILED,
        LinePattern(
            "(enqueue|enqueuev2|enqueuev3) ... error code 1 ... (cask convolution execution|platform cuda error)"
        ),
    ),
    DiagnosisRule(
        Reason.GPU_OUT_OF_MEMORY, LinePattern("out of memory", unless=[*SKIPPED, "(avoid|prevent|if)"]), hint=True
    ),
)
