/* Every collective in every form and at every size, on malloc memory, through the layer and past it in alternating
 * batches. Rank 0 prints a line for each point: the collective, the form, the bytes, and the medians of the time past the
 * layer, of the ratio of the two times, and of their difference. Times are in nanoseconds. The arguments name the
 * collectives to measure, which are all by default. GRID_SPARE_CORE says that the agents have a core of their own. It
 * then measures only large non-blocking calls, with and without work between post and wait. */
#include "timing.h"

#include <string.h>
#include <sys/resource.h>
#include <time.h>

/* Where the pages of a buffer happen to lie changes its speed, so a point has several rounds on new buffers. */
enum { ROUNDS = 5, BATCHES = 7, LEARNING_BATCHES = 8, MOST_BYTES = 64 << 20, MOST_RANKS = 64 };
enum form { BLOCKING, NONBLOCKING, PERSISTENT, WITH_WORK, WITHOUT_WORK };
static const char *const form_names[] = {"blocking", "nonblocking", "persistent", "with work", "without work"};

#define WORLD MPI_COMM_WORLD
#define DOUBLE MPI_DOUBLE
#if defined(OPEN_MPI) && OMPI_MAJOR_VERSION == 4
#define NATIVE_INIT(name) ((__typeof__(&INIT(name)))native("PMPIX_" #name "_init"))
#else
#define NATIVE_INIT(name) NATIVE(name##_init)
#endif

static double *in, *out;
/* The elements of the whole vector and of one rank's block, and the blocks as arrays. */
static int whole, block, counts[MOST_RANKS], offsets[MOST_RANKS];

/* Defines a function that makes one call. For the persistent form that is the call that makes the request. */
#define COLLECTIVE(name, immediate, ...)                                                                        \
    static void call_##name(int through, enum form form, MPI_Request *request) {                               \
        if (form == BLOCKING) CALL(name)(__VA_ARGS__);                                                          \
        else if (form != PERSISTENT) CALL(immediate)(__VA_ARGS__, request);                                     \
        else (through ? INIT(name) : NATIVE_INIT(name))(__VA_ARGS__, MPI_INFO_NULL, request);                   \
    }
COLLECTIVE(Barrier, Ibarrier, WORLD)
COLLECTIVE(Allreduce, Iallreduce, in, out, whole, DOUBLE, MPI_SUM, WORLD)
COLLECTIVE(Bcast, Ibcast, out, whole, DOUBLE, 0, WORLD)
COLLECTIVE(Reduce, Ireduce, in, out, whole, DOUBLE, MPI_SUM, 0, WORLD)
COLLECTIVE(Scan, Iscan, in, out, whole, DOUBLE, MPI_SUM, WORLD)
COLLECTIVE(Exscan, Iexscan, in, out, whole, DOUBLE, MPI_SUM, WORLD)
COLLECTIVE(Reduce_scatter_block, Ireduce_scatter_block, in, out, block, DOUBLE, MPI_SUM, WORLD)
COLLECTIVE(Reduce_scatter, Ireduce_scatter, in, out, counts, DOUBLE, MPI_SUM, WORLD)
COLLECTIVE(Gather, Igather, in, block, DOUBLE, out, block, DOUBLE, 0, WORLD)
COLLECTIVE(Gatherv, Igatherv, in, block, DOUBLE, out, counts, offsets, DOUBLE, 0, WORLD)
COLLECTIVE(Scatter, Iscatter, in, block, DOUBLE, out, block, DOUBLE, 0, WORLD)
COLLECTIVE(Scatterv, Iscatterv, in, counts, offsets, DOUBLE, out, block, DOUBLE, 0, WORLD)
COLLECTIVE(Allgather, Iallgather, in, block, DOUBLE, out, block, DOUBLE, WORLD)
COLLECTIVE(Allgatherv, Iallgatherv, in, block, DOUBLE, out, counts, offsets, DOUBLE, WORLD)
COLLECTIVE(Alltoall, Ialltoall, in, block, DOUBLE, out, block, DOUBLE, WORLD)
COLLECTIVE(Alltoallv, Ialltoallv, in, counts, offsets, DOUBLE, out, counts, offsets, DOUBLE, WORLD)

typedef void call_fn(int through, enum form form, MPI_Request *request);
#define ENTRY(name) {#name, call_##name}
static const struct {
    const char *name;
    call_fn *call;
} collectives[] = {
    ENTRY(Barrier), ENTRY(Allreduce), ENTRY(Bcast), ENTRY(Reduce), ENTRY(Scan), ENTRY(Exscan),
    ENTRY(Reduce_scatter_block), ENTRY(Reduce_scatter), ENTRY(Gather), ENTRY(Gatherv), ENTRY(Scatter), ENTRY(Scatterv),
    ENTRY(Allgather), ENTRY(Allgatherv), ENTRY(Alltoall), ENTRY(Alltoallv),
};

/* The buffers of the calls that go past the layer, and of those that go through it. Each round has new ones, because the
 * layer gives huge pages to memory that it uses again, which a program on plain MPI would not have. */
static double *inputs[2], *outputs[2];

/* The C library's own malloc, which is the one that a program on plain MPI has. The heap does not replace it. */
void *__libc_malloc(size_t bytes);

static void work(long turns) {
    double value = 1;
    while (turns--) value = value * 0.999 + 0.5;
    volatile double kept = value;
    (void)kept;
}

/* All ranks are on one machine, so they have the same clock. */
static double nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e9 + now.tv_nsec;
}

/* The nanoseconds of one step, from the first rank's start to the last rank's end. Ranks that share a core may run one after
 * the other, so no rank's own time would cover that. */
static double batch(call_fn *call, int through, enum form form, MPI_Request *request, int steps, long turns) {
    in = inputs[through], out = outputs[through];
    /* This barrier goes through the layer, whose ranks may agree in it on what they have seen of the earlier calls. */
    MPI_Barrier(WORLD);
    NATIVE(Barrier)(WORLD);
    double times[2] = {-nanoseconds()};
    for (int step = 0; step < steps; step++) {
        if (form == PERSISTENT) CALL(Start)(request);
        else call(through, form, request);
        if (form == WITH_WORK) work(turns);
        if (form != BLOCKING) CALL(Wait)(request, MPI_STATUS_IGNORE);
    }
    times[1] = nanoseconds();
    NATIVE(Allreduce)(MPI_IN_PLACE, times, 2, DOUBLE, MPI_MAX, WORLD);
    return (times[0] + times[1]) / steps;
}

static void call_nothing(int through, enum form form, MPI_Request *request) {
    (void)through, (void)form;
    *request = MPI_REQUEST_NULL;
}

/* How much work takes as long as MPI's own non-blocking call, while all ranks do it. Both times are medians, because the
 * first call on new buffers is slow. */
static long turns_like(call_fn *call) {
    enum { SAMPLES = 3, TURNS = 1 << 18 };
    MPI_Request request;
    double calls[SAMPLES], works[SAMPLES];
    for (int i = 0; i < SAMPLES; i++) {
        calls[i] = batch(call, 0, NONBLOCKING, &request, 2, 0);
        works[i] = batch(call_nothing, 0, WITH_WORK, &request, 1, TURNS);
    }
    return (long)(TURNS * median(calls, SAMPLES) / median(works, SAMPLES));
}

/* Writes one entry of each array for each pair of batches. */
static void round_of(call_fn *call, enum form form, int bytes, int rank, int is_first, double *plain, double *ratios,
                     double *differences) {
    MPI_Request requests[2];
    double times[2];
    /* The kernel hands out the pages that the last round has freed, so the two sides take turns to allocate first. */
    static int first;
    first = !first;
    for (int turn = 0, through = first; turn < 2; turn++, through = !through) {
        void *(*allocate)(size_t) = through ? malloc : __libc_malloc;
        in = inputs[through] = allocate(MOST_BYTES), out = outputs[through] = allocate(MOST_BYTES);
        for (int i = 0; i < whole; i++) in[i] = out[i] = rank + 1;
    }
    long turns = form == WITH_WORK ? turns_like(call) : 0;
    for (int through = 0; through < 2; through++) {
        in = inputs[through], out = outputs[through];
        if (form == PERSISTENT) call(through, form, requests + through);
        times[through] = batch(call, through, form, requests + through, bytes < 1 << 20 ? 8 : 1, turns);
    }
    /* Beside a spare core, the layer first has to see how calls of this size are used. */
    for (int i = 0; is_first && form >= WITH_WORK && i < LEARNING_BATCHES; i++) batch(call, 1, form, requests + 1, 1, turns);
    /* A batch lasts about 1 ms. */
    int steps = 1 + (int)(1e6 / (times[0] + 1000));
    for (int i = 0; i < BATCHES; i++) {
        for (int turn = 0, through = i % 2; turn < 2; turn++, through = !through) {
            /* The other side's batch has emptied the caches, and only one of the two sides follows a batch of its own. */
            if (bytes < MOST_BYTES) batch(call, through, form, requests + through, 1, turns);
            times[through] = batch(call, through, form, requests + through, steps, turns);
        }
        plain[i] = times[0], ratios[i] = times[1] / times[0], differences[i] = times[1] - times[0];
    }
    for (int through = 0; through < 2 && form == PERSISTENT; through++) CALL(Request_free)(requests + through);
    for (int through = 0; through < 2; through++) free(inputs[through]), free(outputs[through]);
}

static void measure(const char *name, call_fn *call, enum form form, int bytes, int rank) {
    double plain[ROUNDS * BATCHES], ratios[ROUNDS * BATCHES], differences[ROUNDS * BATCHES];
    /* The largest buffers have so many pages that one round is enough. */
    int count = bytes == MOST_BYTES ? BATCHES : ROUNDS * BATCHES;
    for (int at = 0; at < count; at += BATCHES)
        round_of(call, form, bytes, rank, at == 0, plain + at, ratios + at, differences + at);
    if (rank == 0)
        printf("%s\t%s\t%d\t%.0f\t%.3f\t%.0f\n", name, form_names[form], bytes, median(plain, count),
               median(ratios, count), median(differences, count));
}

int main(int count, char **words) {
    static const int sizes[] = {8, 1 << 10, 32 << 10, 256 << 10, 1 << 20, 8 << 20, MOST_BYTES};
    int rank, size, has_spare_core = getenv("GRID_SPARE_CORE") != NULL;
    MPI_Init(&count, &words);
    MPI_Comm_rank(WORLD, &rank), MPI_Comm_size(WORLD, &size);
    if (size > MOST_RANKS) MPI_Abort(WORLD, 2);
    /* Open MPI 4's own Ireduce recurses once for each segment, which at 64 MiB can overflow the usual stack. */
    struct rlimit stack;
    getrlimit(RLIMIT_STACK, &stack);
    if (stack.rlim_cur < 100 << 20) stack.rlim_cur = 100 << 20;
    setrlimit(RLIMIT_STACK, &stack);
    for (size_t c = 0; c < sizeof collectives / sizeof *collectives; c++) {
        int is_wanted = count == 1, has_data = collectives[c].call != call_Barrier;
        for (int word = 1; word < count; word++) is_wanted |= !strcasecmp(words[word], collectives[c].name);
        for (enum form form = BLOCKING; is_wanted && form <= WITHOUT_WORK; form++) {
            for (size_t s = 0; s < (has_data ? sizeof sizes / sizeof *sizes : 1); s++) {
                whole = sizes[s] / (int)sizeof(double), block = whole < size ? 1 : whole / size;
                for (int other = 0; other < size; other++) counts[other] = block, offsets[other] = other * block;
                if (has_spare_core ? form >= WITH_WORK && sizes[s] >= 1 << 20 : form < WITH_WORK)
                    measure(collectives[c].name, collectives[c].call, form, sizes[s], rank);
            }
        }
    }
    return MPI_Finalize();
}
