/* Stands in for libcuda.so.1: it lists devices, accounts for their memory, and computes nothing.
 * With COMPAT_BRANCH and COMPAT_CUDA it is an image's forward-compatibility library instead of the node's. */
#include "ledger.h"

#include <stdint.h>
#include <sys/random.h>
#include <sys/stat.h>

enum { SUCCESS, INVALID_VALUE, OUT_OF_MEMORY, NOT_INITIALIZED, NO_DEVICE = 100, INVALID_DEVICE, INVALID_CONTEXT = 201 };
enum { DEVICE_UNAVAILABLE = 46, SYSTEM_DRIVER_MISMATCH = 803, COMPAT_NOT_SUPPORTED_ON_DEVICE };
enum { COMPUTE_CAPABILITY_MAJOR = 75, COMPUTE_CAPABILITY_MINOR, MEMORY_POOLS_SUPPORTED = 115 };
enum { MAX_DEVICES = 64, CONTEXT_MIB = 518 /* measured on an H100 */ };

static const struct {
    int code;
    const char *name, *text;
} errors[] = {
    {SUCCESS, "CUDA_SUCCESS", "no error"},
    {INVALID_VALUE, "CUDA_ERROR_INVALID_VALUE", "invalid argument"},
    {OUT_OF_MEMORY, "CUDA_ERROR_OUT_OF_MEMORY", "out of memory"},
    {NOT_INITIALIZED, "CUDA_ERROR_NOT_INITIALIZED", "initialization error"},
    {NO_DEVICE, "CUDA_ERROR_NO_DEVICE", "no CUDA-capable device is detected"},
    {INVALID_DEVICE, "CUDA_ERROR_INVALID_DEVICE", "invalid device ordinal"},
    {INVALID_CONTEXT, "CUDA_ERROR_INVALID_CONTEXT", "invalid device context"},
    {DEVICE_UNAVAILABLE, "CUDA_ERROR_DEVICE_UNAVAILABLE", "CUDA-capable device(s) is/are busy or unavailable"},
    {SYSTEM_DRIVER_MISMATCH, "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH",
     "system has unsupported display driver / cuda driver combination"},
    {COMPAT_NOT_SUPPORTED_ON_DEVICE, "CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE",
     "forward compatibility was attempted on non supported HW"},
};

/* `self` is the card, or one of its MIG devices. */
typedef struct {
    Json gpu, self;
} Device;

static int initialized, is_mps_client;
static int has_context[MAX_DEVICES];
/* A context is its device's ordinal plus one. */
static _Thread_local intptr_t current;

static int list_granted(Device *devices) {
    int count = 0;
    Json node = fixture(), gpu, slice;
    for (unsigned index = 0; count < MAX_DEVICES && (gpu = granted_gpu(node, index)); index++) {
        if (flag(gpu, "lost")) continue;
        if (!equals(member(gpu, "mig_mode"), "enabled")) devices[count++] = (Device){gpu, gpu};
        for (unsigned at = 0; count < MAX_DEVICES && (slice = granted_slice(gpu, at)); at++)
            devices[count++] = (Device){gpu, slice};
    }
    return count;
}

/* CUDA_VISIBLE_DEVICES lists indexes or UUID prefixes, and ends at the first entry that names nothing. */
static int select_visible(const Device *all, int total, const char *list, Device *devices) {
    int count = 0;
    for (size_t length; count < MAX_DEVICES && (length = strcspn(list, ",")); list += length + !!list[length]) {
        int found = 0;
        if (strspn(list, "0123456789") == length) found = atoi(list);
        else while (found < total && !starts_with(member(all[found].self, "uuid"), list, length)) found++;
        if (found >= total) break;
        devices[count++] = all[found];
    }
    return count;
}

static int list_visible(Device *devices) {
    Device all[MAX_DEVICES];
    const char *list = getenv("CUDA_VISIBLE_DEVICES");
    int count = list ? select_visible(all, list_granted(all), list, devices) : list_granted(devices);
    /* A process that can see a MIG device gets that one alone. */
    for (int at = 0; at < count; at++)
        if (devices[at].self != devices[at].gpu) {
            devices[0] = devices[at];
            return 1;
        }
    return count;
}

#define RESOLVE(ordinal)                                                        \
    Device devices[MAX_DEVICES];                                                \
    if (!initialized) return NOT_INITIALIZED;                                   \
    if (ordinal < 0 || ordinal >= list_visible(devices)) return INVALID_DEVICE; \
    Device device = devices[ordinal]

/* An MPS server has one user, and another's client waits for it to end. A client needs the server's /dev/shm. */
static int join_mps(void) {
    const char *pipes = getenv("CUDA_MPS_PIPE_DIRECTORY");
    char path[4096];
    struct stat server;
    snprintf(path, sizeof path, "%s/control", pipes ? pipes : "/tmp/nvidia-mps");
    while (!stat(path, &server) && server.st_uid != getuid()) sleep(1);
    FILE *control = fopen(path, "r");
    if (!control) return 0;
    int is_named = fscanf(control, "%4095s", path) == 1;
    fclose(control);
    return is_named && !access(path, F_OK);
}

static int match_kernel_driver(const Device *devices, int count) {
#ifdef COMPAT_BRANCH
    enum { OLDEST_BRANCH = 570 };
    long branch = atol(member(fixture(), "driver_version") + 1);
    if (branch < OLDEST_BRANCH || branch > COMPAT_BRANCH) return SYSTEM_DRIVER_MISMATCH;
    for (int at = 0; at < count; at++)
        if (starts_with(member(devices[at].gpu, "name"), "NVIDIA GeForce", strlen("NVIDIA GeForce")))
            return COMPAT_NOT_SUPPORTED_ON_DEVICE;
    return SUCCESS;
#else
    return libraries_are_stale() ? SYSTEM_DRIVER_MISMATCH : SUCCESS;
#endif
}

int cuInit(unsigned flags) {
    Device devices[MAX_DEVICES];
    int count = list_visible(devices), status = count ? match_kernel_driver(devices, count) : NO_DEVICE;
    if ((initialized = !status)) is_mps_client = join_mps();
    return status;
}

int cuDriverGetVersion(int *version) {
#ifdef COMPAT_CUDA
    *version = COMPAT_CUDA;
#else
    Json node = fixture();
    *version = node ? number(node, "cuda_driver_version") : 0;
#endif
    return SUCCESS;
}

int cuDeviceGetCount(int *count) {
    Device devices[MAX_DEVICES];
    if (!initialized) return NOT_INITIALIZED;
    *count = list_visible(devices);
    return SUCCESS;
}

int cuDeviceGet(int *handle, int ordinal) {
    RESOLVE(ordinal);
    (void)device;
    *handle = ordinal;
    return SUCCESS;
}

int cuDeviceGetName(char *name, int size, int ordinal) {
    RESOLVE(ordinal);
    copy_text(device.self, "name", name, size);
    return SUCCESS;
}

int cuDeviceGetUuid_v2(unsigned char *uuid, int ordinal) {
    RESOLVE(ordinal);
    const char *digits = member(device.self, "uuid") + strlen("\"GPU-");
    for (int at = 0; at < 16; at++, digits += 2) {
        digits += *digits == '-';
        uuid[at] = strtol((char[]){digits[0], digits[1], '\0'}, NULL, 16);
    }
    return SUCCESS;
}

int cuDeviceGetAttribute(int *value, int attribute, int ordinal) {
    RESOLVE(ordinal);
    switch (attribute) {
    case COMPUTE_CAPABILITY_MAJOR: *value = number(device.gpu, "sm") / 10; return SUCCESS;
    case COMPUTE_CAPABILITY_MINOR: *value = number(device.gpu, "sm") % 10; return SUCCESS;
    case MEMORY_POOLS_SUPPORTED: *value = flag(device.gpu, "memory_pools"); return SUCCESS;
    default: return INVALID_VALUE;
    }
}

/* The real Triton holds all its engines in one process. Its stand-ins are many, and share a context by this name. */
static off_t context_slot(void) {
    const char *name = getenv("NVIDIA_SIMULATION_PROCESS");
    unsigned long slot = name ? hash(name) : 0;
    if (!name && getrandom(&slot, sizeof slot, 0) < 0) abort();
    return HALF + slot % (HALF / SLOT) * SLOT;
}

/* Takes memory at `slot`, or with none above all allocations. Returns the descriptor that holds it, or -1. */
static int take(Device device, off_t slot, long mib) {
    int ledger = open_ledger();
    off_t region = region_of(device.self), start = region + slot;
    flock(ledger, LOCK_EX);
    if (!slot) held(ledger, region, region + HALF, &start);
    long needed = mib - held(ledger, start, start + mib, NULL);
    int taken = needed <= free_mib(device.gpu, device.self) && hold(ledger, start, mib);
    flock(ledger, LOCK_UN);
    if (!taken) close(ledger);
    return taken ? ledger : -1;
}

static int admits(Device device, off_t slot) {
    Json mode = member(device.gpu, "compute_mode");
    if (!equals(mode, "exclusive")) return equals(mode, "default") || (equals(mode, "mps") && is_mps_client);
    int ledger = open_ledger();
    off_t region = region_of(device.self), own = region + slot;
    long others = held(ledger, region + HALF, own, NULL) + held(ledger, own + SLOT, region + REGION, NULL);
    close(ledger);
    return !others;
}

int cuDevicePrimaryCtxRetain(intptr_t *context, int ordinal) {
    RESOLVE(ordinal);
    off_t slot = context_slot();
    if (!has_context[ordinal] && !admits(device, slot)) return DEVICE_UNAVAILABLE;
    if (!has_context[ordinal] && take(device, slot, CONTEXT_MIB) < 0) return OUT_OF_MEMORY;
    has_context[ordinal] = 1;
    *context = ordinal + 1;
    return SUCCESS;
}

int cuCtxSetCurrent(intptr_t context) {
    current = context;
    return initialized ? SUCCESS : NOT_INITIALIZED;
}

int cuMemGetInfo_v2(size_t *left, size_t *total) {
    if (!current) return INVALID_CONTEXT;
    RESOLVE(current - 1);
    *left = free_mib(device.gpu, device.self) << 20;
    *total = number(device.self, "memory_mib") << 20;
    return SUCCESS;
}

int cuMemAlloc_v2(uint64_t *pointer, size_t bytes) {
    if (!current) return INVALID_CONTEXT;
    if (!bytes) return INVALID_VALUE;
    RESOLVE(current - 1);
    int holder = take(device, 0, ((bytes - 1) >> 20) + 1);
    *pointer = holder + 1;
    return holder < 0 ? OUT_OF_MEMORY : SUCCESS;
}

int cuMemFree_v2(uint64_t pointer) { return close(pointer - 1) ? INVALID_VALUE : SUCCESS; }

static int describe(int code, int as_name, const char **result) {
    for (size_t at = 0; at < sizeof errors / sizeof *errors; at++)
        if (errors[at].code == code) {
            *result = as_name ? errors[at].name : errors[at].text;
            return SUCCESS;
        }
    *result = NULL;
    return INVALID_VALUE;
}

int cuGetErrorName(int code, const char **name) { return describe(code, 1, name); }

int cuGetErrorString(int code, const char **text) { return describe(code, 0, text); }
