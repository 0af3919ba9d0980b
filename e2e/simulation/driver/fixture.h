/* Reads the node's fixture (see gpus.py). A JSON value is a pointer to its first character, or NULL. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef const char *Json;

static inline const char *fixture_path(void) {
    const char *path = getenv("NVIDIA_SIMULATION_FIXTURE");
    return path ? path : "/run/gpu-simulation/gpus.json";
}

/* Read again at every call, so that a test can change it. Valid until this thread's next call. */
static inline Json fixture(void) {
    static _Thread_local char *text;
    enum { CAPACITY = 1 << 17 };
    if (!text && !(text = malloc(CAPACITY))) return NULL;
    FILE *file = fopen(fixture_path(), "r");
    if (!file) return NULL;
    text[fread(text, 1, CAPACITY - 1, file)] = '\0';
    fclose(file);
    return text;
}

static inline Json skip_separators(Json at) { return at + strspn(at, " \n,:"); }

/* The value after this one. The fixture's strings hold no escapes. */
static inline Json next(Json at) {
    if (*at == '"') return skip_separators(strchr(at + 1, '"') + 1);
    if (*at != '{' && *at != '[') return skip_separators(at + strcspn(at, ",]}"));
    for (at = skip_separators(at + 1); *at != '}' && *at != ']';) at = next(at);
    return skip_separators(at + 1);
}

static inline int starts_with(Json string, const char *text, size_t length) {
    return string && *string == '"' && !strncmp(string + 1, text, length);
}

static inline int equals(Json string, const char *text) {
    return starts_with(string, text, strlen(text)) && string[strlen(text) + 1] == '"';
}

static inline Json member(Json object, const char *key) {
    if (!object) return NULL;
    for (Json at = skip_separators(object + 1); *at == '"'; at = next(next(at)))
        if (equals(at, key)) return next(at);
    return NULL;
}

static inline Json element(Json array, unsigned index) {
    if (!array) return NULL;
    for (Json at = skip_separators(array + 1); *at != ']'; at = next(at))
        if (!index--) return at;
    return NULL;
}

static inline long number(Json object, const char *key) { return atol(member(object, key)); }

static inline int flag(Json object, const char *key) { return *member(object, key) == 't'; }

static inline void copy_text(Json object, const char *key, char *target, size_t size) {
    Json text = member(object, key) + 1;
    snprintf(target, size, "%.*s", (int)strcspn(text, "\""), text);
}

/* Whether the node's driver is no longer the one whose libraries the container was started with. */
static inline int libraries_are_stale(void) {
    const char *version = getenv("NVIDIA_SIMULATION_LIBRARIES");
    return version && !equals(member(fixture(), "driver_version"), version);
}

/* Whether the container was given this GPU or MIG device: by the variable, or through CDI as a device node. */
static inline int granted(Json device) {
    const char *list = getenv("NVIDIA_VISIBLE_DEVICES");
    char uuid[64], node[128];
    copy_text(device, "uuid", uuid, sizeof uuid);
    snprintf(node, sizeof node, "/dev/gpu-simulation/%s", uuid);
    return !list || !strcmp(list, "all") || strstr(list, uuid) || !access(node, F_OK);
}

/* The GPU's MIG devices that the container was given, counted from zero. */
static inline Json granted_slice(Json gpu, unsigned index) {
    if (!equals(member(gpu, "mig_mode"), "enabled")) return NULL;
    Json slice;
    for (unsigned at = 0; (slice = element(member(gpu, "mig_devices"), at)); at++)
        if ((granted(gpu) || granted(slice)) && !index--) return slice;
    return NULL;
}

/* The GPUs that the container was given in whole or in part, counted from zero. */
static inline Json granted_gpu(Json node, unsigned index) {
    Json gpu;
    for (unsigned at = 0; (gpu = element(member(node, "gpus"), at)); at++)
        if ((granted(gpu) || granted_slice(gpu, 0)) && !index--) return gpu;
    return NULL;
}
