/* A job for upgrade.sh, on the C library or, with -DWITH_MPI, on MPI alone.
 *
 * `steady STEPS STOP_FILE` runs that many steps, or stops early once rank 0 sees the file. Each step feeds the results of an
 * allreduce and a broadcast into the next. Rank 0 prints the number of each step, and at the end every rank prints a digest
 * of all its results. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { COUNT = 20000, COMPUTING_MICROSECONDS = 200000 };

#ifdef WITH_MPI
#include <mpi.h>

/* An error in MPI ends the job. */
static MPI_Request requests[2];

static float *start(int *rank) {
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, rank);
    return malloc(3 * COUNT * sizeof(float));
}

static void post(const float *input, float *sum, float *message) {
    MPI_Iallreduce(input, sum, COUNT, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD, requests);
    MPI_Ibcast(message, COUNT, MPI_FLOAT, 0, MPI_COMM_WORLD, requests + 1);
}

static void complete(void) {
    MPI_Status statuses[2];
    MPI_Waitall(2, requests, statuses);
}

static void finish(void) { MPI_Finalize(); }

#else
#include <outboard.h>

static outboard_context *context;
static outboard_team *team;
static outboard_request *requests[2];

static void check(outboard_status status) {
    if (status) {
        fprintf(stderr, "%s\n", outboard_error_message());
        exit(1);
    }
}

static float *start(int *rank) {
    outboard_buffer *buffer;
    check(outboard_context_create(NULL, &context));
    check(outboard_team_create(context, NULL, &team));
    check(outboard_buffer_allocate(context, 3 * COUNT * sizeof(float), &buffer));
    *rank = outboard_team_rank(team);
    return outboard_buffer_address(buffer);
}

static void post(const float *input, float *sum, float *message) {
    check(outboard_iallreduce(team, input, sum, COUNT, OUTBOARD_F32, OUTBOARD_SUM, requests));
    check(outboard_ibcast(team, message, COUNT, OUTBOARD_F32, 0, requests + 1));
}

static void complete(void) {
    for (int i = 0; i < 2; i++) {
        check(outboard_request_wait(requests[i]));
        check(outboard_request_free(requests[i]));
    }
}

static void finish(void) { check(outboard_team_close(team)); }
#endif

int main(int argc, char **argv) {
    if (argc != 3) return 2;
    int rank, step = 0, is_last = 0;
    float *input = start(&rank), *sum = input + COUNT, *message = sum + COUNT;
    uint64_t digest = 0;
    memset(input, 0, 3 * COUNT * sizeof(float));
    while (!is_last) {
        step++;
        for (int i = 0; i < COUNT; i++) {
            input[i] = sum[i] / 3 + message[i] / 7 + (float)((i + step) % 101 * (rank + 1));
            message[i] = input[i];
        }
        /* The first element says whether this step is the last. */
        message[0] = step == atoi(argv[1]) || access(argv[2], F_OK) == 0;
        post(input, sum, message);
        usleep(COMPUTING_MICROSECONDS);
        complete();
        is_last = message[0] != 0;
        for (size_t i = 0; i < 2 * COUNT * sizeof(float); i++) digest = digest * 31 + ((unsigned char *)sum)[i];
        if (rank == 0) printf("step %d\n", step);
        fflush(stdout);
    }
    printf("result of rank %d after %d steps: %016llx\n", rank, step, (unsigned long long)digest);
    finish();
    return 0;
}
