/* The job's agent is told to hand over. Its successor either comes or does not. */
#include "test.h"

#include <signal.h>

static int signal_agent(int signal) {
    const char *agent = getenv("AGENT_PID");
    CHECK(agent && atoi(agent) > 1);
    return kill(atoi(agent), signal);
}

void test_handover(void) {
    enum { COUNT = 30000 };
    static int values[COUNT];
    int expected = sum_from(0, MPI_COMM_WORLD);
    for (int step = 0, steps_after = 0; steps_after < 20; step++) {
        MPI_Request request;
        for (int i = 0; i < COUNT; i++) values[i] = rank + i + step;
        OFFLOADED(MPI_Iallreduce(MPI_IN_PLACE, values, COUNT, MPI_INT, MPI_SUM, MPI_COMM_WORLD, &request));
        if (rank == 0 && step == 3) CHECK(!signal_agent(SIGUSR2));
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        for (int i = 0; i < COUNT; i++) CHECK(values[i] == expected + size * (i + step));
        if (rank == 0 && signal_agent(0)) steps_after++;
        OFFLOADED(MPI_Bcast(&steps_after, 1, MPI_INT, 0, MPI_COMM_WORLD));
    }
}

/* Rank 0's post is held, and it makes no further call that the layer sees until the others have their results. */
void test_handover_behind_a_receive(void) {
    int sum = rank;
    MPI_Request request;
    CHECK(!OFFLOADED(MPI_Barrier(MPI_COMM_WORLD)));
    if (rank == 0) OFFLOADED(MPI_Iallreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD, &request));
    native_barrier();
    if (rank == 1) {
        CHECK(!signal_agent(SIGUSR2));
        while (!signal_agent(0)) usleep(1000);
    }
    if (rank == 0) {
        MPI_Recv(NULL, 0, MPI_INT, 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    } else {
        OFFLOADED(MPI_Iallreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD, &request));
    }
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    if (rank == 1) MPI_Send(NULL, 0, MPI_INT, 0, 0, MPI_COMM_WORLD);
    CHECK(sum == sum_from(0, MPI_COMM_WORLD));
}

/* Rank 0 has posted two calls when it learns of the failure, and the others one. Two fail on every rank. */
void test_failed_handover(void) {
    int sums[3] = {rank, rank, rank}, codes[2] = {0}, early = rank == 0 ? 2 : 1;
    MPI_Request requests[2] = {MPI_REQUEST_NULL, MPI_REQUEST_NULL};
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    CHECK(!OFFLOADED(MPI_Barrier(MPI_COMM_WORLD)));
    native_barrier();
    if (rank == 0) {
        CHECK(!signal_agent(SIGUSR2));
        while (!signal_agent(0)) usleep(1000);
    }
    native_barrier();
    for (int i = 0; i < early; i++)
        codes[i] = OFFLOADED(MPI_Iallreduce(MPI_IN_PLACE, sums + i, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD, requests + i));
    for (int i = 0; i < 2; i++) {
        char message[MPI_MAX_ERROR_STRING];
        int length;
        if (i >= early) codes[i] = MPI_Allreduce(MPI_IN_PLACE, sums + i, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
        if (!codes[i]) codes[i] = MPI_Wait(requests + i, MPI_STATUS_IGNORE);
        CHECK(codes[i] && !MPI_Error_string(codes[i], message, &length) && strstr(message, "handover"));
    }
    CHECK(!PASSED(MPI_Allreduce(MPI_IN_PLACE, sums + 2, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD)));
    CHECK(sums[2] == sum_from(0, MPI_COMM_WORLD));
}
