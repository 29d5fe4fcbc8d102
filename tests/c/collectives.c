// Every collective, in place and not, on each kind of memory, against results that are worked out here.
#include "test.h"

enum { MAX_RANKS = 8, ELEMENTS = 1 << 16, UNTOUCHED = -7 };
enum memory { PLAIN, LIBRARY, REGISTERED };

static int64_t value(int of_rank, size_t index) {
    return (of_rank + 1) * 1000003 + (int64_t)index * (of_rank + 2);
}

static int64_t total(int below_rank, size_t index) {
    return below_rank == 0 ? 0 : total(below_rank - 1, index) + value(below_rank - 1, index);
}

// The blocks of the longer buffer of rank `at`. In a v collective some are empty, and they lie backwards with gaps.
static void lay_out(outboard_collective collective, size_t count, int at, size_t *counts, size_t *offsets) {
    const bool packed = collective == OUTBOARD_REDUCE_SCATTERV;
    const bool uneven = packed || collective == OUTBOARD_ALLGATHERV || collective == OUTBOARD_ALLTOALLV ||
                        collective == OUTBOARD_GATHERV || collective == OUTBOARD_SCATTERV;
    size_t end = 0;
    for (int r = 0; r < ranks; r++) {
        counts[r] = uneven ? count * (size_t)((r + (collective == OUTBOARD_ALLTOALLV ? at : 0)) % 3) : count;
        offsets[r] = uneven && !packed ? (size_t)(ranks - 1 - r) * (2 * count + 3) + 1 : end;
        end += counts[r];
    }
}

static void try(outboard_collective collective, size_t count, bool in_place, int64_t *const arrays[2],
                outboard_buffer *const buffers[2]) {
    static int64_t wanted[ELEMENTS];
    size_t counts[MAX_RANKS], offsets[MAX_RANKS], their_counts[MAX_RANKS], their_offsets[MAX_RANKS];
    lay_out(collective, count, rank, counts, offsets);
    const int root = ranks - 1;
    const size_t used = (size_t)ranks * (2 * count + 3) + 8, own = in_place ? offsets[rank] : 0;
    int64_t *input = arrays[0], *output = arrays[!in_place];
    for (size_t i = 0; i < used; i++) {
        output[i] = UNTOUCHED;
        input[i] = value(rank, i);
        wanted[i] = output[i];
    }
    outboard_call call = *OUTBOARD_CALL(.collective = collective, .dtype = OUTBOARD_I64, .op = OUTBOARD_SUM,
                                        .root = root, .input = input, .output = output, .count = counts[rank],
                                        .input_buffer = buffers[0], .output_buffer = buffers[!in_place]);
    switch (collective) {
    case OUTBOARD_BCAST:
        call.input = NULL;
        for (size_t i = 0; i < count; i++) {
            wanted[i] = value(root, i);
            output[i] = rank == root ? wanted[i] : UNTOUCHED;
        }
        break;
    case OUTBOARD_REDUCE:
    case OUTBOARD_ALLREDUCE:
    case OUTBOARD_SCAN:
    case OUTBOARD_EXSCAN: {
        const int below = collective == OUTBOARD_SCAN ? rank + 1 : collective == OUTBOARD_EXSCAN ? rank : ranks;
        const bool gets = below != 0 && (collective != OUTBOARD_REDUCE || rank == root);
        for (size_t i = 0; gets && i < count; i++) {
            wanted[i] = total(below, i);
        }
        call.output = gets ? output : NULL;
        break;
    }
    case OUTBOARD_ALLGATHER:
    case OUTBOARD_ALLGATHERV:
    case OUTBOARD_GATHER:
    case OUTBOARD_GATHERV: {
        const bool to_all = collective == OUTBOARD_ALLGATHER || collective == OUTBOARD_ALLGATHERV;
        if (!to_all && rank != root) {
            call.output = NULL;
            break;
        }
        call.output_counts = counts;
        call.output_offsets = offsets;
        for (int r = 0; r < ranks; r++) {
            for (size_t i = 0; i < counts[r]; i++) {
                wanted[offsets[r] + i] = value(r, in_place && (to_all || r == root) ? offsets[r] + i : i);
            }
        }
        break;
    }
    case OUTBOARD_REDUCE_SCATTER:
    case OUTBOARD_REDUCE_SCATTERV:
        call.input_counts = counts;
        for (size_t i = 0; i < counts[rank]; i++) {
            wanted[own + i] = total(ranks, offsets[rank] + i);
        }
        break;
    case OUTBOARD_SCATTER:
    case OUTBOARD_SCATTERV:
        call.input = rank == root ? input : NULL;
        call.input_counts = rank == root ? counts : NULL;
        call.input_offsets = rank == root ? offsets : NULL;
        for (size_t i = 0; i < counts[rank]; i++) {
            wanted[(rank == root ? own : 0) + i] = value(root, offsets[rank] + i);
        }
        break;
    case OUTBOARD_ALLTOALL:
    case OUTBOARD_ALLTOALLV:
        call.input_counts = in_place ? NULL : counts;
        call.input_offsets = call.output_offsets = offsets;
        call.output_counts = counts;
        for (int r = 0; r < ranks; r++) {
            lay_out(collective, count, r, their_counts, their_offsets);
            for (size_t i = 0; i < counts[r]; i++) {
                wanted[offsets[r] + i] = value(r, their_offsets[rank] + i);
            }
        }
        break;
    default:
        call = *OUTBOARD_CALL(.collective = collective, .root = root);
    }
    OK(run(team, &call));
    for (size_t i = 0; i < used; i++) {
        if (output[i] != wanted[i]) {
            fprintf(stderr, "collective %d, count %zu, in place %d, element %zu\n", collective, count, in_place, i);
        }
        CHECK(output[i] == wanted[i] && (in_place || input[i] == value(rank, i)));
    }
}

void collectives(void) {
    join(NULL);
    CHECK(ranks <= MAX_RANKS);
    for (enum memory memory = PLAIN; memory <= REGISTERED; memory++) {
        const size_t bytes = ELEMENTS * sizeof(int64_t);
        outboard_buffer *buffers[2] = {NULL, NULL};
        int64_t *arrays[2];
        for (int side = 0; side < 2; side++) {
            if (memory == LIBRARY) {
                OK(outboard_buffer_allocate(context, bytes, &buffers[side]));
            }
            arrays[side] = memory == LIBRARY ? outboard_buffer_address(buffers[side]) : calloc(1, bytes);
            if (memory == REGISTERED) {
                OK(outboard_buffer_register(context, arrays[side], bytes, &buffers[side]));
                CHECK(outboard_buffer_address(buffers[side]) == arrays[side]);
            }
        }
        // Nothing, a payload that rides in the descriptor, and one that is too large to be copied.
        const size_t counts[] = {0, 2, 2500};
        for (outboard_collective collective = OUTBOARD_BARRIER; collective <= OUTBOARD_EXSCAN; collective++) {
            for (int i = 0; i < 6; i++) {
                try(collective, counts[i / 2], i % 2, arrays, buffers);
            }
        }
        for (int side = 0; side < 2; side++) {
            OK(outboard_buffer_free(buffers[side]));
            free(memory == LIBRARY ? NULL : arrays[side]);
        }
    }

    OK(run(team, OUTBOARD_CALL(.collective = OUTBOARD_ALLREDUCE, .dtype = OUTBOARD_F32, .op = OUTBOARD_SUM)));
    struct {
        double value;
        int32_t index;
    } least = {.value = rank == 1 ? -0.5 : rank, .index = rank};
    OK(run(team, OUTBOARD_CALL(.collective = OUTBOARD_ALLREDUCE, .dtype = OUTBOARD_F64_INDEX, .op = OUTBOARD_MINLOC,
                               .input = &least, .output = &least, .count = 1, .algorithm = OUTBOARD_ALGORITHM_KNOMIAL,
                               .radix = 3, .timeout_ms = OUTBOARD_FOREVER)));
    CHECK(least.value == -0.5 && least.index == 1);

    char word[6] = "";
    outboard_request *request;
    OK(outboard_ibcast(team, rank == 1 ? strcpy(word, "hello") : word, sizeof word, OUTBOARD_U8, 1, &request));
    for (bool done = false; !done; usleep(100)) {
        OK(outboard_request_test(request, &done));
    }
    OK(outboard_request_free(request));
    CHECK(strcmp(word, "hello") == 0);
    leave();
}
