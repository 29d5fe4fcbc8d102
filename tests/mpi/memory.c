/* Plain memory under the layer's cache: buffers that come back, buffers that get new pages at the same address, and
 * blocks with an unmapped gap between them. It needs two ranks. */
#include <mpi.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

enum { BYTES = 320 << 10 };

static int rank;

static unsigned char *map(void *at, size_t bytes) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | (at ? MAP_FIXED : 0);
    void *start = mmap(at, bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (start == MAP_FAILED) MPI_Abort(MPI_COMM_WORLD, 2);
    return start;
}

static void expect(const unsigned char *block, int value, const char *what) {
    if (block[0] == value && memcmp(block, block + 1, BYTES - 1) == 0) return;
    fprintf(stderr, "rank %d: %s gave %d, not %d\n", rank, what, block[0], value);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Request request;

    unsigned char *input = map(NULL, BYTES), *output = map(NULL, BYTES);
    for (int call = 1; call <= 12; call++) {
        if (call == 5) map(input, BYTES);
        if (call == 9) madvise(output, BYTES, MADV_DONTNEED);
        memset(input, call + rank, BYTES);
        MPI_Iallreduce(input, output, BYTES, MPI_UNSIGNED_CHAR, MPI_SUM, MPI_COMM_WORLD, &request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        expect(output, 2 * call + 1, "allreduce");
    }

    int counts[] = {BYTES, BYTES}, offsets[] = {0, 2 * BYTES};
    unsigned char *from = map(NULL, 3 * BYTES), *to = map(NULL, 3 * BYTES);
    munmap(from + BYTES, BYTES);
    munmap(to + BYTES, BYTES);
    for (int call = 10; call <= 30; call += 10) {
        for (int peer = 0; peer < 2; peer++) memset(from + offsets[peer], call + 2 * rank + peer, BYTES);
        MPI_Ialltoallv(from, counts, offsets, MPI_BYTE, to, counts, offsets, MPI_BYTE, MPI_COMM_WORLD, &request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        for (int peer = 0; peer < 2; peer++) expect(to + offsets[peer], call + 2 * peer + rank, "alltoallv");
    }
    return MPI_Finalize();
}
