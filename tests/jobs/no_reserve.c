/* Preloaded, it makes reserving disk space fail as it does on NFS, so that a full disk shows only when it is written to. */

#include <errno.h>
#include <sys/types.h>

int fallocate(int fd, int mode, off_t offset, off_t len) {
    errno = EOPNOTSUPP;
    return -1;
}
