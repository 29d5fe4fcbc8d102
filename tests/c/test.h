// What the C tests share. Each test runs as every rank of a job; tests/e2e/c.rs starts them.
#define _GNU_SOURCE
#include <outboard.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

extern outboard_context *context;
extern outboard_team *team;
extern int rank, ranks;

#define CHECK(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "%s:%d: rank %d: %s\n", __FILE__, __LINE__, rank, #condition), _exit(1)))

// The call must give this status, and a message that contains these words.
#define FAILS(call, status, words) expect(call, status, words, __FILE__, __LINE__)
#define OK(call) FAILS(call, OUTBOARD_OK, "")

void expect(outboard_status got, outboard_status wanted, const char *words, const char *file, int line);

// Makes `context` and `team`, and ends them.
void join(const outboard_context_params *params);
void leave(void);

// Posts, waits and frees.
outboard_status run(outboard_team *on, const outboard_call *call);
// The sum of `value` over a team.
int64_t sum(outboard_team *on, int64_t value);
// Frees a request that has failed, once its buffers have come back.
void free_failed(outboard_request *request);

void collectives(void), persistent(void), any(void), teams(void), threads(void), forked(void);
void arguments(void), gpu_memory(void), mismatch(void), timeout(void), held_buffers(void);
void shrink(void), quiesce(void);
