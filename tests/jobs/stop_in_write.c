/* Preloaded, it stops rank 1 as it enters a write that the other ranks are waiting in.
 * With KILL_AT=N it kills that rank at its Nth write instead. */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>

typedef int64_t Id;

int H5Dwrite(Id dataset, Id type, Id memory, Id file, Id list, const void *data) {
    const char *rank = getenv("OMPI_COMM_WORLD_RANK");
    if (!rank) rank = getenv("PMI_RANK");
    if (rank && atoi(rank) == 1) {
        static int writes;
        if (!getenv("KILL_AT")) raise(SIGSTOP);
        else if (++writes == atoi(getenv("KILL_AT"))) raise(SIGKILL);
    }
    int (*next)(Id, Id, Id, Id, Id, const void *) = dlsym(RTLD_NEXT, "H5Dwrite");
    return next(dataset, type, memory, file, list, data);
}
