/* A profiler in a shared library, which counts a few calls. */
#include <mpi.h>
#include <stdio.h>

static int inits, posts, waits;

int MPI_Init(int *count, char ***words) { return inits++, PMPI_Init(count, words); }

int MPI_Iallreduce(const void *in, void *out, int count, MPI_Datatype type, MPI_Op op, MPI_Comm comm, MPI_Request *new) {
    return posts++, PMPI_Iallreduce(in, out, count, type, op, comm, new);
}

int MPI_Wait(MPI_Request *request, MPI_Status *status) { return waits++, PMPI_Wait(request, status); }

int MPI_Finalize(void) {
    printf("the profiler saw %d init, %d post and %d wait\n", inits, posts, waits);
    return PMPI_Finalize();
}
