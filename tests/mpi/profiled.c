/* Calls with known counts, sizes and delays, for the profile. It runs on three ranks. */
#include <mpi.h>
#include <stdlib.h>
#include <unistd.h>

#define WORLD MPI_COMM_WORLD

static void add(void *in, void *sum, int *count, MPI_Datatype *type) {
    (void)type;
    for (int i = 0; i < *count; i++) ((double *)sum)[i] += ((double *)in)[i];
}

/* Rank 1 is 40 ms late for each of five barriers. */
static __attribute__((noinline)) void wait_for_rank_one(int rank) {
    for (int i = 0; i < 5; i++) {
        if (rank == 1) usleep(40000);
        MPI_Barrier(WORLD);
    }
}

int main(int count, char **words) {
    int rank;
    double *values = calloc(1 << 17, sizeof *values);
    MPI_Op op;
    MPI_Request request;
    MPI_Init(&count, &words);
    MPI_Comm_rank(WORLD, &rank);
    wait_for_rank_one(rank);
    for (int i = 0; i < 4; i++) {
        MPI_Iallreduce(MPI_IN_PLACE, values, 1 << 17, MPI_DOUBLE, MPI_SUM, WORLD, &request);
        usleep(10000);
        MPI_Waitall(1, &request, &(MPI_Status){0});
    }
    MPI_Op_create(add, 1, &op);
    MPI_Allreduce(MPI_IN_PLACE, values, 3, MPI_DOUBLE, op, WORLD);
    MPI_Allreduce(MPI_IN_PLACE, values, 1, MPI_LONG_DOUBLE, MPI_MAX, WORLD);
    MPI_Op_free(&op), free(values);
    return MPI_Finalize();
}
