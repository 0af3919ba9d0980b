/* Preloaded into Triton as libcuda.so: a working CUDA runtime and driver that have no devices.
 * Without it the server logs driver errors that no healthy GPU node would show. */
#include <stdlib.h>

enum { SUCCESS, OUT_OF_MEMORY = 2, NOT_SUPPORTED = 801 };

int cudaGetDeviceCount(int *count) {
    *count = 0;
    return SUCCESS;
}

int cudaHostAlloc(void **memory, size_t size, unsigned flags) {
    return (*memory = malloc(size)) ? SUCCESS : OUT_OF_MEMORY;
}

int cudaFreeHost(void *memory) {
    free(memory);
    return SUCCESS;
}

int cuInit(unsigned flags) { return SUCCESS; }

int cuGetErrorString(int code, const char **text) {
    *text = "operation not supported";
    return SUCCESS;
}

int cuMemGetAllocationGranularity(size_t *granularity, const void *properties, int option) {
    *granularity = 2 << 20;
    return SUCCESS;
}

/* Triton looks these up at start, and calls them only for GPU memory. */
#define UNSUPPORTED(name) \
    int name(void) { return NOT_SUPPORTED; }
UNSUPPORTED(cuDevicePrimaryCtxGetState)
UNSUPPORTED(cuMemAddressFree)
UNSUPPORTED(cuMemAddressReserve)
UNSUPPORTED(cuMemCreate)
UNSUPPORTED(cuMemMap)
UNSUPPORTED(cuMemRelease)
UNSUPPORTED(cuMemSetAccess)
UNSUPPORTED(cuMemUnmap)
UNSUPPORTED(cuPointerGetAttribute)
