/* Preloaded, it stops rank 1 at its first test of a request. The other ranks never return from theirs, as when MPI
 * waits for a stopped rank to finish writing to their shared memory. */

#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

int MPI_Test(void *request, int *flag, void *status) {
    const char *rank = getenv("OMPI_COMM_WORLD_RANK");
    if (atoi(rank ? rank : getenv("PMI_RANK")) == 1) raise(SIGSTOP);
    for (;;) pause();
}
