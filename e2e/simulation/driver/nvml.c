/* Stands in for libnvidia-ml.so.1, below the real nvidia-ml-py. */
#include "ledger.h"

#include <stdint.h>

enum { SUCCESS, UNINITIALIZED, INVALID_ARGUMENT, NOT_SUPPORTED, NOT_FOUND = 6, DRIVER_NOT_LOADED = 9, GPU_IS_LOST = 15 };
enum { LIB_RM_VERSION_MISMATCH = 18 };
enum { MODE_DEFAULT, MODE_PROHIBITED = 2, MODE_EXCLUSIVE_PROCESS };

/* The GPU's index plus one, and above it the MIG device's index plus one. */
typedef uintptr_t Handle;
enum { SLICE_SHIFT = 8, GPU_MASK = 0xff };

typedef struct {
    unsigned long long total, free, used;
} Memory;

typedef struct {
    unsigned version;
    unsigned long long total, reserved, free, used;
} MemoryV2;

static _Atomic int users;

static int resolve(Handle handle, Json *gpu, Json *device) {
    if (!users) return UNINITIALIZED;
    if (!(*gpu = granted_gpu(fixture(), (handle & GPU_MASK) - 1))) return INVALID_ARGUMENT;
    if (flag(*gpu, "lost")) return GPU_IS_LOST;
    *device = handle >> SLICE_SHIFT ? granted_slice(*gpu, (handle >> SLICE_SHIFT) - 1) : *gpu;
    return *device ? SUCCESS : NOT_FOUND;
}

#define RESOLVE(handle)                          \
    Json gpu, device;                            \
    int status = resolve(handle, &gpu, &device); \
    if (status) return status

/* Some questions are answered for a whole card only. */
#define RESOLVE_CARD(handle) \
    RESOLVE(handle);         \
    if (device != gpu) return INVALID_ARGUMENT

int nvmlInitWithFlags(unsigned flags) {
    if (!element(member(fixture(), "gpus"), 0)) return DRIVER_NOT_LOADED;
    if (libraries_are_stale()) return LIB_RM_VERSION_MISMATCH;
    users++;
    return SUCCESS;
}

int nvmlInit_v2(void) { return nvmlInitWithFlags(0); }

int nvmlShutdown(void) {
    if (!users) return UNINITIALIZED;
    users--;
    return SUCCESS;
}

const char *nvmlErrorString(int status) { return status == GPU_IS_LOST ? "GPU is lost" : "Unknown Error"; }

int nvmlSystemGetDriverVersion(char *version, unsigned size) {
    if (!users) return UNINITIALIZED;
    copy_text(fixture(), "driver_version", version, size);
    return SUCCESS;
}

int nvmlSystemGetCudaDriverVersion_v2(int *version) {
    *version = number(fixture(), "cuda_driver_version");
    return SUCCESS;
}

int nvmlDeviceGetCount_v2(unsigned *count) {
    if (!users) return UNINITIALIZED;
    Json node = fixture();
    for (*count = 0; granted_gpu(node, *count);) ++*count;
    return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Handle *handle) {
    RESOLVE(*handle = index + 1);
    return SUCCESS;
}

int nvmlDeviceGetName(Handle handle, char *name, unsigned size) {
    RESOLVE(handle);
    copy_text(device, "name", name, size);
    return SUCCESS;
}

int nvmlDeviceGetUUID(Handle handle, char *uuid, unsigned size) {
    RESOLVE(handle);
    copy_text(device, "uuid", uuid, size);
    return SUCCESS;
}

int nvmlDeviceGetMinorNumber(Handle handle, unsigned *minor) {
    RESOLVE_CARD(handle);
    char uuid[64];
    copy_text(gpu, "uuid", uuid, sizeof uuid);
    /* A handle counts only the container's GPUs, and a minor number is the node's. */
    Json node = fixture();
    for (unsigned at = 0; (gpu = element(member(node, "gpus"), at)); at++)
        if (equals(member(gpu, "uuid"), uuid)) {
            *minor = atoi(element(member(node, "minors"), at));
            return SUCCESS;
        }
    return GPU_IS_LOST;
}

int nvmlDeviceGetCudaComputeCapability(Handle handle, int *major, int *minor) {
    RESOLVE_CARD(handle);
    *major = number(gpu, "sm") / 10;
    *minor = number(gpu, "sm") % 10;
    return SUCCESS;
}

int nvmlDeviceGetMemoryInfo(Handle handle, Memory *memory) {
    RESOLVE(handle);
    if (flag(gpu, "unified_memory")) return NOT_SUPPORTED;
    memory->total = number(device, "memory_mib") << 20;
    memory->free = free_mib(gpu, device) << 20;
    memory->used = memory->total - memory->free;
    return SUCCESS;
}

int nvmlDeviceGetMemoryInfo_v2(Handle handle, MemoryV2 *memory) {
    RESOLVE(handle);
    Memory whole;
    if ((status = nvmlDeviceGetMemoryInfo(handle, &whole))) return status;
    memory->total = whole.total;
    memory->free = whole.free;
    memory->reserved = number(gpu, "reserved_memory_mib") << 20;
    memory->used = whole.used - memory->reserved;
    return SUCCESS;
}

int nvmlDeviceGetVirtualizationMode(Handle handle, unsigned *mode) {
    RESOLVE_CARD(handle);
    Json name = member(gpu, "virtualization");
    *mode = equals(name, "vgpu") ? 2 : equals(name, "passthrough");
    return SUCCESS;
}

int nvmlDeviceGetComputeMode(Handle handle, unsigned *mode) {
    RESOLVE_CARD(handle);
    Json name = member(gpu, "compute_mode");
    *mode = equals(name, "default") ? MODE_DEFAULT : equals(name, "prohibited") ? MODE_PROHIBITED : MODE_EXCLUSIVE_PROCESS;
    return SUCCESS;
}

int nvmlDeviceGetMigMode(Handle handle, unsigned *current, unsigned *pending) {
    RESOLVE_CARD(handle);
    if (equals(member(gpu, "mig_mode"), "unsupported")) return NOT_SUPPORTED;
    *current = *pending = equals(member(gpu, "mig_mode"), "enabled");
    return SUCCESS;
}

int nvmlDeviceGetMaxMigDeviceCount(Handle handle, unsigned *count) {
    RESOLVE_CARD(handle);
    *count = equals(member(gpu, "mig_mode"), "unsupported") ? 0 : 7;
    return SUCCESS;
}

int nvmlDeviceGetMigDeviceHandleByIndex(Handle handle, unsigned index, Handle *slice) {
    RESOLVE(*slice = handle | (index + 1) << SLICE_SHIFT);
    return SUCCESS;
}
