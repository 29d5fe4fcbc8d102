/* Errors reach the handler of the communicator, and nobody hangs. */
#include "test.h"

#include <signal.h>
#include <sys/mman.h>

static MPI_Comm watched;
static int handled, class;
static char message[MPI_MAX_ERROR_STRING];

static void handler(MPI_Comm *comm, int *code, ...) {
    int length;
    CHECK(*comm == watched);
    MPI_Error_string(*code, message, &length);
    snprintf(context, sizeof context, "The error was: %.150s", message);
    MPI_Error_class(*code, &class);
    handled++;
}

/* MPI_COMM_WORLD keeps its fatal handler. */
static void watch_new_comm(void) {
    MPI_Errhandler errors;
    MPI_Comm_dup(MPI_COMM_WORLD, &watched);
    MPI_Comm_create_errhandler(handler, &errors);
    MPI_Comm_set_errhandler(watched, errors);
    MPI_Errhandler_free(&errors);
    handled = 0;
}

void test_mismatch(void) {
    for (int way = 0; way < 6; way++) {
        int values[9] = {0}, count = rank == 1 ? 9 : 8, found = 0, indices[2], code;
        MPI_Request requests[2];
        MPI_Status statuses[2];
        watch_new_comm();
        if (way == 0) code = OFFLOADED(MPI_Allreduce(MPI_IN_PLACE, values, count, MPI_INT, MPI_SUM, watched));
        else code = OFFLOADED(MPI_Iallreduce(MPI_IN_PLACE, values, count, MPI_INT, MPI_SUM, watched, requests + 1));
        requests[0] = MPI_REQUEST_NULL;
        if (way == 1) code = MPI_Wait(requests + 1, MPI_STATUS_IGNORE);
        if (way == 2) code = MPI_Waitany(2, requests, indices, MPI_STATUS_IGNORE);
        while (way == 3 && !found) code = MPI_Test(requests + 1, &found, MPI_STATUS_IGNORE), usleep(100);
        if (way == 4) {
            MPI_Isend(NULL, 0, MPI_INT, MPI_PROC_NULL, 0, watched, requests);
            statuses[0].MPI_ERROR = -1;
            CHECK(MPI_Waitall(2, requests, statuses) == MPI_ERR_IN_STATUS && statuses[0].MPI_ERROR == MPI_SUCCESS);
            code = statuses[1].MPI_ERROR;
        }
        if (way == 5) {
            CHECK(MPI_Waitsome(2, requests, &found, indices, statuses) == MPI_ERR_IN_STATUS && indices[0] == 1);
            code = statuses[0].MPI_ERROR;
        }
        CHECK(handled == 1 && code != MPI_SUCCESS && strstr(message, "36 bytes"));
        CHECK(way == 0 || requests[1] == MPI_REQUEST_NULL);

        /* That communicator stays failed, and no other is harmed. */
        CHECK(OFFLOADED(MPI_Barrier(watched)) != MPI_SUCCESS && handled == 2);
        MPI_Comm_free(&watched);
        OFFLOADED(MPI_Barrier(MPI_COMM_WORLD));
    }
}

/* A receive fails while an offloaded call in the same MPI_Testall cannot finish. No request may be lost. */
void test_truncated(void) {
    int values[2] = {0}, sum = rank, done = 0, code = MPI_SUCCESS, failure = MPI_SUCCESS;
    MPI_Request requests[2] = {MPI_REQUEST_NULL, MPI_REQUEST_NULL};
    MPI_Status statuses[2];
    MPI_Comm comm;
    MPI_Comm_dup(MPI_COMM_WORLD, &comm);
    MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN), MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN);
    if (rank == 0) MPI_Irecv(values, 1, MPI_INT, 1, 0, comm, requests + 1);
    if (rank == 1) MPI_Send(values, 2, MPI_INT, 0, 0, comm);
    native_barrier();
    if (rank == 1) native_barrier();
    OFFLOADED(MPI_Iallreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, comm, requests));
    if (rank == 0) {
        for (int turn = 0; turn < 10 && !code; turn++) code = MPI_Testall(2, requests, &done, statuses);
        CHECK(!done && requests[0] != MPI_REQUEST_NULL);
        /* MPICH reports it at once, though only MPICH 4 clears the handle, and Open MPI once all have finished. */
        CHECK(!code || statuses[0].MPI_ERROR == MPI_ERR_PENDING);
        failure = code ? statuses[1].MPI_ERROR : MPI_Wait(requests + 1, MPI_STATUS_IGNORE);
        CHECK(!MPI_Error_class(failure, &class) && class == MPI_ERR_TRUNCATE);
    }
    if (rank != 1) native_barrier();
    CHECK(!MPI_Wait(requests, MPI_STATUS_IGNORE) && sum == sum_from(0, comm));
    MPI_Comm_free(&comm);
}

/* What MPI refuses, it still refuses in its own words. */
void test_invalid(void) {
    int value = 0;
    double real = 0;
    MPI_Request request;
    watch_new_comm();
    PASSED(MPI_Bcast(&value, -1, MPI_INT, 0, watched)), CHECK(class == MPI_ERR_COUNT);
    PASSED(MPI_Bcast(&value, 1, MPI_INT, size, watched)), CHECK(class == MPI_ERR_ROOT);
    PASSED(MPI_Ibcast(&value, 1, MPI_DATATYPE_NULL, 0, watched, &request)), CHECK(class == MPI_ERR_TYPE);
    PASSED(MPI_Allreduce(MPI_IN_PLACE, &real, 1, MPI_DOUBLE, MPI_BXOR, watched)), CHECK(class == MPI_ERR_OP);
    CHECK(handled == 4);

    INIT(Barrier)(watched, MPI_INFO_NULL, &request);
    OFFLOADED(MPI_Start(&request));
    CHECK(OFFLOADED(MPI_Start(&request)) == MPI_ERR_REQUEST && MPI_Request_free(&request) == MPI_ERR_REQUEST);
    CHECK(!MPI_Wait(&request, MPI_STATUS_IGNORE) && !MPI_Request_free(&request) && handled == 6);
    MPI_Comm_free(&watched);
}

/* Rank 1 alone passes memory that cannot be read, as a GPU's cannot. */
void test_refused(void) {
    char *memory = mmap(NULL, 8 << 20, rank == 1 ? PROT_NONE : PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    watch_new_comm();
    CHECK(OFFLOADED(MPI_Allreduce(MPI_IN_PLACE, memory, 1 << 20, MPI_INT, MPI_SUM, watched)) != MPI_SUCCESS);
    CHECK(handled == 1 && strstr(message, rank == 1 ? "host memory" : "rank 1"));
    MPI_Comm_free(&watched);
}

void test_fatal(void) {
    int values[9] = {0};
    MPI_Allreduce(MPI_IN_PLACE, values, 8 + rank % 2, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
}

/* With OUTBOARD_TIMEOUT set, rank 1 never comes. */
void test_timeout(void) {
    watch_new_comm();
    if (rank != 1) CHECK(OFFLOADED(MPI_Barrier(watched)) != MPI_SUCCESS && handled == 1 && strstr(message, "rank 1"));
    native_barrier();
}

/* Rank 0 kills its agent, which was started for this job alone. */
void test_lost_agent(void) {
    int sum = rank;
    MPI_Request request = MPI_REQUEST_NULL;
    watch_new_comm();
    int code = rank == 0 ? 0 : MPI_Iallreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, watched, &request);
    native_barrier();
    if (rank == 0) {
        const char *agent = getenv("AGENT_PID");
        CHECK(agent && atoi(agent) > 1 && !kill(atoi(agent), SIGKILL));
        code = OFFLOADED(MPI_Barrier(watched));
    }
    CHECK((code || MPI_Wait(&request, MPI_STATUS_IGNORE)) && handled == 1 && strstr(message, "agent"));

    /* New communicators can have no team, and work through MPI. */
    watch_new_comm();
    sum = rank;
    CHECK(!PASSED(MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, watched)) && sum == sum_from(0, watched));
}
