/* Offloaded requests in the Wait and Test calls, beside MPI's own. */
#include "test.h"

#include <sched.h>

#define WORLD MPI_COMM_WORLD

enum way { WAIT, TEST, GET_STATUS, WAITALL, TESTALL, WAITANY, TESTANY, WAITSOME, TESTSOME, GET_ALL, GET_ANY, GET_SOME };
enum { SUM, RECEIVE, NOTHING, STARTED, SEND, IDLE, BCAST, REQUESTS };
#define LAST_WAY (MPI_VERSION * 10 + MPI_SUBVERSION >= 41 ? GET_SOME : TESTSOME)

/* One call. Lists the requests that it reports, and their statuses. -1 if it says that none is active. */
static int step(enum way way, int next, MPI_Request *r, int *indices, MPI_Status *statuses) {
    int flag = 1, found = 0;
    for (int i = 0; i < REQUESTS; i++) indices[i] = way <= GET_STATUS ? next : i;
    switch (way) {
    case WAIT: return MPI_Wait(r + next, statuses), 1;
    case TEST: return MPI_Test(r + next, &flag, statuses), flag;
    case GET_STATUS: return MPI_Request_get_status(r[next], &flag, statuses), flag;
    case WAITALL: return MPI_Waitall(REQUESTS, r, statuses), REQUESTS;
    case TESTALL: return MPI_Testall(REQUESTS, r, &flag, statuses), flag * REQUESTS;
    case WAITANY: MPI_Waitany(REQUESTS, r, indices, statuses); break;
    case TESTANY: MPI_Testany(REQUESTS, r, indices, &flag, statuses); break;
    case WAITSOME: MPI_Waitsome(REQUESTS, r, &found, indices, statuses); CHECK(found); break;
    case TESTSOME: MPI_Testsome(REQUESTS, r, &found, indices, statuses); break;
#if MPI_VERSION * 10 + MPI_SUBVERSION >= 41
    case GET_ALL: return MPI_Request_get_status_all(REQUESTS, r, &flag, statuses), flag * REQUESTS;
    case GET_ANY: MPI_Request_get_status_any(REQUESTS, r, indices, &flag, statuses); break;
    case GET_SOME: MPI_Request_get_status_some(REQUESTS, r, &found, indices, statuses); break;
#endif
    default: CHECK(0);
    }
    if (way == WAITSOME || way == TESTSOME || way == GET_SOME) return found == MPI_UNDEFINED ? -1 : found;
    CHECK(flag || indices[0] == MPI_UNDEFINED);
    return flag && indices[0] == MPI_UNDEFINED ? -1 : flag;
}

static void complete_by(enum way way) {
    int left = (rank + size - 1) % size, sum = rank, started = rank + 10, idle = 0, word = rank, got = -1;
    int indices[REQUESTS], seen[REQUESTS] = {0};
    int by_list = way >= WAITANY && way != GET_ALL, only_looks = way == GET_STATUS || way >= GET_ALL;
    MPI_Request r[REQUESTS];
    MPI_Status statuses[REQUESTS];
    snprintf(context, sizeof context, "Way %d.", way);
    INIT(Allreduce)(MPI_IN_PLACE, &started, 1, MPI_INT, MPI_SUM, WORLD, MPI_INFO_NULL, r + STARTED);
    INIT(Allreduce)(MPI_IN_PLACE, &idle, 1, MPI_INT, MPI_SUM, WORLD, MPI_INFO_NULL, r + IDLE);
    r[NOTHING] = MPI_REQUEST_NULL;

    /* The last rank is held back until rank 0 has seen that nothing is complete. */
    if (rank == size - 1) MPI_Recv(NULL, 0, MPI_INT, 0, 1, WORLD, MPI_STATUS_IGNORE);
    OFFLOADED(MPI_Iallreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, WORLD, r + SUM));
    MPI_Irecv(&got, 1, MPI_INT, left, 7, WORLD, r + RECEIVE);
    OFFLOADED(MPI_Start(r + STARTED));
    OFFLOADED(MPI_Ibcast(&word, 1, MPI_INT, size - 1, WORLD, r + BCAST));
    r[SEND] = MPI_REQUEST_NULL;
    if (rank == 0) {
        if (way != WAIT && way != WAITALL && way != WAITANY && way != WAITSOME) CHECK(!step(way, SUM, r, indices, statuses));
        MPI_Send(NULL, 0, MPI_INT, size - 1, 1, WORLD);
    }
    MPI_Isend(&rank, 1, MPI_INT, (rank + 1) % size, 7, WORLD, r + SEND);

    for (int done = 0, found; by_list || done < REQUESTS; done += found, sched_yield()) {
        if ((found = step(way, done, r, indices, statuses)) < 0) break;
        for (int i = 0; i < found; i++) {
            int index = indices[i], cancelled;
            CHECK(!seen[index]++);
            CHECK(index != RECEIVE || (got == left && statuses[i].MPI_SOURCE == left && statuses[i].MPI_TAG == 7));
            CHECK(index != SUM || sum == sum_from(0, WORLD));
            CHECK(index != STARTED || started == sum_from(10, WORLD));
            CHECK(index != BCAST || word == size - 1);
            if (index == SUM) CHECK(!MPI_Test_cancelled(statuses + i, &cancelled) && !cancelled);
            if (only_looks) {
                CHECK(index == NOTHING || r[index] != MPI_REQUEST_NULL);
                MPI_Wait(r + index, MPI_STATUS_IGNORE);
            }
        }
    }
    for (int i = 0; i < REQUESTS; i++) {
        CHECK(seen[i] == !(by_list && (i == NOTHING || i == IDLE)));
        CHECK((r[i] != MPI_REQUEST_NULL) == (i == STARTED || i == IDLE));
    }
    MPI_Request_free(r + STARTED), MPI_Request_free(r + IDLE);
}

void test_completion(void) {
    for (enum way way = WAIT; way <= LAST_WAY; way++) complete_by(way);
}

/* Rank 1 reaches the collective only after rank 0, which is waiting for it, has taken a long message. */
void test_progress(void) {
    enum { BYTES = 1 << 20 };
    char *message = calloc(BYTES, 1);
    for (int way = 0; way < 6; way++) {
        int sum = rank, flag = 0, index;
        MPI_Request receive = MPI_REQUEST_NULL, request;
        if (rank == 0) MPI_Irecv(message, BYTES, MPI_CHAR, 1, 0, WORLD, &receive);
        if (rank == 1) usleep(5000), MPI_Ssend(message, BYTES, MPI_CHAR, 0, 0, WORLD);
        if (way == 0) OFFLOADED(MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, WORLD));
        else OFFLOADED(MPI_Iallreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, WORLD, &request));
        if (way == 1) MPI_Wait(&request, MPI_STATUS_IGNORE);
        if (way == 2) MPI_Waitany(1, &request, &index, MPI_STATUS_IGNORE);
        while (way == 3 && !flag) MPI_Test(&request, &flag, MPI_STATUS_IGNORE), sched_yield();
        while (way == 4 && !flag) MPI_Testall(1, &request, &flag, &(MPI_Status){0}), sched_yield();
        while (way == 5 && !flag) MPI_Testsome(1, &request, &flag, &index, &(MPI_Status){0}), sched_yield();
        CHECK(sum == sum_from(0, WORLD));
        MPI_Wait(&receive, MPI_STATUS_IGNORE);
    }
    free(message);
}

static void add(void *in, void *sum, int *count, MPI_Datatype *type) {
    (void)type;
    for (int i = 0; i < *count; i++) ((int *)sum)[i] += ((int *)in)[i];
}

void test_persistent(void) {
    int first, second, own, got;
    MPI_Comm comm;
    MPI_Op op;
    MPI_Request r[5];
    MPI_Status statuses[5];
    MPI_Op_create(add, 1, &op);
    MPI_Comm_dup(WORLD, &comm);
    INIT(Allreduce)(MPI_IN_PLACE, &first, 1, MPI_INT, MPI_SUM, comm, MPI_INFO_NULL, r);
    INIT(Allreduce)(MPI_IN_PLACE, &second, 1, MPI_INT, MPI_SUM, comm, MPI_INFO_NULL, r + 1);
    INIT(Allreduce)(MPI_IN_PLACE, &own, 1, MPI_INT, op, WORLD, MPI_INFO_NULL, r + 2);
    MPI_Recv_init(&got, 1, MPI_INT, (rank + size - 1) % size, 0, WORLD, r + 3);
    MPI_Send_init(&rank, 1, MPI_INT, (rank + 1) % size, 0, WORLD, r + 4);
    /* The requests outlive their communicator, and the ranks start them in different orders. */
    MPI_Comm_free(&comm);
    MPI_Request both[2] = {r[0], r[1]};
    r[0] = both[rank % 2], r[1] = both[1 - rank % 2];
    for (int round = 0; round < 5; round++) {
        offloaded += 2;
        passed++;
        first = rank + round, second = rank + 1000, own = rank, got = -1;
        MPI_Startall(5, r);
        MPI_Waitall(5, r, statuses);
        CHECK(first == sum_from(round, WORLD) && second == sum_from(1000, WORLD) && own == sum_from(0, WORLD));
        CHECK(got == (rank + size - 1) % size);
    }
    for (int i = 0; i < 5; i++) MPI_Request_free(r + i);
    MPI_Op_free(&op);
}

/* More than the agent holds for one rank. */
void test_many(void) {
    enum { MANY = 2500 };
    static int sums[MANY];
    static MPI_Request requests[MANY];
    for (int i = 0; i < MANY; i++) {
        sums[i] = rank + i;
        OFFLOADED(MPI_Iallreduce(MPI_IN_PLACE, sums + i, 1, MPI_INT, MPI_SUM, WORLD, requests + i));
    }
    for (int i = MANY - 1; i >= 0; i--) {
        MPI_Wait(requests + i, MPI_STATUS_IGNORE);
        CHECK(sums[i] == sum_from(i, WORLD));
    }
}

/* The first call on a communicator finishes while its ranks sleep. They sleep for as long as a loaded machine needs. */
static void sleep_on(MPI_Comm comm) {
    enum { COUNT = (8 << 20) / sizeof(double) };
    double *input = malloc(8 << 20), *output = calloc(COUNT, sizeof(double));
    int flag, base = sum_from(0, comm), naps = 0;
    MPI_Request request;
    for (int i = 0; i < COUNT; i++) input[i] = rank + i;
    OFFLOADED(MPI_Iallreduce(input, output, COUNT, MPI_DOUBLE, MPI_SUM, comm, &request));
    for (int i = 0; i < COUNT; i++)
        while (((volatile double *)output)[i] != base + (double)size * i) usleep(10000), CHECK(naps++ < 6000);
    usleep(500000);
    MPI_Test(&request, &flag, MPI_STATUS_IGNORE);
    CHECK(flag);
    free(input), free(output);
}

void test_sleep(void) {
    MPI_Comm comm;
    sleep_on(WORLD);
    MPI_Comm_dup(WORLD, &comm);
    sleep_on(comm);
    MPI_Comm_free(&comm);
}
