/* The memory in use on a node's GPUs, kept as read locks on the fixture's directory: one byte for each MiB.
 * Every container with a GPU mounts that directory, read locks need no right to write, and the kernel drops
 * them however a process ends. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <libgen.h>
#include <sys/file.h>
#include <unistd.h>

#include "fixture.h"

/* Each device has a region. Allocations fill its lower half, and contexts have slots in the upper. */
#define REGION (1L << 40)
#define HALF (REGION / 2)
enum { REGIONS = 1 << 22, SLOT = 1024 };

/* Closing the result gives back what was held through it. */
static inline int open_ledger(void) {
    char path[4096];
    snprintf(path, sizeof path, "%s", fixture_path());
    return open(dirname(path), O_RDONLY | O_CLOEXEC);
}

static inline unsigned long hash(const char *text) {
    unsigned long sum = 5381;
    while (*text) sum = sum * 1000003 + *text++;
    return sum;
}

static inline off_t region_of(Json device) {
    char uuid[64];
    copy_text(device, "uuid", uuid, sizeof uuid);
    return hash(uuid) % REGIONS * REGION;
}

/* How much others hold from `start` up to `end`. `top` is raised to the end of the highest holding. */
static inline long held(int ledger, off_t start, off_t end, off_t *top) {
    struct flock found = {.l_type = F_WRLCK, .l_start = start, .l_len = end - start};
    if (start >= end || fcntl(ledger, F_OFD_GETLK, &found) || found.l_type == F_UNLCK) return 0;
    off_t after = found.l_start + found.l_len;
    if (top && after > *top) *top = after;
    return found.l_len + held(ledger, start, found.l_start, top) + held(ledger, after, end, top);
}

static inline int hold(int ledger, off_t start, long mib) {
    return !fcntl(ledger, F_OFD_SETLK, &(struct flock){.l_type = F_RDLCK, .l_start = start, .l_len = mib});
}

/* `device` is the card, or one of its MIG devices. */
static inline long free_mib(Json gpu, Json device) {
    int ledger = open_ledger();
    off_t region = region_of(device);
    long used = number(gpu, "reserved_memory_mib") + number(gpu, "used_memory_mib");
    used += held(ledger, region, region + REGION, NULL);
    close(ledger);
    long left = number(device, "memory_mib") - used;
    return left > 0 ? left : 0;
}
