/* Communicators of every making, in any number, and from several threads. */
#include "test.h"

#include <dirent.h>
#include <pthread.h>

#define WORLD MPI_COMM_WORLD

/* A non-blocking sum that each rank posts only after the one before it has returned from the call. */
static void sum_in_turn(MPI_Comm comm, int first) {
    int me, ranks, sum;
    MPI_Request request, token;
    MPI_Comm_rank(comm, &me), MPI_Comm_size(comm, &ranks);
    MPI_Irecv(NULL, 0, MPI_INT, me ? me - 1 : MPI_PROC_NULL, 0, comm, &token);
    native_wait(&token);
    sum = first + me;
    MPI_Iallreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, comm, &request);
    MPI_Send(NULL, 0, MPI_INT, me + 1 < ranks ? me + 1 : MPI_PROC_NULL, 0, comm);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(sum == sum_from(first, comm));
}

static void use_and_free(MPI_Comm *comm) {
    int order[MOST_RANKS], expected[MOST_RANKS], ranks;
    MPI_Request request;
    if (*comm == MPI_COMM_NULL) return;
    MPI_Comm_size(*comm, &ranks);
    OFFLOADED(sum_in_turn(*comm, 3));
    NATIVE(Iallgather)(&rank, 1, MPI_INT, expected, 1, MPI_INT, *comm, &request);
    native_wait(&request);
    OFFLOADED(MPI_Iallgather(&rank, 1, MPI_INT, order, 1, MPI_INT, *comm, &request));
    MPI_Comm_free(comm);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(!memcmp(order, expected, (size_t)ranks * sizeof(int)));
}

void test_constructors(void) {
    MPI_Comm comm, other, half;
    MPI_Group all, most;
    MPI_Request request;
    int zeros[MOST_RANKS] = {0};
    CHECK(size >= 3);
    MPI_Comm_group(WORLD, &all);
    MPI_Group_excl(all, 1, (int[]){1}, &most);

    MPI_Comm_dup(WORLD, &comm), use_and_free(&comm);
    MPI_Comm_dup_with_info(WORLD, MPI_INFO_NULL, &comm), use_and_free(&comm);
    MPI_Comm_split(WORLD, 0, -rank, &comm), use_and_free(&comm);
    MPI_Comm_split(WORLD, rank == 2 ? MPI_UNDEFINED : 0, 0, &comm), use_and_free(&comm);
    MPI_Comm_split_type(WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &comm), use_and_free(&comm);
    MPI_Comm_create(WORLD, most, &comm), use_and_free(&comm);
    if (rank != 1) MPI_Comm_create_group(WORLD, most, 0, &comm), use_and_free(&comm);
    MPI_Cart_create(WORLD, 2, (int[]){size, 1}, zeros, 0, &other);
    MPI_Cart_sub(other, (int[]){1, 0}, &comm), use_and_free(&comm), use_and_free(&other);
    MPI_Graph_create(WORLD, size, zeros, zeros, 0, &comm), use_and_free(&comm);
    MPI_Dist_graph_create(WORLD, 0, zeros, zeros, zeros, zeros, MPI_INFO_NULL, 0, &comm), use_and_free(&comm);
    MPI_Dist_graph_create_adjacent(WORLD, 0, zeros, zeros, 0, zeros, zeros, MPI_INFO_NULL, 0, &comm);
    use_and_free(&comm);
    MPI_Comm_split(WORLD, rank % 2, 0, &half);
    MPI_Intercomm_create(half, 0, WORLD, 1 - rank % 2, 0, &other);
    MPI_Intercomm_merge(other, rank % 2, &comm), use_and_free(&comm);
    MPI_Comm_free(&other), MPI_Comm_free(&half);

    /* No call has been able to block for its team, until the barrier. */
    MPI_Comm_idup(WORLD, &comm, &request);
    native_wait(&request);
    PASSED(sum_in_turn(comm, 0));
    OFFLOADED(MPI_Barrier(comm));
    use_and_free(&comm);

    /* Two communicators of the same ranks, posted on in opposite orders. */
    MPI_Comm pair[2];
    MPI_Request requests[2];
    int sums[2] = {rank, rank + 50};
    MPI_Comm_dup(WORLD, pair), MPI_Comm_dup(WORLD, pair + 1);
    for (int n = 0, i = rank % 2; n < 2; n++, i = !i)
        OFFLOADED(MPI_Iallreduce(MPI_IN_PLACE, sums + i, 1, MPI_INT, MPI_SUM, pair[i], requests + i));
    MPI_Waitall(2, requests, (MPI_Status[2]){{0}});
    CHECK(sums[0] == sum_from(0, WORLD) && sums[1] == sum_from(50, WORLD));

    /* Ranks that have freed different ones must not take different teams for the next. */
    MPI_Comm_free(pair + rank % 2);
    MPI_Comm_dup(WORLD, &comm), use_and_free(&comm);
    MPI_Comm_free(pair + 1 - rank % 2);
    MPI_Group_free(&all), MPI_Group_free(&most);
}

/* The agent of this case allows a rank 12 teams, so every one of these needs that earlier ones were let go. */
void test_reuse(void) {
    for (int round = 0; round < 30; round++) {
        MPI_Comm comm;
        MPI_Comm_split(WORLD, 0, (rank * (round % 2 + 1) + round / 2) % size, &comm);
        use_and_free(&comm);
    }

    /* MPI gives a freed handle to the next communicator, here one that the layer does not see being made. */
    for (int round = 0; round < 4; round++) {
        MPI_Comm comm;
        MPI_Request request;
        int value = rank;
        MPI_Comm_dup(WORLD, &comm), use_and_free(&comm);
        MPI_Comm_idup(MPI_COMM_SELF, &comm, &request);
        native_wait(&request);
        PASSED(MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_INT, MPI_SUM, comm));
        CHECK(value == rank);
        MPI_Comm_free(&comm);
    }
}

/* More communicators than the agent has teams for. The rest work through MPI, until there is room. */
void test_crowd(void) {
    enum { QUOTA = 12, CROWD = 16 };
    MPI_Comm comms[CROWD];
    for (int i = 0; i < CROWD; i++) MPI_Comm_dup(WORLD, comms + i);
    for (int i = 0; i < CROWD; i++) i < QUOTA - 1 ? OFFLOADED(sum_in_turn(comms[i], i)) : PASSED(sum_in_turn(comms[i], i));
    MPI_Comm_free(comms);
    OFFLOADED(MPI_Barrier(comms[CROWD - 1]));
    use_and_free(comms + CROWD - 1);
}

static int thread_count(void) {
    int count = 0;
    char path[300], name[32];
    DIR *tasks = opendir("/proc/self/task");
    for (struct dirent *task; (task = readdir(tasks));) {
        snprintf(path, sizeof path, "/proc/self/task/%s/comm", task->d_name);
        FILE *file = fopen(path, "r");
        if (file) count += fgets(name, sizeof name, file) && !strncmp(name, "ob-", 3), fclose(file);
    }
    closedir(tasks);
    return count;
}

enum { THREADS = 4, ROUNDS = 40 };
static MPI_Comm own[THREADS];
static MPI_Request handed[THREADS];
static int handed_sums[THREADS];

static void *work(void *argument) {
    int thread = (int)(intptr_t)argument, spread[40];
    MPI_Comm comm;
    MPI_Datatype strided;
    MPI_Wait(handed + thread, MPI_STATUS_IGNORE);
    CHECK(handed_sums[thread] == sum_from(thread, WORLD));
    MPI_Comm_dup(own[thread], &comm);
    MPI_Type_vector(20, 1, 2, MPI_INT, &strided), MPI_Type_commit(&strided);
    for (int round = 0; round < ROUNDS; round++) {
        int first = thread * 1000 + round, sum = first + rank, again = sum, index;
        MPI_Request requests[2];
        for (int i = 0; i < 40; i++) spread[i] = first + rank;
        OFFLOADED(MPI_Iallreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, comm, requests));
        OFFLOADED(MPI_Ibcast(spread, 1, strided, 1, own[thread], requests + 1));
        OFFLOADED(MPI_Allreduce(MPI_IN_PLACE, &again, 1, MPI_INT, MPI_SUM, comm));
        for (int i = 0; i < 2; i++) MPI_Waitany(2, requests, &index, MPI_STATUS_IGNORE);
        CHECK(sum == sum_from(first, WORLD) && again == sum && spread[38] == first + 1 && spread[39] == first + rank);
    }
    MPI_Type_free(&strided), MPI_Comm_free(&comm);
    return NULL;
}

void test_threads(void) {
    pthread_t threads[THREADS];
    int level;
    MPI_Query_thread(&level);
    CHECK(level == MPI_THREAD_MULTIPLE);
    for (int i = 0; i < THREADS; i++) {
        MPI_Comm_dup(WORLD, own + i);
        handed_sums[i] = rank + i;
        OFFLOADED(MPI_Iallreduce(MPI_IN_PLACE, handed_sums + i, 1, MPI_INT, MPI_SUM, WORLD, handed + i));
    }
    for (intptr_t i = 0; i < THREADS; i++) CHECK(!pthread_create(threads + i, NULL, work, (void *)i));
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL), MPI_Comm_free(own + i);
    /* The layer keeps no thread of its own. */
    for (int naps = 0; thread_count(); usleep(10000)) CHECK(naps++ < 1000);
}
