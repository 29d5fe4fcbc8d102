/* Times MPI_Comm_dup while all the copies are kept, so that under the layer each needs a new team. Rank 0 prints the
 * median as one JSON object. */
#include "timing.h"

enum { COPIES = 41 };

int main(int count, char **words) {
    MPI_Comm copies[COPIES];
    double times[COPIES];
    int rank;
    MPI_Init(&count, &words);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int copy = 0; copy < COPIES; copy++) {
        double start = MPI_Wtime();
        MPI_Comm_dup(MPI_COMM_WORLD, copies + copy);
        times[copy] = MPI_Wtime() - start;
    }
    if (rank == 0) printf("{\"collective\":\"dup\",\"bytes\":0,\"time_us\":%.2f}\n", median(times, COPIES) * 1e6);
    for (int copy = 0; copy < COPIES; copy++) MPI_Comm_free(copies + copy);
    return MPI_Finalize();
}
