/* Preloaded, it makes every lock on an HDF5 file fail, as on Lustre without the flock option. */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static int is_hdf5(int fd) {
    char link[64], name[4096] = {0};
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    return readlink(link, name, sizeof name - 1) > 0 && strstr(name, ".h5");
}

static int refuse(void) {
    errno = ENOLCK;
    return -1;
}

int flock(int fd, int operation) {
    int (*next)(int, int) = dlsym(RTLD_NEXT, "flock");
    return is_hdf5(fd) ? refuse() : next(fd, operation);
}

int fcntl(int fd, int command, ...) {
    va_list rest;
    va_start(rest, command);
    void *argument = va_arg(rest, void *);
    va_end(rest);
    int (*next)(int, int, ...) = dlsym(RTLD_NEXT, "fcntl");
    return (command == F_SETLK || command == F_SETLKW) && is_hdf5(fd) ? refuse() : next(fd, command, argument);
}
