// The lives of requests, teams and contexts.
#include "test.h"

#include <pthread.h>
#include <sys/wait.h>

void persistent(void) {
    join(OUTBOARD_CONTEXT_PARAMS(.threads = OUTBOARD_THREADS_SINGLE));
    outboard_team *side;
    OK(outboard_team_dup(team, &side));
    outboard_buffer *buffer;
    enum { COUNT = 10000 };
    OK(outboard_buffer_allocate(context, COUNT * sizeof(double) + 1, &buffer));
    // The elements need not be aligned.
    char *output = (char *)outboard_buffer_address(buffer) + 1;
    static double input[COUNT];
    outboard_request *request;
    OK(outboard_persistent(team,
                           OUTBOARD_CALL(.collective = OUTBOARD_ALLREDUCE, .dtype = OUTBOARD_F64, .op = OUTBOARD_MAX,
                                         .input = input, .output = output, .output_buffer = buffer, .count = COUNT),
                           &request));
    // The request keeps the memory.
    OK(outboard_buffer_free(buffer));
    for (int round = 0; round < 5; round++) {
        input[COUNT - 1] = rank * round;
        if (rank == 0) {
            bool done = true;
            OK(outboard_request_start(request));
            FAILS(outboard_request_start(request), OUTBOARD_ERROR_BUSY, "still running");
            FAILS(outboard_request_free(request), OUTBOARD_ERROR_BUSY, "may still use");
            OK(outboard_request_wait_timeout(request, 2, &done));
            CHECK(!done);
        }
        OK(outboard_barrier(side));
        OK(rank == 0 ? OUTBOARD_OK : outboard_request_start(request));
        OK(outboard_request_wait(request));
        double last;
        memcpy(&last, output + (COUNT - 1) * sizeof last, sizeof last);
        CHECK(last == (ranks - 1) * round);
    }
    OK(outboard_request_free(request));

    OK(outboard_post(team, OUTBOARD_CALL(.collective = OUTBOARD_BARRIER), &request));
    OK(outboard_request_wait(request));
    FAILS(outboard_request_start(request), OUTBOARD_ERROR_ARGUMENT, "outboard_persistent");
    OK(outboard_request_free(request));
    OK(outboard_team_close(side));
    leave();
}

void any(void) {
    join(NULL);
    outboard_team *stalled;
    OK(outboard_team_dup(team, &stalled));
    outboard_request *requests[3] = {NULL, NULL, NULL};
    size_t index = 0;
    OK(outboard_request_wait_any(requests, 3, OUTBOARD_FOREVER, &index));
    CHECK(index == 3);
    FAILS(outboard_request_wait_any(NULL, 3, 0, &index), OUTBOARD_ERROR_ARGUMENT, "requests is NULL");
    if (rank == 0) {
        OK(outboard_post(stalled, OUTBOARD_CALL(.collective = OUTBOARD_BARRIER), &requests[0]));
        OK(outboard_request_wait_any(requests, 3, 5, &index));
        CHECK(index == 3);
        outboard_request *twice[2] = {requests[0], requests[0]};
        FAILS(outboard_request_wait_any(twice, 2, 0, &index), OUTBOARD_ERROR_BUSY, "twice");
    }
    OK(outboard_post(team, OUTBOARD_CALL(.collective = OUTBOARD_BARRIER), &requests[2]));
    OK(outboard_request_wait_any(requests, 3, OUTBOARD_FOREVER, &index));
    CHECK(index == 2);
    OK(outboard_request_free(requests[2]));
    requests[2] = NULL;
    OK(outboard_barrier(team));
    if (rank == 0) {
        FAILS(outboard_request_wait_any(requests, 3, OUTBOARD_FOREVER, &index), OUTBOARD_ERROR_ABORTED, "rank 1");
        CHECK(index == 0);
        free_failed(requests[0]);
    } else {
        OK(outboard_team_abort(stalled));
    }
    OK(outboard_team_free(stalled));
    leave();
}

static int allgather(const void *mine, void *all, size_t bytes, void *through) {
    return run(through, OUTBOARD_CALL(.collective = OUTBOARD_ALLGATHER, .dtype = OUTBOARD_U8, .input = mine,
                                      .output = all, .count = bytes));
}

void teams(void) {
    join(NULL);
    CHECK(ranks == 4);
    outboard_team *other;
    OK(outboard_team_split(team, rank == 3 ? OUTBOARD_NO_COLOR : rank % 2, -rank, &other));
    CHECK(outboard_team_size(other) == ((int[]){2, 1, 2, -1})[rank]);
    CHECK(outboard_team_rank(other) == ((int[]){1, 0, 0, -1})[rank]);
    CHECK(other == NULL || sum(other, rank) == (rank == 1 ? 1 : 2));
    OK(outboard_team_free(other));

    outboard_team_params params =
        *OUTBOARD_TEAM_PARAMS(.allgather = allgather, .user_data = team, .rank = rank, .ranks = ranks);
    OK(outboard_team_create(context, &params, &other));
    CHECK(outboard_team_rank(other) == rank && sum(other, rank) == 6);
    OK(outboard_team_close(other));

    params.fabric = "pigeon";
    FAILS(outboard_team_create(context, &params, &other), OUTBOARD_ERROR_FORMATION, "pigeon");
    params.user_data = NULL;
    FAILS(outboard_team_create(context, &params, &other), OUTBOARD_ERROR_FORMATION, "it returned 1");
    CHECK(other == NULL);
    leave();
}

static void *sum_often(void *on) {
    for (int round = 0; round < 50; round++) {
        CHECK(sum(on, round) == round * ranks);
    }
    // Each thread has its own message.
    CHECK(strcmp(outboard_error_message(), "") == 0);
    return NULL;
}

static void *wait_for(void *request) {
    while (outboard_request_wait(request) == OUTBOARD_ERROR_BUSY) {
    }
    return NULL;
}

void threads(void) {
    join(OUTBOARD_CONTEXT_PARAMS(.threads = OUTBOARD_THREADS_MULTIPLE));
    enum { THREADS = 3 };
    outboard_team *own[THREADS];
    pthread_t thread[THREADS];
    FAILS(outboard_barrier(NULL), OUTBOARD_ERROR_ARGUMENT, "team is NULL");
    for (int i = 0; i < THREADS; i++) {
        OK(outboard_team_dup(team, &own[i]));
        CHECK(pthread_create(&thread[i], NULL, sum_often, own[i]) == 0);
    }
    for (int i = 0; i < THREADS; i++) {
        CHECK(pthread_join(thread[i], NULL) == 0);
    }

    // Rank 0's barrier cannot finish until it has seen that its other thread is inside the request.
    outboard_request *request = NULL;
    if (rank == 0) {
        bool done;
        OK(outboard_post(own[0], OUTBOARD_CALL(.collective = OUTBOARD_BARRIER), &request));
        CHECK(pthread_create(&thread[0], NULL, wait_for, request) == 0);
        while (outboard_request_test(request, &done) == OUTBOARD_OK) {
            usleep(1000);
        }
        FAILS(outboard_request_free(request), OUTBOARD_ERROR_BUSY, "another thread");
    }
    OK(outboard_barrier(team));
    CHECK((rank == 0 ? pthread_join(thread[0], NULL) : outboard_barrier(own[0])) == 0);
    OK(outboard_request_free(request));
    for (int i = 0; i < THREADS; i++) {
        OK(outboard_team_close(own[i]));
    }
    leave();
}

void forked(void) {
    join(NULL);
    enum { COUNT = 50000 };
    outboard_buffer *buffer, *no_buffer;
    OK(outboard_buffer_allocate(context, COUNT * sizeof(int32_t), &buffer));
    int32_t *data = outboard_buffer_address(buffer);
    data[COUNT - 1] = 1;
    const outboard_call *call =
        OUTBOARD_CALL(.collective = OUTBOARD_ALLREDUCE, .dtype = OUTBOARD_I32, .op = OUTBOARD_SUM, .input = data,
                      .output = data, .input_buffer = buffer, .count = COUNT);
    outboard_request *request, *no_request;
    OK(outboard_post(team, call, &request));

    const pid_t child = fork();
    if (child == 0) {
        bool flag;
        outboard_team *no_team;
        const outboard_status statuses[] = {
            outboard_post(team, call, &no_request),
            outboard_barrier(team),
            outboard_request_test(request, &flag),
            outboard_request_wait(request),
            outboard_request_is_released(request, &flag),
            outboard_buffer_allocate(context, 1, &no_buffer),
            outboard_buffer_register(context, &flag, 1, &no_buffer),
            outboard_team_create(context, NULL, &no_team),
            outboard_team_dup(team, &no_team),
            outboard_team_abort(team),
        };
        for (size_t i = 0; i < sizeof statuses / sizeof *statuses; i++) {
            FAILS(statuses[i], OUTBOARD_ERROR_FORKED, "parent");
        }
        CHECK(outboard_buffer_address(buffer) == NULL);
        FAILS(outboard_request_free(request), OUTBOARD_ERROR_FORKED, "parent");
        FAILS(outboard_buffer_free(buffer), OUTBOARD_ERROR_FORKED, "parent");
        FAILS(outboard_team_close(team), OUTBOARD_ERROR_FORKED, "parent");
        FAILS(outboard_context_free(context), OUTBOARD_ERROR_FORKED, "parent");

        // A context of its own works.
        CHECK(setenv("OUTBOARD_RANK", "0", 1) == 0 && setenv("OUTBOARD_SIZE", "1", 1) == 0);
        join(NULL);
        CHECK(sum(team, 5) == 5);
        leave();
        exit(0);
    }
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    OK(outboard_request_wait(request));
    OK(outboard_request_free(request));
    OK(run(team, call));
    CHECK(data[COUNT - 1] == ranks * ranks);
    OK(outboard_buffer_free(buffer));
    leave();
}
