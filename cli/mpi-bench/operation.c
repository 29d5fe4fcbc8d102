/* What each collective is given, how it is called, and what it must give back. */
#include "bench.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>

void *native(const char *name) {
    Dl_info library;
    void *found = NULL;
    if (dladdr(dlsym(RTLD_NEXT, "PMPI_Get_library_version"), &library))
        found = dlsym(dlopen(library.dli_fname, RTLD_LAZY), name);
    if (!found) fail("--bypass cannot find %s in a shared MPI library", name);
    return found;
}

enum { INPUT, OUTPUT };

static bool is_whole(enum collective c) {
    return c == ALLREDUCE || c == BCAST || c == REDUCE || c == SCAN || c == EXSCAN;
}

/* Blocks that are in turn half as long again, and half as long, as an equal share. */
static int uneven(int block, int index) {
    if (index % 2 == 1) return block - block / 2;
    return index + 1 == ranks ? block : block + block / 2;
}

/* The elements that go from one rank to another. */
static int block_between(const struct operation *o, int from, int to) {
    switch (o->collective) {
    case ALLGATHERV: case GATHERV: return uneven(o->block, from);
    case REDUCE_SCATTERV: case SCATTERV: return uneven(o->block, to);
    case ALLTOALLV: return uneven(o->block, (from + to) % ranks);
    default: return o->block;
    }
}

/* Where this rank's block starts, in an input that has one for each rank. */
static int start_in(const struct operation *o, int from) {
    int start = 0;
    for (int to = 0; to < rank; to++) start += block_between(o, from, to);
    return start;
}

/* A whole number so small that sums are exact in any order. */
static inline int element(uint32_t seed, int from, int index, uint32_t limit) {
    uint32_t bits = ((uint32_t)index + seed) * 0x9e3779b1u ^ ((uint32_t)from + 1) * 0x85ebca6bu;
    bits = (bits ^ bits >> 15) * 0xc2b2ae35u;
    return (int)((uint64_t)bits * (2 * limit + 1) >> 32) - (int)limit;
}

static uint32_t element_limit(void) { return (1u << 24) / (uint32_t)ranks; }

static void set_lengths(struct operation *o) {
    int own_input = o->counts[INPUT][rank], own_output = o->counts[OUTPUT][rank];
    int all = o->longest, at_root = rank == 0 ? all : 0, input = 0, output = 0;
    switch (o->collective) {
    case ALLREDUCE: case SCAN: case EXSCAN: case ALLTOALL: case ALLTOALLV: input = output = all; break;
    case BCAST: input = at_root, output = all - at_root; break;
    case REDUCE: case GATHER: case GATHERV: input = own_input, output = at_root; break;
    case ALLGATHER: case ALLGATHERV: input = own_input, output = all; break;
    case REDUCE_SCATTER: case REDUCE_SCATTERV: input = all, output = own_output; break;
    case SCATTER: case SCATTERV: input = at_root, output = own_output; break;
    default: break;
    }
    o->lengths[INPUT] = input, o->lengths[OUTPUT] = output;
}

struct operation operation_new(enum collective collective, uint64_t bytes) {
    /* New data for each case, so that nothing left over from the last can pass as a result. */
    static uint32_t cases;
    struct operation o = {.collective = collective, .seed = ++cases * 0x27d4eb2fu, .poison = 0xa5};
    uint64_t blocks = is_whole(collective) ? 1 : (uint64_t)ranks, unit = blocks * sizeof(float);
    uint64_t block = collective == BARRIER ? 0 : bytes / unit + (bytes % unit != 0);
    if (block > INT_MAX / blocks) fail("%ju bytes are more than MPI's counts can hold", (uintmax_t)bytes);
    o.block = (int)block, o.longest = (int)(block * blocks);

    for (int side = INPUT; side <= OUTPUT; side++) {
        o.counts[side] = allocate((size_t)ranks, sizeof(int));
        o.offsets[side] = allocate((size_t)ranks, sizeof(int));
        for (int peer = 0; peer < ranks; peer++) {
            o.counts[side][peer] = side == INPUT ? block_between(&o, rank, peer) : block_between(&o, peer, rank);
            if (peer > 0 && blocks > 1) o.offsets[side][peer] = o.offsets[side][peer - 1] + o.counts[side][peer - 1];
        }
    }
    set_lengths(&o);
    for (int side = INPUT; side <= OUTPUT; side++) {
        size_t length = o.lengths[side] > 0 ? (size_t)o.lengths[side] : 1;
        if (options.alloc_mem) CALL(Alloc_mem)((MPI_Aint)(length * sizeof(float)), MPI_INFO_NULL, &o.memory[side]);
        else o.memory[side] = allocate(length, sizeof(float));
    }
    uint32_t limit = element_limit();
    for (int i = 0; i < o.lengths[INPUT]; i++) o.memory[INPUT][i] = (float)element(o.seed, rank, i, limit);
    return o;
}

void operation_free(struct operation *o) {
    for (int side = INPUT; side <= OUTPUT; side++) {
        if (options.alloc_mem) CALL(Free_mem)(o->memory[side]);
        else free(o->memory[side]);
        free(o->counts[side]);
        free(o->offsets[side]);
    }
}

#define POST(blocking_name, nonblocking_name, ...) \
    (options.blocking ? CALL(blocking_name)(__VA_ARGS__) : CALL(nonblocking_name)(__VA_ARGS__, &o->request))

void operation_post(struct operation *o) {
    float *in = o->memory[INPUT], *out = o->memory[OUTPUT];
    int *sent = o->counts[INPUT], *sent_at = o->offsets[INPUT];
    int *got = o->counts[OUTPUT], *got_at = o->offsets[OUTPUT], n = o->block;
    MPI_Datatype f32 = MPI_FLOAT;
    MPI_Comm all = MPI_COMM_WORLD;
    switch (o->collective) {
    case ALLREDUCE: POST(Allreduce, Iallreduce, in, out, n, f32, MPI_SUM, all); break;
    case BCAST: POST(Bcast, Ibcast, rank == 0 ? in : out, n, f32, 0, all); break;
    case REDUCE: POST(Reduce, Ireduce, in, out, n, f32, MPI_SUM, 0, all); break;
    case ALLGATHER: POST(Allgather, Iallgather, in, n, f32, out, n, f32, all); break;
    case ALLGATHERV: POST(Allgatherv, Iallgatherv, in, sent[rank], f32, out, got, got_at, f32, all); break;
    case REDUCE_SCATTER: POST(Reduce_scatter_block, Ireduce_scatter_block, in, out, n, f32, MPI_SUM, all); break;
    case REDUCE_SCATTERV: POST(Reduce_scatter, Ireduce_scatter, in, out, sent, f32, MPI_SUM, all); break;
    case ALLTOALL: POST(Alltoall, Ialltoall, in, n, f32, out, n, f32, all); break;
    case ALLTOALLV: POST(Alltoallv, Ialltoallv, in, sent, sent_at, f32, out, got, got_at, f32, all); break;
    case GATHER: POST(Gather, Igather, in, n, f32, out, n, f32, 0, all); break;
    case GATHERV: POST(Gatherv, Igatherv, in, sent[rank], f32, out, got, got_at, f32, 0, all); break;
    case SCATTER: POST(Scatter, Iscatter, in, n, f32, out, n, f32, 0, all); break;
    case SCATTERV: POST(Scatterv, Iscatterv, in, sent, sent_at, f32, out, got[rank], f32, 0, all); break;
    case SCAN: POST(Scan, Iscan, in, out, n, f32, MPI_SUM, all); break;
    case EXSCAN: POST(Exscan, Iexscan, in, out, n, f32, MPI_SUM, all); break;
    default: POST(Barrier, Ibarrier, all); break;
    }
}

void operation_wait(struct operation *o) {
    if (!options.blocking) CALL(Wait)(&o->request, MPI_STATUS_IGNORE);
}

void operation_poison(struct operation *o) {
    o->poison = (unsigned char)~o->poison;
    memset(o->memory[OUTPUT], o->poison, (size_t)o->lengths[OUTPUT] * sizeof(float));
}

/* Checks `count` elements of the output from `at` on: the sum over ranks `first` to `last` of their inputs
 * from `start` on. */
static int first_wrong(const struct operation *o, int at, int count, int first, int last, int start) {
    uint32_t limit = element_limit();
    for (int i = 0; i < count; i++) {
        int sum = 0;
        for (int from = first; from <= last; from++) sum += element(o->seed, from, start + i, limit);
        if (o->memory[OUTPUT][at + i] != (float)sum) return at + i;
    }
    return -1;
}

int operation_verify(const struct operation *o) {
    int length = o->lengths[OUTPUT], wrong = -1;
    switch (o->collective) {
    case ALLREDUCE: case REDUCE: return first_wrong(o, 0, length, 0, ranks - 1, 0);
    case BCAST: return first_wrong(o, 0, length, 0, 0, 0);
    case SCAN: return first_wrong(o, 0, length, 0, rank, 0);
    case EXSCAN: return first_wrong(o, 0, rank == 0 ? 0 : length, 0, rank - 1, 0);
    case REDUCE_SCATTER: case REDUCE_SCATTERV: return first_wrong(o, 0, length, 0, ranks - 1, start_in(o, 0));
    case SCATTER: case SCATTERV: return first_wrong(o, 0, length, 0, 0, start_in(o, 0));
    default:
        for (int from = 0; from < ranks && length > 0 && wrong < 0; from++) {
            int start = o->collective == ALLTOALL || o->collective == ALLTOALLV ? start_in(o, from) : 0;
            wrong = first_wrong(o, o->offsets[OUTPUT][from], o->counts[OUTPUT][from], from, from, start);
        }
        return wrong;
    }
}

double operation_bus_factor(const struct operation *o) {
    double others = (double)(ranks - 1) / ranks;
    switch (o->collective) {
    case ALLREDUCE: return 2 * others;
    case ALLGATHER: case ALLGATHERV: case REDUCE_SCATTER: case REDUCE_SCATTERV: case ALLTOALL: case ALLTOALLV:
        return others;
    default: return 1;
    }
}
