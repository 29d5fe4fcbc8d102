/* The heap keeps the meaning of malloc and its relatives. With the argument `on` the large blocks must be the heap's,
 * and with `off` they must not. Rank 0 prints `passed` at the end. */
#define _GNU_SOURCE
#include <errno.h>
#include <malloc.h>
#include <mpi.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : fail(__LINE__, #condition))
#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)

static int is_on, rank, size;

static void fail(int line, const char *condition) {
    fprintf(stderr, "heap.c:%d: rank %d: %s is false\n", line, rank, condition);
    _exit(2);
}

static int is_in_heap(void *start) {
    FILE *maps = fopen("/proc/self/maps", "r");
    char line[1024];
    int found = 0;
    for (uintptr_t from, to; fgets(line, sizeof line, maps) && sscanf(line, "%lx-%lx", &from, &to) == 2;)
        if (from <= (uintptr_t)start && (uintptr_t)start < to) found = strstr(line, "memfd:outboard") != NULL;
    fclose(maps);
    return found;
}

static size_t resident_bytes(void) {
    FILE *file = fopen("/proc/self/statm", "r");
    size_t pages = 0;
    CHECK(fscanf(file, "%*u %zu", &pages) == 1);
    fclose(file);
    return pages * (size_t)getpagesize();
}

static int holds(const char *start, char value, size_t bytes) {
    return bytes == 0 || (start[0] == value && !memcmp(start, start + 1, bytes - 1));
}

static void sizes_and_alignments(void) {
    char *small = malloc(KIB), *large = malloc(MIB);
    CHECK(!is_in_heap(small) && is_in_heap(large) == is_on && malloc_usable_size(large) >= MIB);
    memset(large, 1, malloc_usable_size(large));
    errno = EILSEQ;
    free(small), free(large);
    CHECK(errno == EILSEQ);
    large = calloc(KIB, KIB);
    CHECK(is_in_heap(large) == is_on && holds(large, 0, MIB));
    free(large);

    for (size_t alignment = 16; alignment <= 256 * MIB; alignment *= 16) {
        void *blocks[] = {aligned_alloc(alignment, MIB), memalign(alignment, 70000), NULL};
        CHECK(posix_memalign(&blocks[2], alignment, 3 * MIB) == 0);
        for (int i = 0; i < 3; i++) CHECK((uintptr_t)blocks[i] % alignment == 0 && is_in_heap(blocks[i]) == is_on);
        for (int i = 0; i < 3; i++) free(blocks[i]);
    }
    void *none;
    CHECK(posix_memalign(&none, 24, MIB) == EINVAL && posix_memalign(&none, 2, MIB) == EINVAL);
    volatile size_t too_many = SIZE_MAX / 2;
    CHECK(!malloc(too_many) && errno == ENOMEM && !calloc(too_many, 4));
}

static void resizing(void) {
    static const size_t sizes[] = {100, 80 * KIB, 81 * KIB, 5 * MIB, 3 * MIB, 40 * MIB, 60 * MIB, MIB, 10, 2 * MIB};
    char *block = NULL;
    size_t old = 0;
    for (int i = 0; i < (int)(sizeof sizes / sizeof *sizes); old = sizes[i++]) {
        block = realloc(block, sizes[i]);
        CHECK(holds(block, (char)i, old < sizes[i] ? old : sizes[i]));
        CHECK(is_in_heap(block) == (is_on && sizes[i] >= 64 * KIB));
        memset(block, i + 1, sizes[i]);
    }
    volatile size_t too_many = SIZE_MAX / 2;
    char *volatile kept = block;
    CHECK(!realloc(kept, too_many) && holds(block, 10, old));
    free(block);
}

static void committing(void) {
    size_t before = resident_bytes();
    char *blocks[3] = {malloc(1024 * MIB), calloc(1024, MIB)};
    MPI_Alloc_mem(1024 * MIB, MPI_INFO_NULL, &blocks[2]);
    for (int i = 0; i < 3; i++) blocks[i][i * MIB] = 1;
    MPI_Allreduce(MPI_IN_PLACE, blocks[2] + 2 * MIB, 64 * KIB, MPI_BYTE, MPI_BOR, MPI_COMM_WORLD);
    CHECK(resident_bytes() < before + 32 * MIB);
    free(blocks[0]), free(blocks[1]), MPI_Free_mem(blocks[2]);
}

/* MPI takes this block from malloc itself, and must be the one to free it. */
static void allocating_through_mpi(void) {
    MPI_Info info;
    char *block;
    MPI_Info_create(&info);
    MPI_Info_set(info, "mpi_minimum_memory_alignment", "4096");
    MPI_Alloc_mem(MIB, info, &block);
    memset(block, 1, MIB);
    CHECK(MPI_Free_mem(block) == MPI_SUCCESS);
    MPI_Info_free(&info);
}

/* Forks a child, which checks `block` after the parent has overwritten it, and overwrites it in turn. */
static void check_snapshot(char *block, size_t bytes, char value, int generations) {
    int go[2], status;
    CHECK(pipe(go) == 0);
    pid_t child = fork();
    if (child == 0) {
        CHECK(read(go[0], &status, 1) == 1 && holds(block, value, bytes));
        memset(block, 99, bytes);
        if (generations > 1) check_snapshot(block, bytes, 99, generations - 1);
        char *own = calloc(1, bytes);
        CHECK(holds(own, 0, bytes));
        memset(own, 98, bytes);
        if (generations > 1) check_snapshot(own, bytes, 98, generations - 1);
        free(own);
        _exit(0);
    }
    memset(block, value + 1, bytes);
    CHECK(write(go[1], "", 1) == 1 && waitpid(child, &status, 0) == child && status == 0);
    CHECK(holds(block, value + 1, bytes));
    close(go[0]), close(go[1]);
}

static atomic_int is_done;

static void *churn(void *seed) {
    unsigned state = (unsigned)(uintptr_t)seed;
    char *blocks[8] = {0};
    size_t bytes[8] = {0};
    for (int turn = 0; turn < 300 || !is_done; turn++, usleep(turn < 300 ? 0 : 200)) {
        int i = rand_r(&state) % 8;
        size_t next = 1 + (size_t)rand_r(&state) % (400 * KIB);
        CHECK(holds(blocks[i], (char)bytes[i], bytes[i]));
        if (turn % 2) free(blocks[i]), blocks[i] = NULL;
        blocks[i] = memset(realloc(blocks[i], next), (char)next, next), bytes[i] = next;
    }
    for (int i = 0; i < 8; i++) free(blocks[i]);
    return NULL;
}

/* Other threads allocate meanwhile, and one block has a page that cannot be read. */
static void forking(void) {
    pthread_t threads[2];
    for (uintptr_t i = 0; i < 2; i++) pthread_create(&threads[i], NULL, churn, (void *)i);
    char *block = calloc(3, MIB), *guarded = memset(valloc(MIB), 1, MIB), *from_mpi;
    CHECK(mprotect(guarded, (size_t)getpagesize(), PROT_NONE) == 0);
    for (char value = 0; value < 3; value++) check_snapshot(block, 3 * MIB, value, 2);
    MPI_Alloc_mem(8 * KIB, MPI_INFO_NULL, &from_mpi);
    check_snapshot(memset(from_mpi, 5, 8 * KIB), 8 * KIB, 5, 1);

    int status;
    pid_t child = fork();
    if (child == 0) {
        block = realloc(block, 50 * MIB);
        CHECK(holds(block, 3, 3 * MIB));
        free(block);
        _exit(0);
    }
    CHECK(waitpid(child, &status, 0) == child && status == 0 && holds(block, 3, 3 * MIB));
    CHECK(mprotect(guarded, (size_t)getpagesize(), PROT_READ | PROT_WRITE) == 0);
    free(block), free(guarded), MPI_Free_mem(from_mpi);
    is_done = 1;
    for (int i = 0; i < 2; i++) pthread_join(threads[i], NULL);
}

/* Sums `count` numbers out of place, and then gathers in place. */
static void check_collectives(int *input, int count, int first) {
    int *output = malloc(sizeof(int) * (size_t)count), each = count / size;
    MPI_Request request;
    for (int i = 0; i < count; i++) input[i] = first + rank + i;
    MPI_Iallreduce(input, output, count, MPI_INT, MPI_SUM, MPI_COMM_WORLD, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    for (int i = 0; i < count; i++) CHECK(output[i] == size * (first + i) + size * (size - 1) / 2);
    MPI_Allgather(MPI_IN_PLACE, 0, MPI_INT, input, each, MPI_INT, MPI_COMM_WORLD);
    for (int i = 0; i < each * size; i++) CHECK(input[i] == first + i / each + i);
    free(output);
}

/* Blocks are reused, joined and given back between the calls, and the agent must see each time what is there now. */
static void communicating(void) {
    static const int counts[] = {1 << 20, 1 << 20, 20000, 3 << 20, 1 << 18, 3 << 20, 1 << 20};
    for (int i = 0; i < (int)(sizeof counts / sizeof *counts); i++) {
        int *input = malloc(sizeof(int) * (size_t)counts[i]);
        check_collectives(input + counts[i] / 2, counts[i] / 4, i);
        check_collectives(input, counts[i], 100 * i);
        free(input);
    }
}

int main(int count, char **words) {
    is_on = count > 1 && !strcmp(words[1], "on");
    int *early = malloc(MIB), level;
    CHECK(is_in_heap(early) == is_on);
    MPI_Init_thread(&count, &words, MPI_THREAD_FUNNELED, &level);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    check_collectives(early, MIB / sizeof(int), 7);
    sizes_and_alignments(), resizing(), committing(), allocating_through_mpi(), forking(), communicating();
    MPI_Finalize();
    CHECK(early[0] == 7);
    free(early);
    if (rank == 0) puts("passed");
    return 0;
}
