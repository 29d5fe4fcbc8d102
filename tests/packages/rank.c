// A rank for service.sh. It joins, says so, and runs an allreduce of plain memory once the named file exists.
#include <outboard.h>
#include <stdio.h>
#include <unistd.h>

enum { COUNT = 50000 };
static int32_t data[COUNT];

int main(int argc, char **argv) {
    outboard_context *context;
    outboard_team *team;
    outboard_request *request;
    if (argc != 2 || outboard_context_create(NULL, &context) || outboard_team_create(context, NULL, &team)) {
        return fprintf(stderr, "cannot join: %s\n", outboard_error_message()), 1;
    }
    puts("joined");
    fflush(stdout);
    while (access(argv[1], F_OK) != 0) {
        usleep(100000);
    }
    for (int i = 0; i < COUNT; i++) {
        data[i] = i + outboard_team_rank(team);
    }
    if (outboard_iallreduce(team, data, data, COUNT, OUTBOARD_I32, OUTBOARD_SUM, &request) ||
        outboard_request_wait(request) || outboard_request_free(request) || outboard_team_close(team)) {
        return fprintf(stderr, "the allreduce failed: %s\n", outboard_error_message()), 1;
    }
    for (int i = 0; i < COUNT; i++) {
        if (data[i] != 2 * i + 1) {
            return fprintf(stderr, "element %d is %d\n", i, data[i]), 1;
        }
    }
    return outboard_context_free(context);
}
