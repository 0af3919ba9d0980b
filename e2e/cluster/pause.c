/* A pod's sandbox process: holds the namespaces and lets the kernel reap orphans. */
#include <signal.h>
#include <unistd.h>

int main(void) {
    signal(SIGCHLD, SIG_IGN);
    signal(SIGTERM, _exit);
    for (;;) pause();
}
