/* Triton's Python backend, which hosts the stand-in for its tensorrt backend, aborts where /tmp is read-only.
 * The real tensorrt backend makes no directory there. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <string.h>

static const char usual[] = "/tmp/python_env_", elsewhere[sizeof usual] = "/dev/shm/py_env_";

char *mkdtemp(char *name) {
    char *(*real)(char *) = dlsym(RTLD_NEXT, "mkdtemp"), *made = real(name);
    if (made || errno != EROFS || strncmp(name, usual, strlen(usual)))
        return made;
    memcpy(name, elsewhere, strlen(elsewhere));
    memset(name + strlen(name) - 6, 'X', 6);
    return real(name);
}
