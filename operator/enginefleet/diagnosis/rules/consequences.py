"""Lists the failures that can cause each other one. A cause that is earlier in the log outranks its symptom."""

from enginefleet.diagnosis.reasons import Reason

_NO_MEMORY = (Reason.GPU_OUT_OF_MEMORY, Reason.HOST_OUT_OF_MEMORY, Reason.SHARED_MEMORY_TOO_SMALL)
_BROKEN_CONTEXT = (Reason.ILLEGAL_MEMORY_ACCESS, Reason.GPU_OUT_OF_MEMORY)
_NO_GPU = (Reason.DRIVER_NOT_VISIBLE, Reason.DRIVER_TOO_OLD, Reason.NVML_INIT_FAILURE, Reason.UNSUPPORTED_SM)
_BAD_DOWNLOAD = (Reason.DISK_FULL, Reason.SOURCE_UNAUTHORIZED, Reason.SOURCE_UNAVAILABLE, Reason.SOURCE_NOT_FOUND)
_BAD_INSTALL = (Reason.RUNTIME_BROKEN, Reason.VERSION_CONFLICT)
_STOPPED_POD = (Reason.POD_EVICTED, Reason.POD_REJECTED, Reason.VOLUME_MOUNT_FAILED, Reason.IMAGE_PULL_FAILED)

CAUSES: dict[Reason, tuple[Reason, ...]] = {
    # A file that is read after its download or its writing failed.
    Reason.CORRUPT_ONNX: _BAD_DOWNLOAD,
    Reason.CORRUPT_CHECKPOINT: _BAD_DOWNLOAD,
    Reason.MISSING_EXTERNAL_DATA: _BAD_DOWNLOAD,
    Reason.INVALID_REPOSITORY: _BAD_DOWNLOAD,
    Reason.SOURCE_NOT_FOUND: (*_BAD_DOWNLOAD, Reason.ENGINE_WRITE_FAILED, Reason.BUILDER_INTERNAL_ERROR),
    Reason.ENGINE_CORRUPT: (*_BAD_DOWNLOAD, Reason.BUILDER_INTERNAL_ERROR, Reason.INVALID_GRAPH),
    Reason.ENGINE_WRITE_FAILED: (Reason.BUILDER_INTERNAL_ERROR, Reason.INVALID_GRAPH, Reason.WORKSPACE_TOO_SMALL),
    # A plugin whose library did not load.
    Reason.MISSING_PLUGIN: _BAD_INSTALL,
    Reason.UNSUPPORTED_OPERATOR: (*_NO_MEMORY, *_BAD_INSTALL),
    Reason.BUILDER_INTERNAL_ERROR: _BAD_INSTALL,
    # A call to a process that is already broken.
    Reason.ILLEGAL_MEMORY_ACCESS: (Reason.GPU_OUT_OF_MEMORY,),
    Reason.GPU_OUT_OF_MEMORY: (Reason.HOST_OUT_OF_MEMORY,),
    Reason.GPU_BUSY: _BROKEN_CONTEXT,
    Reason.NVML_INIT_FAILURE: (*_BROKEN_CONTEXT, Reason.HOST_OUT_OF_MEMORY),
    Reason.SHAPE_OUTSIDE_PROFILE: _BROKEN_CONTEXT,
    Reason.INVALID_REQUEST: (*_NO_MEMORY, *_NO_GPU, Reason.ILLEGAL_MEMORY_ACCESS),
    Reason.PORT_IN_USE: (*_NO_MEMORY, Reason.ILLEGAL_MEMORY_ACCESS),  # a worker that outlived the crash
    Reason.DRIVER_INSTALL_FAILED: (Reason.DISK_FULL, Reason.HOST_OUT_OF_MEMORY),
    # The kubelet goes on complaining about a pod that it has given up.
    **dict.fromkeys(_STOPPED_POD, _STOPPED_POD),
}
