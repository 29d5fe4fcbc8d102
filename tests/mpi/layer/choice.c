/* Which calls go to the agent, and which to MPI. */
#include "test.h"

#define WORLD MPI_COMM_WORLD

static void sum(size_t bytes, int blocks) {
    int count = (int)(bytes / sizeof(int)), *values = malloc(bytes);
    MPI_Request request = MPI_REQUEST_NULL;
    for (int i = 0; i < count; i++) values[i] = rank + i;
    if (blocks) MPI_Allreduce(MPI_IN_PLACE, values, count, MPI_INT, MPI_SUM, WORLD);
    else MPI_Iallreduce(MPI_IN_PLACE, values, count, MPI_INT, MPI_SUM, WORLD, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    for (int i = 0, first = sum_from(0, WORLD); i < count; i++) CHECK(values[i] == first + size * i);
    free(values);
}

/* Only rank 1 has anything to send, so a choice by a rank's own size would split the ranks. */
static void gather_unevenly(int blocks) {
    enum { BYTES = 2 << 20 };
    int counts[MOST_RANKS] = {0, BYTES}, offsets[MOST_RANKS] = {0};
    char *data = memset(malloc(2 * BYTES), rank, 2 * BYTES), *got = data + BYTES;
    MPI_Request request = MPI_REQUEST_NULL;
    if (blocks) MPI_Gatherv(data, counts[rank], MPI_CHAR, got, counts, offsets, MPI_CHAR, 0, WORLD);
    else MPI_Igatherv(data, counts[rank], MPI_CHAR, got, counts, offsets, MPI_CHAR, 0, WORLD, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(rank || (got[0] == 1 && got[BYTES - 1] == 1));
    free(data);
}

/* Two agents that have a core of their own. */
void test_defaults(void) {
    PASSED(sum(8, 0)), PASSED(sum(8, 1)), PASSED(MPI_Barrier(WORLD));
    PASSED(sum(256 << 10, 0)), OFFLOADED(sum(1 << 20, 0)), PASSED(sum(2 << 20, 1)), OFFLOADED(sum(32 << 20, 1));
    PASSED(gather_unevenly(0)), PASSED(gather_unevenly(1));
}

/* Agents that take the ranks' core get only the calls that they make faster without any overlap. */
void test_defaults_without_a_core(void) {
    PASSED(sum(1 << 20, 0)), PASSED(sum(8 << 20, 0)), OFFLOADED(sum(32 << 20, 1));
}

/* Three ranks on two agents, with the rules that `cargo xtask mpi rules` gives. */
void test_rules(void) {
    MPI_Comm pair;
    OFFLOADED(sum(8, 0)), PASSED(sum(8, 1)), OFFLOADED(sum(1 << 20, 1)), OFFLOADED(gather_unevenly(1));
    PASSED(MPI_Barrier(WORLD));
    /* Rank 0 shares its agent with exactly one of the others. */
    for (int other = 1; other < size; other++) {
        MPI_Comm_split(WORLD, rank == 0 || rank == other ? 0 : MPI_UNDEFINED, 0, &pair);
        if (pair != MPI_COMM_NULL) MPI_Barrier(pair), MPI_Comm_free(&pair);
    }
    offloaded++;
    passed++;
}

/* Rank 1 alone has been given a threshold, of 1 KiB. */
void test_threshold(void) {
    PASSED(sum(1020, 0)), OFFLOADED(sum(1024, 0)), PASSED(sum(1020, 1)), OFFLOADED(sum(1024, 1));
    /* The root and the others must come to the same size. */
    char all[MOST_RANKS * 1024] = {0}, own[1024] = {0};
    int enough = (1024 + size - 1) / size;
    for (int bytes = enough - 1; bytes <= enough; bytes++) {
        MPI_Gather(own, bytes, MPI_CHAR, all, bytes, MPI_CHAR, 1, WORLD);
        MPI_Scatter(all, bytes, MPI_CHAR, own, bytes, MPI_CHAR, 0, WORLD);
    }
    passed += 2;
    offloaded += 2;
}

static void keep_left(void *left, void *right, int *count, MPI_Datatype *type) {
    (void)type;
    memcpy(right, left, (size_t)*count * sizeof(int));
}

static int last_call(MPI_Comm comm, int key, void *value, void *state) {
    (void)comm, (void)key, (void)value, (void)state;
    OFFLOADED(sum(8, 0));
    return MPI_SUCCESS;
}

void test_fallback(void) {
    int value = rank + 5, got = 0, key;
    long double wide = rank;
    MPI_Op op;
    MPI_Comm half, inter;
    MPI_Request requests[2];
    MPI_Op_create(keep_left, 0, &op);
    PASSED(MPI_Iallreduce(&value, &got, 1, MPI_INT, op, WORLD, requests));
    OFFLOADED(MPI_Ibarrier(WORLD, requests + 1));
    PASSED(MPI_Allreduce(MPI_IN_PLACE, &wide, 1, MPI_LONG_DOUBLE, MPI_SUM, WORLD));
    MPI_Waitall(2, requests, (MPI_Status[2]){{0}});
    CHECK(got == 5 && wide == sum_from(0, WORLD));

    PASSED(MPI_Allreduce(&value, &got, 1, MPI_INT, MPI_SUM, MPI_COMM_SELF));
    CHECK(got == value);
    MPI_Comm_split(WORLD, rank > 0, 0, &half);
    MPI_Intercomm_create(half, 0, WORLD, !rank, 0, &inter);
    PASSED(MPI_Bcast(&value, 1, MPI_INT, rank ? 0 : MPI_ROOT, inter));
    CHECK(value == 5);
    MPI_Comm_free(&inter), MPI_Comm_free(&half), MPI_Op_free(&op);

    /* Libraries clean up from inside MPI_Finalize. */
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, last_call, &key, NULL);
    MPI_Comm_set_attr(MPI_COMM_SELF, key, NULL);
}

/* Library buffers are windows on a file in memory. */
static int is_library_buffer(void *start) {
    char line[512];
    int found = 0;
    FILE *maps = fopen("/proc/self/maps", "r");
    for (uintptr_t from, to; fgets(line, sizeof line, maps) && sscanf(line, "%lx-%lx", &from, &to) == 2;)
        if (from <= (uintptr_t)start && (uintptr_t)start < to) found = strstr(line, "memfd:outboard") != NULL;
    fclose(maps);
    return found;
}

void test_memory(void) {
    enum { COUNT = 1 << 18 };
    int *memory, *tiny;
    MPI_Alloc_mem(2 * COUNT * sizeof(int), MPI_INFO_NULL, &memory);
    MPI_Alloc_mem(sizeof(int), MPI_INFO_NULL, &tiny);
    CHECK(is_library_buffer(memory) && !is_library_buffer(tiny));
    for (int i = 0; i < COUNT; i++) memory[i] = rank + i;
    OFFLOADED(MPI_Allreduce(memory + 1, memory + COUNT, COUNT - 1, MPI_INT, MPI_SUM, WORLD));
    for (int i = 1, first = sum_from(0, WORLD); i < COUNT; i++) CHECK(memory[COUNT + i - 1] == first + size * i);

    /* MPI can use it too. */
    MPI_Sendrecv_replace(memory, COUNT, MPI_INT, (rank + 1) % size, 0, (rank + size - 1) % size, 0, WORLD, MPI_STATUS_IGNORE);
    CHECK(memory[COUNT - 1] == (rank + size - 1) % size + COUNT - 1);
    MPI_Free_mem(memory), MPI_Free_mem(tiny);
    int *again;
    MPI_Alloc_mem(2 * COUNT * sizeof(int), MPI_INFO_NULL, &again);
    CHECK(again == memory);
    MPI_Free_mem(again);

    /* Plain memory is copied, at any place within a page and into buffers that are used again, up to 8 MiB. */
    static const int lengths[] = {(16 << 10) + 1, 32 << 10, (32 << 10) - 1, (8 << 20) - 1, 8 << 20};
    unsigned char *plain = aligned_alloc(4096, (8 << 20) + 4096);
    for (int i = 0, offset = 2047; i < LENGTH(lengths); i++, offset = (offset + 1365) % 4095 + 1) {
        memset(plain, 1 << rank, (8 << 20) + 4096);
        OFFLOADED(MPI_Allreduce(MPI_IN_PLACE, plain + offset, lengths[i], MPI_BYTE, MPI_BOR, WORLD));
        for (int at = 0; at < lengths[i]; at++) CHECK(plain[offset + at] == (1 << size) - 1);
        CHECK(plain[offset - 1] == 1 << rank && plain[offset + lengths[i]] == 1 << rank);
    }
    free(plain);
}

/* A job without agents. */
void test_plain(void) {
    MPI_Comm comm;
    void *memory;
    MPI_Comm_dup(WORLD, &comm);
    MPI_Alloc_mem(1 << 20, MPI_INFO_NULL, &memory);
    PASSED(sum(1 << 20, 0)), PASSED(sum(1 << 20, 1)), PASSED(MPI_Barrier(comm));
    MPI_Free_mem(memory), MPI_Comm_free(&comm);
}

/* MPI's own file layer may make its collective calls through the layer, also from inside MPI's progress engine. */
static void write_beside_a_sum(int by_testing) {
    enum { COUNT = 5000 };
    static int written[COUNT], got[COUNT];
    int total = rank, done = 0;
    MPI_File file;
    MPI_Datatype every_nth;
    MPI_Request requests[2];
    for (int i = 0; i < COUNT; i++) written[i] = i * size + rank + by_testing;
    MPI_Type_create_resized(MPI_INT, 0, size * (MPI_Aint)sizeof(int), &every_nth), MPI_Type_commit(&every_nth);
    CHECK(!MPI_File_open(WORLD, "numbers", MPI_MODE_CREATE | MPI_MODE_RDWR, MPI_INFO_NULL, &file));
    MPI_File_set_view(file, rank * (MPI_Offset)sizeof(int), MPI_INT, every_nth, "native", MPI_INFO_NULL);
    CHECK(!MPI_File_iwrite_all(file, written, COUNT, MPI_INT, requests));
    /* The others reach the sum only once the write is complete, for which they need rank 0. */
    if (rank) MPI_Wait(requests, MPI_STATUS_IGNORE);
    MPI_Iallreduce(MPI_IN_PLACE, &total, 1, MPI_INT, MPI_SUM, WORLD, requests + 1);
    while (by_testing && !done) CHECK(!MPI_Testall(2, requests, &done, (MPI_Status[2]){{0}})), usleep(100);
    CHECK(done || !MPI_Waitall(2, requests, (MPI_Status[2]){{0}}));
    CHECK(total == sum_from(0, WORLD) && requests[0] == MPI_REQUEST_NULL && requests[1] == MPI_REQUEST_NULL);
    MPI_File_sync(file), MPI_Barrier(WORLD), MPI_File_sync(file);
    MPI_File_set_view(file, 0, MPI_INT, MPI_INT, "native", MPI_INFO_NULL);
    CHECK(!MPI_File_read_at_all(file, rank * COUNT, got, COUNT, MPI_INT, MPI_STATUS_IGNORE));
    for (int i = 0; i < COUNT; i++) CHECK(got[i] == rank * COUNT + i + by_testing);
    MPI_File_close(&file), MPI_Type_free(&every_nth);
}

void test_files(void) {
    write_beside_a_sum(0), write_beside_a_sum(1);
}
