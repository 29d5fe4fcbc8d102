// Sums a vector over all ranks while the host does something else.
//
//     cc overlap.c $(pkg-config --cflags --libs outboard) -o overlap
//     outboard run --agents 2 -n 4 -- ./overlap
#include <outboard.h>
#include <stdio.h>
#include <stdlib.h>

static void check(outboard_status status) {
    if (status != OUTBOARD_OK) {
        fprintf(stderr, "%s: %s\n", outboard_status_name(status), outboard_error_message());
        exit(EXIT_FAILURE);
    }
}

int main(void) {
    const size_t count = 1 << 18;
    outboard_context *context;
    outboard_team *team;
    outboard_buffer *buffer;
    outboard_request *request;

    check(outboard_context_create(NULL, &context));
    check(outboard_team_create(context, NULL, &team));
    const int rank = outboard_team_rank(team), ranks = outboard_team_size(team);

    check(outboard_buffer_allocate(context, count * sizeof(float), &buffer));
    float *gradient = outboard_buffer_address(buffer);
    for (size_t i = 0; i < count; i++) {
        gradient[i] = (float)(rank + 1);
    }

    check(outboard_post(team,
                        OUTBOARD_CALL(.collective = OUTBOARD_ALLREDUCE, .dtype = OUTBOARD_F32, .op = OUTBOARD_SUM,
                                      .input = gradient, .output = gradient, .output_buffer = buffer, .count = count),
                        &request));
    // Compute here. The agents need no call to make progress.
    check(outboard_request_wait(request));
    check(outboard_request_free(request));

    size_t wrong = 0;
    for (size_t i = 0; i < count; i++) {
        wrong += gradient[i] != (float)(ranks * (ranks + 1) / 2);
    }
    printf("rank %d of %d: the sum is %g, with %zu wrong elements\n", rank, ranks, gradient[0], wrong);

    check(outboard_buffer_free(buffer));
    check(outboard_team_close(team));
    check(outboard_context_free(context));
    return wrong == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
