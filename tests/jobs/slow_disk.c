/* Preloaded, it makes SLOW_CALL take SLOW_SECONDS longer: fdatasync, or a pread of more than a file's structure. */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static void linger(const char *call) {
    if (!strcmp(getenv("SLOW_CALL"), call)) sleep(atoi(getenv("SLOW_SECONDS")));
}

int fdatasync(int file) {
    linger("fdatasync");
    int (*next)(int) = dlsym(RTLD_NEXT, "fdatasync");
    return next(file);
}

ssize_t pread(int file, void *data, size_t len, off_t at) {
    if (len > 100000) linger("pread");
    ssize_t (*next)(int, void *, size_t, off_t) = dlsym(RTLD_NEXT, "pread");
    return next(file, data, len, at);
}

ssize_t pread64(int file, void *data, size_t len, off64_t at) { return pread(file, data, len, at); }
