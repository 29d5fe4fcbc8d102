/* From which size offloading pays: an allreduce of malloc memory through the layer and past it, in alternating batches.
 * Rank 0 prints a line for each size. For a blocking call, a non-blocking one that is waited for at once, and one with
 * work in between, it has the time past the layer in microseconds, and the median ratio of the other time to that. */
#include "timing.h"

enum { BATCHES = 11, MOST_BYTES = 32 << 20 };
enum form { BLOCKING, AT_ONCE, WITH_WORK };

static double *input, *output;

static void work(long turns) {
    double value = 1;
    while (turns--) value = value * 0.999 + 0.5;
    volatile double kept = value;
    (void)kept;
}

/* The seconds for one step. */
static double batch(int through, enum form form, int bytes, long turns) {
    int count = bytes / (int)sizeof(double), steps = bytes < 2 << 20 ? (4 << 20) / bytes : 1;
    NATIVE(Barrier)(MPI_COMM_WORLD);
    double start = MPI_Wtime();
    for (int step = 0; step < steps; step++) {
        MPI_Request request = MPI_REQUEST_NULL;
        if (form == BLOCKING) CALL(Allreduce)(input, output, count, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
        else CALL(Iallreduce)(input, output, count, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD, &request);
        if (form == WITH_WORK) work(turns);
        CALL(Wait)(&request, MPI_STATUS_IGNORE);
    }
    NATIVE(Barrier)(MPI_COMM_WORLD);
    return (MPI_Wtime() - start) / steps;
}

int main(int count, char **words) {
    int rank;
    MPI_Init(&count, &words);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    input = malloc(MOST_BYTES), output = malloc(MOST_BYTES);
    for (size_t i = 0; i < MOST_BYTES / sizeof(double); i++) input[i] = output[i] = rank + 1;
    for (int bytes = 32 << 10; bytes <= MOST_BYTES; bytes *= 4) {
        if (rank == 0) printf(bytes < 1 << 20 ? "%d KiB" : "%d MiB", bytes >> (bytes < 1 << 20 ? 10 : 20));
        for (enum form form = BLOCKING; form <= WITH_WORK; form++) {
            double plain[BATCHES], ratios[BATCHES];
            for (int i = 0; i < BATCHES; i++) {
                double times[2];
                /* A dependent multiply and add for each element. */
                for (int turn = 0, through = i % 2; turn < 2; turn++, through = !through)
                    times[through] = batch(through, form, bytes, bytes / (long)sizeof(double));
                plain[i] = times[0] * 1e6, ratios[i] = times[1] / times[0];
            }
            if (rank == 0) printf("\t%.0f\t%.2f", median(plain, BATCHES), median(ratios, BATCHES));
        }
        if (rank == 0) printf("\n");
    }
    free(input), free(output);
    return MPI_Finalize();
}
