/* The layer beside the rest of MPI: requests that reach the library directly, windows, and erroneous calls. */
#include "test.h"

#include <sched.h>
#include <sys/resource.h>

#define WORLD MPI_COMM_WORLD

/* The layer's requests in the library's own Wait and Test calls. 64 KiB is copied, so the result has to be delivered. */
void test_direct_wait(void) {
    enum { COUNT = 16384 };
    static int input[COUNT], output[COUNT];
    for (int way = 0; way < 12; way++) {
        int flag = 0, index;
        MPI_Request requests[2] = {MPI_REQUEST_NULL, MPI_REQUEST_NULL}, *request = requests + 1;
        snprintf(context, sizeof context, "Way %d.", way);
        for (int i = 0; i < COUNT; i++) input[i] = rank + i + way, output[i] = -1;
        if (rank == 1) usleep(2000);
        if (way < 6) MPI_Iallreduce(input, output, COUNT, MPI_INT, MPI_SUM, WORLD, request);
        else INIT(Allreduce)(input, output, COUNT, MPI_INT, MPI_SUM, WORLD, MPI_INFO_NULL, request), MPI_Start(request);
        offloaded++;
        switch (way % 6) {
        case 0: CHECK(!NATIVE(Wait)(request, MPI_STATUS_IGNORE)); break;
        case 1: native_wait(request); break;
        case 2: CHECK(!NATIVE(Waitall)(2, requests, (MPI_Status[2]){{0}})); break;
        case 3: CHECK(!NATIVE(Waitany)(2, requests, &index, &(MPI_Status){0}) && index == 1); break;
        case 4: while (!flag) CHECK(!NATIVE(Request_get_status)(*request, &flag, &(MPI_Status){0})); break;
        case 5: MPI_Wait(request, MPI_STATUS_IGNORE); break;
        }
        for (int i = 0, first = sum_from(way, WORLD); i < COUNT; i++) CHECK(output[i] == first + size * i);
        MPI_Wait(request, MPI_STATUS_IGNORE);
        if (*request != MPI_REQUEST_NULL) MPI_Request_free(request);
    }
}

static long sleeps(void) {
    struct rusage usage;
    getrusage(RUSAGE_THREAD, &usage);
    return usage.ru_nvcsw;
}

/* Rank 0 waits in an offloaded call while rank 1 works on its window. A wait that slept would do so at least once for each
 * millisecond that it got to run, and every trip would wait for a sleep to end. */
void test_window(void) {
    enum { TRIPS = 200 };
    long *counter, one = 1, old = -1;
    MPI_Win window;
    MPI_Win_allocate(sizeof *counter, sizeof *counter, MPI_INFO_NULL, WORLD, &counter, &window);
    *counter = 0;
    MPI_Win_lock_all(0, window);
    native_barrier();
    for (int trip = 0; rank == 1 && trip < TRIPS; trip++) {
        MPI_Fetch_and_op(&one, &old, MPI_LONG, 0, 0, MPI_SUM, window);
        MPI_Win_flush(0, window);
        CHECK(old == trip);
        usleep(1000);
    }
    long before = sleeps();
    OFFLOADED(MPI_Barrier(WORLD));
    CHECK(sleeps() - before < TRIPS / 4);
    MPI_Win_unlock_all(window), MPI_Win_free(&window);
}

static int class_of(int code) {
    int class;
    return MPI_Error_class(code, &class), class;
}

/* Makes a call on MPI and then through the layer. It must be refused in the same way, or else be offloaded. */
#define LIKE_MPI(name, ...)                                                     \
    do {                                                                        \
        snprintf(context, sizeof context, "%s(%s).", #name, #__VA_ARGS__);      \
        int expected = class_of(NATIVE(name)(__VA_ARGS__));                     \
        CHECK(class_of(MPI_##name(__VA_ARGS__)) == expected);                   \
        atomic_fetch_add(expected ? &passed : &offloaded, 1);                   \
    } while (0)

void test_erroneous(void) {
    int values[4 * MOST_RANKS] = {0};
    MPI_Comm comm;
    MPI_Datatype uncommitted;
    MPI_Comm_dup(WORLD, &comm);
    MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN), MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    LIKE_MPI(Allreduce, values, values, 4, MPI_INT, MPI_SUM, comm);
    LIKE_MPI(Allreduce, values, values, 1, MPI_INT, MPI_SUM, comm);
    LIKE_MPI(Scan, values, values, 4, MPI_INT, MPI_SUM, comm);
    LIKE_MPI(Allgather, values + 2 * rank, 2, MPI_INT, values, 2, MPI_INT, comm);
    LIKE_MPI(Alltoall, values, 2, MPI_INT, values, 2, MPI_INT, comm);
    MPI_Type_vector(2, 1, 2, MPI_INT, &uncommitted);
    LIKE_MPI(Bcast, values, 1, uncommitted, 0, comm);
    MPI_Type_free(&uncommitted), MPI_Comm_free(&comm);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
}

/* The root's size is just under a threshold of 32 KiB, and the others' is on it. Rank 1 gives up after 14 seconds. */
void test_straddle(void) {
    static int values[8192];
    MPI_Request request;
    MPI_Ibcast(values, rank ? 8192 : 8191, MPI_INT, 0, WORLD, &request);
    for (double start = MPI_Wtime(); rank != 1 || MPI_Wtime() - start < 14; usleep(1000))
        MPI_Test(&request, &(int){0}, MPI_STATUS_IGNORE);
    MPI_Abort(WORLD, 3);
}
