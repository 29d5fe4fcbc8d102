/* Every collective, in every form, leaves the same bytes as MPI's own: in its output, and around it. */
#include "test.h"

enum collective {
    ALLREDUCE, REDUCE, SCAN, EXSCAN, REDUCE_SCATTER_BLOCK, REDUCE_SCATTER, BARRIER, BCAST, GATHER, SCATTER,
    ALLGATHER, ALLTOALL, GATHERV, SCATTERV, ALLGATHERV, ALLTOALLV, ALLTOALLW, COLLECTIVES
};
enum form { REFERENCE, BLOCKING, IMMEDIATE, PERSISTENT };

/* Four ways to describe two ints: `count` of `type`, which take `bytes`. */
struct layout {
    MPI_Datatype type;
    int count, bytes;
};
static struct layout layouts[4];

struct call {
    enum collective collective;
    int in_place, pairs, root;
    struct layout send, receive;
};

/* The pairs that go between two ranks. Some are empty. */
static int between(const struct call *c, int a, int b) { return (a + b) % 3 * c->pairs; }

#define FORMS(name, immediate, ...)                                                                \
    switch (form) {                                                                                \
    case REFERENCE: return NATIVE(immediate)(__VA_ARGS__, request);                                \
    case BLOCKING: return MPI_##name(__VA_ARGS__);                                                 \
    case IMMEDIATE: return MPI_##immediate(__VA_ARGS__, request);                                  \
    default: return INIT(name)(__VA_ARGS__, MPI_INFO_NULL, request);                               \
    }
#define LARGE_FORMS(name, immediate, ...)                                                          \
    switch (form) {                                                                                \
    case BLOCKING: return MPI_##name##_c(__VA_ARGS__);                                             \
    case IMMEDIATE: return MPI_##immediate##_c(__VA_ARGS__, request);                              \
    default: return MPI_##name##_init_c(__VA_ARGS__, MPI_INFO_NULL, request);                      \
    }

/* Uneven blocks lie in reverse order, with gaps. The arrays are static because MPI may read them until the end. */
#define DEFINE_ISSUE(issue, CALL, Count, Offset)                                                   \
    static int issue(const struct call *c, enum form form, char *s, char *r, MPI_Request *request) { \
        static Count sns[MOST_RANKS], rns[MOST_RANKS];                                             \
        static Offset sds[MOST_RANKS], rds[MOST_RANKS];                                            \
        static MPI_Datatype sts[MOST_RANKS], rts[MOST_RANKS];                                      \
        MPI_Comm w = MPI_COMM_WORLD;                                                               \
        MPI_Datatype st = c->send.type, rt = c->receive.type;                                      \
        int all = c->collective >= ALLTOALLV, in_bytes = c->collective == ALLTOALLW, root = c->root; \
        for (int i = 0; i < size; i++) {                                                           \
            int pairs = between(c, i, all ? rank : 0), at = (size - 1 - i) * (2 * c->pairs + 1);   \
            sns[i] = pairs * c->send.count, sds[i] = at * (in_bytes ? c->send.bytes : c->send.count); \
            rns[i] = pairs * c->receive.count, rds[i] = at * (in_bytes ? c->receive.bytes : c->receive.count); \
            sts[i] = st, rts[i] = rt;                                                              \
        }                                                                                          \
        Count sn = c->pairs * c->send.count, rn = c->pairs * c->receive.count;                     \
        void *in = c->in_place ? MPI_IN_PLACE : s, *root_in = rank == root ? in : s;               \
        void *root_out = c->in_place && rank == root ? MPI_IN_PLACE : r;                           \
        switch (c->collective) {                                                                   \
        case ALLREDUCE: CALL(Allreduce, Iallreduce, in, r, rn, rt, MPI_SUM, w)                     \
        case REDUCE: CALL(Reduce, Ireduce, root_in, r, rn, rt, MPI_MAX, root, w)                   \
        case SCAN: CALL(Scan, Iscan, in, r, rn, rt, MPI_SUM, w)                                    \
        case EXSCAN: CALL(Exscan, Iexscan, in, r, rn, rt, MPI_BXOR, w)                             \
        case REDUCE_SCATTER_BLOCK: CALL(Reduce_scatter_block, Ireduce_scatter_block, in, r, rn, rt, MPI_SUM, w) \
        case REDUCE_SCATTER: CALL(Reduce_scatter, Ireduce_scatter, in, r, rns, rt, MPI_MIN, w)     \
        case BCAST: CALL(Bcast, Ibcast, r, rn, rt, root, w)                                        \
        case GATHER: CALL(Gather, Igather, root_in, sn, st, r, rn, rt, root, w)                    \
        case SCATTER: CALL(Scatter, Iscatter, s, sn, st, root_out, rn, rt, root, w)                \
        case ALLGATHER: CALL(Allgather, Iallgather, in, sn, st, r, rn, rt, w)                      \
        case ALLTOALL: CALL(Alltoall, Ialltoall, in, sn, st, r, rn, rt, w)                         \
        case GATHERV: CALL(Gatherv, Igatherv, root_in, sns[rank], st, r, rns, rds, rt, root, w)    \
        case SCATTERV: CALL(Scatterv, Iscatterv, s, sns, sds, st, root_out, rns[rank], rt, root, w) \
        case ALLGATHERV: CALL(Allgatherv, Iallgatherv, in, sns[rank], st, r, rns, rds, rt, w)      \
        case ALLTOALLV: CALL(Alltoallv, Ialltoallv, in, sns, sds, st, r, rns, rds, rt, w)          \
        case ALLTOALLW: CALL(Alltoallw, Ialltoallw, in, sns, sds, sts, r, rns, rds, rts, w)        \
        default: FORMS(Barrier, Ibarrier, w)                                                       \
        }                                                                                          \
    }

DEFINE_ISSUE(issue, FORMS, int, int)
#if MPI_VERSION >= 4
DEFINE_ISSUE(issue_large, LARGE_FORMS, MPI_Count, MPI_Aint)
#else
#define issue_large issue
#endif

static void fill(char *memory, size_t bytes, unsigned seed) {
    for (size_t i = 0; i < bytes / sizeof(int); i++)
        ((int *)memory)[i] = (int)(((unsigned)i + 1) * 2654435761u * (seed * 16 + (unsigned)rank * 2 + 1) >> 8);
}

/* The standard leaves parts of some buffers undefined. Returns how many bytes it does define. */
static size_t defined_bytes(const struct call *c, size_t bytes) {
    if (c->collective == EXSCAN && rank == 0) return 0;
    if (c->collective == REDUCE_SCATTER_BLOCK && c->in_place) return (size_t)c->pairs * 8;
    if (c->collective == REDUCE_SCATTER && c->in_place) return (size_t)between(c, rank, 0) * 8;
    return bytes;
}

static void compare(const struct call *c, int large) {
    size_t bytes = (size_t)size * (2 * (size_t)c->pairs + 1) * 16;
    char *send = malloc(bytes), *receive = malloc(bytes), *input = malloc(bytes), *expected = malloc(bytes);
    MPI_Request request;
    fill(input, bytes, 1), fill(send, bytes, 1), fill(expected, bytes, 2);
    CHECK(issue(c, REFERENCE, send, expected, &request) == MPI_SUCCESS);
    native_wait(&request);
    for (enum form form = BLOCKING; form <= PERSISTENT; form++) {
        snprintf(context, sizeof context, "Collective %d, form %d, large %d, in place %d, %d pairs, root %d.",
                 c->collective, form, large, c->in_place, c->pairs, c->root);
        /* A persistent request must read its input when it is started. */
        fill(send, bytes, form == PERSISTENT ? 3 : 1), fill(receive, bytes, 2);
        request = MPI_REQUEST_NULL;
        CHECK((large ? issue_large : issue)(c, form, send, receive, &request) == MPI_SUCCESS);
        for (int round = 0; round < (form == PERSISTENT ? 2 : 1); round++) {
            offloaded++;
            if (form == PERSISTENT) fill(send, bytes, 1), fill(receive, bytes, 2), MPI_Start(&request);
            CHECK(MPI_Wait(&request, MPI_STATUS_IGNORE) == MPI_SUCCESS);
            CHECK(!memcmp(receive, expected, defined_bytes(c, bytes)) && !memcmp(send, input, bytes));
        }
        if (form == PERSISTENT) MPI_Request_free(&request);
        CHECK(request == MPI_REQUEST_NULL);
    }
    free(send), free(receive), free(input), free(expected);
}

void test_collectives(void) {
    MPI_Datatype joined, spread, strided, swapped;
    MPI_Type_contiguous(2, MPI_INT, &joined);
    MPI_Type_vector(2, 1, 2, MPI_INT, &spread);
    MPI_Type_create_resized(spread, 0, 16, &strided);
    /* It has no gap, and still needs packing. */
    MPI_Type_create_indexed_block(2, 1, (int[]){1, 0}, MPI_INT, &swapped);
    MPI_Type_commit(&joined), MPI_Type_commit(&strided), MPI_Type_commit(&swapped);
    layouts[0] = (struct layout){MPI_INT, 2, 8}, layouts[1] = (struct layout){strided, 1, 16};
    layouts[2] = (struct layout){joined, 1, 8}, layouts[3] = (struct layout){swapped, 1, 8};

    /* Nothing, in the descriptor, copied by the library, and copied by the layer. */
    static const int pairs[] = {0, 1, 37, 2500};
    int turn = 0;
    for (enum collective collective = 0; collective < COLLECTIVES; collective++, turn++)
        for (int p = 0; p < LENGTH(pairs); p++)
            for (int in_place = 0; in_place < 2; in_place++, turn++) {
                struct call c = {collective, in_place, pairs[p], turn % size, layouts[0], layouts[0]};
                if (collective >= BCAST) c.send = layouts[(turn + rank) % 4], c.receive = layouts[(turn / 2 + 3 * rank) % 4];
                compare(&c, (p + in_place) % 2);
            }
    MPI_Type_free(&joined), MPI_Type_free(&spread), MPI_Type_free(&strided), MPI_Type_free(&swapped);
}
