/* What the layer adds to a call that it passes on: the same call through it and past it, in alternating batches.
 * Rank 0 prints a line for each call, with the medians of the two times and of their difference, in nanoseconds. */
#include "timing.h"

enum { BATCHES = 401, CALLS = 500 };

#define MEASURE(title, calls)                                                                     \
    do {                                                                                          \
        double times[3][BATCHES];                                                                 \
        for (int batch = 0; batch < BATCHES; batch++) {                                           \
            for (int turn = 0, through = batch % 2; turn < 2; turn++, through = !through) {       \
                NATIVE(Barrier)(world);                                                           \
                double start = MPI_Wtime();                                                       \
                for (int call = 0; call < CALLS; call++) calls;                                   \
                times[through][batch] = (MPI_Wtime() - start) * 1e9 / CALLS;                      \
            }                                                                                     \
            times[2][batch] = times[1][batch] - times[0][batch];                                  \
        }                                                                                         \
        if (rank == 0)                                                                            \
            printf("%s\t%.0f\t%.0f\t%.0f\n", title, median(times[0], BATCHES),                    \
                   median(times[1], BATCHES), median(times[2], BATCHES));                         \
    } while (0)

int main(int count, char **words) {
    int rank, flag, ones[2] = {1, 1}, places[2] = {0, 1};
    double in = 1, out, both[2];
    MPI_Comm world = MPI_COMM_WORLD, dup;
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Init(&count, &words);
    MPI_Comm_rank(world, &rank);
    MPI_Comm_dup(world, &dup);
    MEASURE("Allreduce 8 B", CALL(Allreduce)(&in, &out, 1, MPI_DOUBLE, MPI_SUM, world));
    MEASURE("Allreduce 8 B, on a dup", CALL(Allreduce)(&in, &out, 1, MPI_DOUBLE, MPI_SUM, dup));
    MEASURE("Allreduce 8 B, one rank", CALL(Allreduce)(&in, &out, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_SELF));
    MEASURE("Iallreduce 8 B and Wait", (CALL(Iallreduce)(&in, &out, 1, MPI_DOUBLE, MPI_SUM, world, &request),
                                        CALL(Wait)(&request, MPI_STATUS_IGNORE)));
    MEASURE("Bcast 0 B, on a dup", CALL(Bcast)(&out, 0, MPI_DOUBLE, 0, dup));
    MEASURE("Allgather 8 B, on a dup", CALL(Allgather)(&in, 1, MPI_DOUBLE, both, 1, MPI_DOUBLE, dup));
    MEASURE("Allgatherv 8 B, on a dup", CALL(Allgatherv)(&in, 1, MPI_DOUBLE, both, ones, places, MPI_DOUBLE, dup));
    MEASURE("Barrier", CALL(Barrier)(world));
    MEASURE("Test", CALL(Test)(&request, &flag, MPI_STATUS_IGNORE));
    MPI_Comm_free(&dup);
    return MPI_Finalize();
}
