/* The time to allocate, fill and free a block, with `malloc` or with `alloc-mem`, as the argument says. Rank 0 prints a
 * row of JSON for each size. */
#include "timing.h"

#include <string.h>

enum { BATCHES = 21 };

static double batch(int is_malloc, size_t bytes) {
    size_t turns = (32 << 20) / bytes;
    double start = MPI_Wtime();
    for (size_t turn = 0; turn < turns; turn++) {
        void *block;
        if (is_malloc) block = malloc(bytes);
        else MPI_Alloc_mem((MPI_Aint)bytes, MPI_INFO_NULL, &block);
        memset(block, (int)turn, bytes);
        /* The compiler must not see that nothing reads the block. */
        __asm__ volatile("" : : "r"(block) : "memory");
        if (is_malloc) free(block);
        else MPI_Free_mem(block);
    }
    return (MPI_Wtime() - start) / (double)turns * 1e6;
}

int main(int count, char **words) {
    int rank;
    MPI_Init(&count, &words);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (size_t bytes = 8 << 10; rank == 0 && bytes <= 4 << 20; bytes *= 8) {
        double times[BATCHES];
        for (int i = 0; i < BATCHES; i++) times[i] = batch(count > 1 && !strcmp(words[1], "malloc"), bytes);
        printf("{\"collective\":\"allocate\",\"bytes\":%zu,\"time_us\":%.4f}\n", bytes, median(times, BATCHES));
    }
    return MPI_Finalize();
}
