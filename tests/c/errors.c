// Bad calls and failed teams.
#include "test.h"

#include <signal.h>
#include <sys/mman.h>

#define ALLREDUCE(...) OUTBOARD_CALL(.collective = OUTBOARD_ALLREDUCE, .dtype = OUTBOARD_F32, .op = OUTBOARD_SUM, __VA_ARGS__)
#define BAD(call, words) FAILS(call, OUTBOARD_ERROR_ARGUMENT, words)

void arguments(void) {
    BAD(outboard_context_create(NULL, NULL), "NULL");
    BAD(outboard_context_create(&(outboard_context_params){0}, &context), "sizeof(outboard_context_params)");
    BAD(outboard_context_create(&(outboard_context_params){.size = sizeof(outboard_context_params), .flags = 6}, &context),
        "flags is 0x6");
    BAD(outboard_context_create(OUTBOARD_CONTEXT_PARAMS(.progress = 9), &context), "progress is 9");
    BAD(outboard_context_create(OUTBOARD_CONTEXT_PARAMS(.threads = -1), &context), "threads is -1");
    BAD(outboard_context_create(OUTBOARD_CONTEXT_PARAMS(.agent = "\xff"), &context), "UTF-8");
    char absent[64];
    snprintf(absent, sizeof absent, "@outboard-test-absent-%d", getpid());
    FAILS(outboard_context_create(OUTBOARD_CONTEXT_PARAMS(.agent = absent), &context), OUTBOARD_ERROR_NO_AGENT, absent);
    FAILS(outboard_context_create(OUTBOARD_CONTEXT_PARAMS(.link = "string"), &context), OUTBOARD_ERROR_REFUSED, "string");
    CHECK(setenv("OUTBOARD_SPIN", "a while", 1) == 0);
    FAILS(outboard_context_create(NULL, &context), OUTBOARD_ERROR_SETTING, "OUTBOARD_SPIN");
    CHECK(unsetenv("OUTBOARD_SPIN") == 0 && context == NULL);
    join(NULL);

    outboard_team *no_team;
    BAD(outboard_team_create(NULL, NULL, &no_team), "context is NULL");
    BAD(outboard_team_create(context, OUTBOARD_TEAM_PARAMS(.ranks = 2), &no_team), "allgather is NULL");
    BAD(outboard_team_split(team, -2, 0, &no_team), "color is -2");
    BAD(outboard_team_close(NULL), "team is NULL");
    BAD(outboard_request_wait(NULL), "request is NULL");
    OK(outboard_request_free(NULL) | outboard_team_free(NULL) | outboard_buffer_free(NULL) | outboard_context_free(NULL));

    float in[8] = {1}, out[8];
    BAD(run(team, NULL), "call is NULL");
    BAD(run(team, OUTBOARD_CALL(.count = 1)), "collective is 0");
    BAD(run(team, OUTBOARD_CALL(.collective = OUTBOARD_BCAST)), "dtype is 0");
    BAD(run(team, OUTBOARD_CALL(.collective = OUTBOARD_SCAN, .dtype = OUTBOARD_F32)), "op is 0");
    BAD(run(team, OUTBOARD_CALL(.collective = OUTBOARD_SCAN, .dtype = OUTBOARD_F32, .op = OUTBOARD_BXOR)), "bxor");
    BAD(run(team, OUTBOARD_CALL(.collective = OUTBOARD_FAN_IN, .root = -1)), "root -1");
    BAD(run(team, OUTBOARD_CALL(.collective = OUTBOARD_BCAST, .dtype = OUTBOARD_F32, .input = in, .output = out)), "one buffer");
    BAD(run(team, ALLREDUCE(.output = out, .count = 1)), "input is NULL");
    BAD(run(team, ALLREDUCE(.input = in, .output = out, .count = (size_t)-1)), "negative count");
    BAD(run(team, ALLREDUCE(.input = in, .output = out, .count = (size_t)1 << 62)), "negative count");
    BAD(run(team, ALLREDUCE(.input = in, .output = in + 1, .count = 2)), "overlap");
    BAD(run(team, ALLREDUCE(.algorithm = 99)), "algorithm is 99");
    BAD(run(team, ALLREDUCE(.radix = 258)), "radix 258");
    BAD(run(team, ALLREDUCE(.flags = 2)), "flags");

    outboard_call gather = *OUTBOARD_CALL(.collective = OUTBOARD_ALLGATHERV, .dtype = OUTBOARD_F32, .input = in, .output = out);
    BAD(run(team, &gather), "output_counts is NULL");
    gather.output_counts = (size_t[]){1, 1};
    BAD(run(team, &gather), "needs 4");
    gather.count = 1;
    gather.output_offsets = (size_t[]){0, (size_t)-1};
    BAD(run(team, &gather), "negative count");

    outboard_context *other;
    outboard_buffer *buffer;
    OK(outboard_context_create(NULL, &other));
    FAILS(outboard_buffer_allocate(other, (size_t)-1, &buffer), OUTBOARD_ERROR_SYSTEM, "allocate");
    BAD(outboard_buffer_register(other, NULL, 8, &buffer), "address is NULL");
    OK(outboard_buffer_register(other, in, 4 * sizeof *in, &buffer));
    BAD(run(team, ALLREDUCE(.input = in, .input_buffer = buffer, .output = out, .count = 5)), "not all inside");
    BAD(run(team, ALLREDUCE(.input = in, .input_buffer = buffer, .output = out, .count = 4)), "this context");
    OK(outboard_context_free(other) | outboard_buffer_free(buffer));

    // The struct of a later release works unless its new field is set. None of the above has harmed the team.
    struct {
        outboard_call call;
        uint64_t added;
    } later = {*ALLREDUCE(.input = in, .output = out, .count = 1), 1};
    later.call.size = sizeof later;
    BAD(run(team, &later.call), "upgrade");
    later.added = 0;
    OK(run(team, &later.call));
    CHECK(out[0] == 2);
    leave();
}

// A GPU's driver reserves its addresses in the process like this.
void gpu_memory(void) {
    join(NULL);
    char *reserved = mmap(NULL, 16 << 20, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(reserved != MAP_FAILED);
    void *device = reserved + (4 << 20), *host = malloc(4 << 20);
    for (size_t count = 1; count <= 1 << 20; count *= 32) {
        FAILS(run(team, ALLREDUCE(.input = device, .output = host, .count = count)), OUTBOARD_ERROR_NOT_HOST_MEMORY, "GPU");
        FAILS(run(team, ALLREDUCE(.input = host, .output = device, .count = count)), OUTBOARD_ERROR_NOT_HOST_MEMORY, "GPU");
    }
    outboard_buffer *buffer;
    FAILS(outboard_buffer_register(context, device, 4096, &buffer), OUTBOARD_ERROR_NOT_HOST_MEMORY, "GPU");
    CHECK(sum(team, 1) == ranks);
    free(host);
    leave();
}

void mismatch(void) {
    join(NULL);
    float data[9] = {0};
    FAILS(run(team, ALLREDUCE(.input = data, .output = data, .count = 8 + (size_t)rank)), OUTBOARD_ERROR_MISMATCH,
          "length 36 bytes");
    FAILS(outboard_team_close(team), OUTBOARD_ERROR_MISMATCH, "length 32 bytes");
    OK(outboard_context_free(context));
}

void timeout(void) {
    join(NULL);
    outboard_team *slow;
    OK(outboard_team_dup(team, &slow));
    if (rank == 0) {
        FAILS(run(slow, OUTBOARD_CALL(.collective = OUTBOARD_BARRIER, .timeout_ms = 50)), OUTBOARD_ERROR_TIMEOUT, "timed out");
    }
    OK(outboard_barrier(team));
    OK(outboard_team_free(slow));
    leave();
}

// One rank, and the agent that `outboard run` started for it.
void held_buffers(void) {
    join(NULL);
    const pid_t agent = atoi(getenv("OUTBOARD_AGENT_PIDS"));
    outboard_buffer *buffer;
    OK(outboard_buffer_allocate(context, 1 << 20, &buffer));
    void *data = outboard_buffer_address(buffer);

    CHECK(agent > 0 && kill(agent, SIGSTOP) == 0);
    char command[96];
    snprintf(command, sizeof command, "grep -L ') T ' /proc/%d/task/*/stat | grep -q .", agent);
    while (system(command) == 0) {
    }
    outboard_request *request;
    OK(outboard_post(team, ALLREDUCE(.input = data, .output = data, .output_buffer = buffer, .count = 1 << 18), &request));
    OK(outboard_team_abort(team));
    FAILS(outboard_request_wait(request), OUTBOARD_ERROR_ABORTED, "rank 0 aborted");
    bool released = true;
    OK(outboard_request_is_released(request, &released));
    CHECK(!released);
    FAILS(outboard_request_free(request), OUTBOARD_ERROR_BUSY, "outboard_request_is_released");

    CHECK(kill(agent, SIGCONT) == 0);
    free_failed(request);
    FAILS(outboard_barrier(team), OUTBOARD_ERROR_ABORTED, "aborted");
    OK(outboard_buffer_free(buffer) | outboard_team_free(team) | outboard_context_free(context));
}
