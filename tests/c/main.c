#include "test.h"

outboard_context *context;
outboard_team *team;
int rank, ranks;

void expect(outboard_status got, outboard_status wanted, const char *words, const char *file, int line) {
    if (got != wanted || !strstr(outboard_error_message(), words)) {
        fprintf(stderr, "%s:%d: rank %d: wanted %s \"%s\", got %s \"%s\"\n", file, line, rank,
                outboard_status_name(wanted), words, outboard_status_name(got), outboard_error_message());
        _exit(1);
    }
}

void join(const outboard_context_params *params) {
    OK(outboard_context_create(params, &context));
    OK(outboard_team_create(context, NULL, &team));
    rank = outboard_team_rank(team);
    ranks = outboard_team_size(team);
}

void leave(void) {
    // Handles may be freed in any order.
    OK(outboard_context_free(context));
    OK(outboard_team_close(team));
}

void free_failed(outboard_request *request) {
    for (bool released = false; !released; usleep(1000)) {
        OK(outboard_request_is_released(request, &released));
    }
    OK(outboard_request_free(request));
}

outboard_status run(outboard_team *on, const outboard_call *call) {
    outboard_request *request;
    outboard_status status = outboard_post(on, call, &request);
    if (status != OUTBOARD_OK) {
        CHECK(request == NULL);
    } else if ((status = outboard_request_wait(request)) != OUTBOARD_OK) {
        free_failed(request);
    } else {
        OK(outboard_request_free(request));
    }
    return status;
}

int64_t sum(outboard_team *on, int64_t value) {
    outboard_request *request;
    OK(outboard_iallreduce(on, &value, &value, 1, OUTBOARD_I64, OUTBOARD_SUM, &request));
    OK(outboard_request_wait(request));
    OK(outboard_request_free(request));
    return value;
}

// Programs that were built for the first release depend on these.
_Static_assert(offsetof(outboard_context_params, threads) == 36, "a field has moved");
_Static_assert(offsetof(outboard_team_params, timeout_ms) == 40, "a field has moved");
_Static_assert(offsetof(outboard_call, input) == 24 && offsetof(outboard_call, timeout_ms) == 104, "a field has moved");

static void version(void) {
    char text[32];
    const uint32_t number = outboard_version();
    snprintf(text, sizeof text, "%u.%u.%u", number / 1000000, number / 1000 % 1000, number % 1000);
    CHECK(number == OUTBOARD_VERSION && strcmp(text, outboard_version_string()) == 0);
    CHECK(strcmp(outboard_status_name(OUTBOARD_ERROR_TIMEOUT), "OUTBOARD_ERROR_TIMEOUT") == 0);
    CHECK(strcmp(outboard_status_name(-5), "unknown") == 0 && strcmp(outboard_error_message(), "") == 0);
}

#define TEST(name) {#name, name}

static const struct {
    const char *name;
    void (*body)(void);
} tests[] = {
    TEST(version),   TEST(collectives), TEST(persistent), TEST(teams),   TEST(threads),      TEST(forked),
    TEST(arguments), TEST(gpu_memory),  TEST(mismatch),   TEST(timeout), TEST(held_buffers), TEST(shrink),
    TEST(quiesce),   TEST(any),
};

int main(int argc, char **argv) {
    CHECK(argc == 2);
    // A test that hangs fails.
    alarm(300);
    for (size_t i = 0; i < sizeof tests / sizeof *tests; i++) {
        if (strcmp(tests[i].name, argv[1]) == 0) {
            tests[i].body();
            return 0;
        }
    }
    CHECK(!"there is such a test");
}
