/* Preloaded, it interferes with the calls by which an addition changes a file. They are counted on rank AT_RANK.
 *
 *     KILL_AT=N   kills that rank just before the Nth
 *     FULL_AT=N   fails every write and flush from the Nth call on, as a full disk does
 *     STATES=DIR  copies out.h5 and its journal to DIR/1, DIR/2 and so on, as a kill before each patch would leave them */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <unistd.h>

#define NEXT(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static int setting(const char* name) { return getenv(name) ? atoi(getenv(name)) : 0; }

static void keep(const char* folder, const char* name) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    const int from = open(name, O_RDONLY), to = open(path, O_WRONLY | O_CREAT, 0600);
    while (sendfile(to, from, NULL, 1 << 30) > 0) {}
    close(from);
    close(to);
}

/* Whether a write may go ahead. */
static int step(void) {
    static int steps, states;
    const int is_adding = access(".out.h5.adding", F_OK) == 0, is_patching = access(".out.h5.redo", F_OK) == 0;
    if (!(is_adding || is_patching) || setting("OMPI_COMM_WORLD_RANK") + setting("PMI_RANK") != setting("AT_RANK")) return 1;
    if (++steps == setting("KILL_AT")) raise(SIGKILL);
    if (is_patching && getenv("STATES")) {
        char folder[4000];
        snprintf(folder, sizeof folder, "%s/%d", getenv("STATES"), ++states);
        mkdir(folder, 0700);
        keep(folder, "out.h5");
        keep(folder, ".out.h5.redo");
    }
    return !setting("FULL_AT") || steps < setting("FULL_AT");
}

ssize_t pwrite64(int file, const void* data, size_t bytes, off64_t offset) {
    if (step()) return NEXT(pwrite64)(file, data, bytes, offset);
    errno = ENOSPC;
    return -1;
}

int fsync(int file) {
    if (step()) return NEXT(fsync)(file);
    errno = ENOSPC;
    return -1;
}
