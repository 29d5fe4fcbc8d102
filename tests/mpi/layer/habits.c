/* Calls whose way depends on what the ranks have seen of earlier calls, and have agreed in a blocking one. */
#include "test.h"

#define WORLD MPI_COMM_WORLD

/* An alltoallv in which only rank 1 sends much, and only to rank 0. No other rank can tell how large the call is. */
struct exchange {
    int sent[MOST_RANKS], received[MOST_RANKS], offsets[MOST_RANKS];
    unsigned char mark, *in, *out;
    MPI_Request request;
};

static void prepare(struct exchange *exchange, int bytes) {
    static unsigned char mark;
    *exchange = (struct exchange){.mark = ++mark, .in = malloc((size_t)size * bytes), .out = calloc(size, bytes)};
    for (int other = 0; other < size; other++) {
        exchange->sent[other] = rank == 1 && other == 0 ? bytes : 1;
        exchange->received[other] = rank == 0 && other == 1 ? bytes : 1;
        exchange->offsets[other] = other * bytes;
        memset(exchange->in + other * bytes, mark + rank * MOST_RANKS + other, exchange->sent[other]);
    }
}

#define ARGUMENTS(e) (e)->in, (e)->sent, (e)->offsets, MPI_BYTE, (e)->out, (e)->received, (e)->offsets, MPI_BYTE, WORLD

static void post(struct exchange *exchange, int bytes) {
    prepare(exchange, bytes);
    MPI_Ialltoallv(ARGUMENTS(exchange), &exchange->request);
}

static void finish(struct exchange *exchange) {
    MPI_Wait(&exchange->request, MPI_STATUS_IGNORE);
    for (int other = 0; other < size; other++) {
        unsigned char *block = exchange->out + exchange->offsets[other];
        CHECK(block[0] == (unsigned char)(exchange->mark + other * MOST_RANKS + rank));
        CHECK(!memcmp(block, block + 1, exchange->received[other] - 1));
    }
    free(exchange->in), free(exchange->out);
}

static void exchange_once(int bytes, int work_microseconds) {
    struct exchange exchange;
    post(&exchange, bytes);
    if (work_microseconds) usleep(work_microseconds);
    finish(&exchange);
}

static void exchange_persistently(int bytes) {
    struct exchange exchange;
    prepare(&exchange, bytes);
    INIT(Alltoallv)(ARGUMENTS(&exchange), MPI_INFO_NULL, &exchange.request);
    MPI_Start(&exchange.request), finish(&exchange), MPI_Request_free(&exchange.request);
}

/* The rule is "alltoallv from 64K", so only sizes count. The first reviews are one and two blocking calls apart. */
void test_usual_size(void) {
    int value = 0;
    MPI_Request request;
    /* A call that MPI refuses on one rank must not make a review due on that rank. */
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    if (rank == 0) CHECK(PASSED(MPI_Ialltoallv(&value, NULL, NULL, MPI_DATATYPE_NULL, &value, NULL, NULL, MPI_DATATYPE_NULL, WORLD, &request)));
    PASSED(MPI_Barrier(WORLD));

    PASSED(exchange_once(1 << 17, 0));
    /* A broadcast need not wait for every rank, so it holds no review. */
    PASSED(MPI_Bcast(&value, 1, MPI_INT, 0, WORLD)), PASSED(exchange_once(1 << 17, 0));
    PASSED(MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_INT, MPI_SUM, WORLD));
    OFFLOADED(exchange_once(8, 0)), PASSED(MPI_Barrier(WORLD));
    OFFLOADED(exchange_once(8, 0)), PASSED(MPI_Barrier(WORLD));
    PASSED(exchange_once(1 << 17, 0));

    OFFLOADED(exchange_persistently(1 << 17)), PASSED(exchange_persistently(1 << 15));
}

/* With the same rule and a timeout, rank 0 alone makes some offloaded calls, which fail. MPI's own calls must still match. */
void test_reviews_after_a_failure(void) {
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    PASSED(exchange_once(1 << 17, 0)), PASSED(MPI_Barrier(WORLD));
    for (int i = 0; i < 5 && rank == 0; i++) {
        struct exchange exchange;
        prepare(&exchange, 1 << 17);
        CHECK(OFFLOADED(MPI_Ialltoallv(ARGUMENTS(&exchange), &exchange.request)) || MPI_Wait(&exchange.request, MPI_STATUS_IGNORE));
        free(exchange.in), free(exchange.out);
    }
    for (int i = 0; i < 20; i++) {
        int total = i + rank;
        CHECK(!PASSED(MPI_Allreduce(MPI_IN_PLACE, &total, 1, MPI_INT, MPI_SUM, WORLD)) && total == sum_from(i, WORLD));
    }
}

/* The remaining cases have the default rules, and two agents with a core of their own. */
void test_overlap(void) {
    enum { BYTES = 2 << 20, WORK_MICROSECONDS = 200000 };
    PASSED(exchange_once(BYTES, WORK_MICROSECONDS)), PASSED(exchange_once(BYTES, WORK_MICROSECONDS));
    PASSED(MPI_Barrier(WORLD));
    OFFLOADED(exchange_once(BYTES, WORK_MICROSECONDS));
}

/* A rank that is preempted between post and wait seems to work, so the caller allows a few of these calls to be offloaded. */
void test_no_overlap(void) {
    for (int step = 0; step < 12; step++) {
        struct exchange first, second;
        /* Waiting for the first call is no work that overlaps the second. */
        prepare(&first, 16 << 20), prepare(&second, 16 << 20);
        MPI_Ialltoallv(ARGUMENTS(&first), &first.request), MPI_Ialltoallv(ARGUMENTS(&second), &second.request);
        MPI_Wait(&first.request, MPI_STATUS_IGNORE), MPI_Wait(&second.request, MPI_STATUS_IGNORE);
        finish(&first), finish(&second), MPI_Barrier(WORLD);
    }
}

/* The sizes and the amounts of work keep changing. Each rank works and waits at times of its own, and has other calls in
 * flight when a review changes the way. */
void test_changing_habits(void) {
    enum { STEPS = 120, IN_FLIGHT = 3 };
    struct exchange exchanges[IN_FLIGHT];
    int is_active[IN_FLIGHT] = {0};
    unsigned common_seed = 1, own_seed = 2 + rank;
    for (int step = 0; step < STEPS; step++) {
        int place = step % IN_FLIGHT, is_large = step / 40 != 1, works = step / 10 % 2 == 0, total = 1;
        if (is_active[place]) finish(exchanges + place);
        post(exchanges + place, is_large ? (4 << 20) + rand_r(&common_seed) % (4 << 20) : 1 + rand_r(&common_seed) % 100);
        is_active[place] = 1;
        if (works) usleep(rand_r(&own_seed) % 20000);
        int other = rand_r(&own_seed) % IN_FLIGHT;
        if (is_active[other]) finish(exchanges + other), is_active[other] = 0;
        if (rand_r(&common_seed) % 2) {
            MPI_Allreduce(MPI_IN_PLACE, &total, 1, MPI_INT, MPI_SUM, WORLD);
            CHECK(total == size);
        }
    }
    for (int place = 0; place < IN_FLIGHT; place++)
        if (is_active[place]) finish(exchanges + place);
}
