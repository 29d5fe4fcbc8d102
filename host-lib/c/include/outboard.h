// outboard: non-blocking collectives that a DPU runs while the host computes. The manual is c.md.
// SPDX-License-Identifier: Apache-2.0
//
// Made by cbindgen from the Rust source. Do not edit it; run `cargo xtask header`.
//
// Rules for every function:
// - One that returns outboard_status gives OUTBOARD_OK or an error, which outboard_error_message() explains.
// - A pointer must be valid or NULL. NULL is an error unless the function says otherwise.
// - A handle may not be used during or after the call that frees it. Handles may be freed in any order.
// - In a forked child, the parent's handles give OUTBOARD_ERROR_FORKED, and the parent is not disturbed.
// - A struct of parameters starts with its own size, so that later releases can add fields. Zero the rest.

#ifndef OUTBOARD_H
#define OUTBOARD_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// The release of this header: major * 1000000 + minor * 1000 + patch.
#define OUTBOARD_VERSION 1000

// The color of a rank that joins no team in outboard_team_split.
#define OUTBOARD_NO_COLOR -1

// A flag: partial results of f16 and bf16 travel in their own type, at half the bytes and a rounding at each hop.
#define OUTBOARD_NARROW_PARTIALS 1

// A timeout that never ends.
#define OUTBOARD_FOREVER UINT64_MAX

// A library buffer, or registered memory. Calls that name it cost the host the same at any size.
typedef struct outboard_buffer outboard_buffer;

// A process's connection to its agent.
typedef struct outboard_context outboard_context;

// A collective that is running, has finished, or is set up to be started.
typedef struct outboard_request outboard_request;

// An ordered group of ranks. Every rank makes the same calls on it in the same order.
typedef struct outboard_team outboard_team;

// OUTBOARD_OK, or an OUTBOARD_ERROR_ code. Later releases may add codes.
typedef int32_t outboard_status;

// Who runs the collectives: an OUTBOARD_PROGRESS_ code. All give the same bits.
typedef int32_t outboard_progress;

// Which threads use a context and its handles: an OUTBOARD_THREADS_ code.
typedef int32_t outboard_threads;

// The parameters of a context. A string that is NULL comes from the variable named beside it.
typedef struct outboard_context_params {
    // sizeof(outboard_context_params).
    size_t size;
    // OUTBOARD_AGENT: a socket's path, @NAME or HOST:PORT, or a comma-separated list of them.
    const char *agent;
    // OUTBOARD_LINK: the host link.
    const char *link;
    // OUTBOARD_FABRIC: the fabric of teams that name none.
    const char *fabric;
    // Who runs the collectives.
    outboard_progress progress;
    // Which threads make calls.
    outboard_threads threads;
} outboard_context_params;

// The caller's own allgather, such as MPI_Allgather: it fills `all` with every rank's `bytes` bytes at `mine`, in
// rank order, and returns 0 on success. It must return normally, without longjmp or an exception.
typedef int (*outboard_allgather_fn)(const void *mine, void *all, size_t bytes, void *user_data);

// The parameters of a team.
typedef struct outboard_team_params {
    // sizeof(outboard_team_params).
    size_t size;
    // How the ranks find each other. If it is NULL, the team is all the ranks that the launcher started.
    outboard_allgather_fn allgather;
    // Passed to allgather, which is called only on this thread and only while the team forms.
    void *user_data;
    // With allgather: this rank.
    int rank;
    // With allgather: the number of ranks.
    int ranks;
    // The fabric's name in the agents' config, or NULL for the context's.
    const char *fabric;
    // How long a request may take, or OUTBOARD_FOREVER. 0 means OUTBOARD_TIMEOUT, or else 10 minutes.
    uint64_t timeout_ms;
} outboard_team_params;

// Where a team stands after outboard_team_quiesce. Operations are counted from the team's first, and the counts are
// the same on every rank.
typedef struct outboard_quiesced {
    // The caller sets it to sizeof(outboard_quiesced), and zeroes the rest.
    size_t size;
    // How many operations every rank had posted. They are complete on all ranks.
    uint64_t drained;
    // The most that any rank has posted. Those past `drained` are held, and their outputs are unspecified.
    uint64_t most_posted;
    // One more than the last operation that is complete on any rank.
    uint64_t most_completed;
    // From this rank's call until all ranks had called.
    uint64_t agree_ns;
    // From then until nothing moved anywhere.
    uint64_t drain_ns;
} outboard_quiesced;

// What a team does together: OUTBOARD_BARRIER to OUTBOARD_EXSCAN.
typedef int32_t outboard_collective;

// The type of an element: OUTBOARD_I8 to OUTBOARD_F64_INDEX.
typedef int32_t outboard_dtype;

// A reduction operator: OUTBOARD_SUM to OUTBOARD_MAXLOC.
typedef int32_t outboard_op;

// How the agents run a collective: an OUTBOARD_ALGORITHM_ code.
typedef int32_t outboard_algorithm;

// One rank's part of a collective. Fields that the collective does not use on this rank are ignored.
//
// The same pointer as input and output means in place. Where the two differ in length it points to the longer, and
// the other is this rank's own block of it.
typedef struct outboard_call {
    // sizeof(outboard_call).
    size_t size;
    // What to do.
    outboard_collective collective;
    // The type of the elements.
    outboard_dtype dtype;
    // The operator of a reduction.
    outboard_op op;
    // The root of a rooted collective.
    int root;
    // What this rank supplies. A broadcast takes one buffer, as the input, the output or both.
    const void *input;
    // Where its result goes.
    void *output;
    // The elements of the vector, or of one rank's block. In a v collective it is this rank's own block.
    size_t count;
    // The buffer that the input lies in, or NULL for plain memory.
    const struct outboard_buffer *input_buffer;
    // The buffer that the output lies in, or NULL for plain memory. In place, either handle is enough.
    const struct outboard_buffer *output_buffer;
    // The elements of each rank's block of the input: for alltoallv (NULL means in place), reduce-scatterv and the
    // root of scatterv. Tables are read only during the call.
    const size_t *input_counts;
    // The element at which each of those blocks starts, or NULL if they lie end to end, as reduce-scatterv's must.
    const size_t *input_offsets;
    // The elements of each rank's block of the output: for alltoallv, allgatherv and the root of gatherv.
    const size_t *output_counts;
    // The element at which each of those blocks starts, or NULL if they lie end to end.
    const size_t *output_offsets;
    // The algorithm.
    outboard_algorithm algorithm;
    // The k of a k-nomial or k-ary tree, from 2 to 64, or 0 for the default.
    uint16_t radix;
    // OUTBOARD_NARROW_PARTIALS, or 0.
    uint16_t flags;
    // How long it may take, or OUTBOARD_FOREVER. 0 means the team's timeout.
    uint64_t timeout_ms;
} outboard_call;

// Success.
#define OUTBOARD_OK 0

// An argument is wrong. Nothing was posted, and the team is unharmed.
#define OUTBOARD_ERROR_ARGUMENT 1

// An environment variable or a parameter has a value that cannot be used.
#define OUTBOARD_ERROR_SETTING 2

// The memory is a GPU's, or is not mapped. Nothing was posted.
#define OUTBOARD_ERROR_NOT_HOST_MEMORY 3

// The request is still running, or another thread is using it, or too many are in flight. Try again later.
#define OUTBOARD_ERROR_BUSY 4

// The handle belongs to the parent process.
#define OUTBOARD_ERROR_FORKED 5

// The system or a quota refused a resource.
#define OUTBOARD_ERROR_SYSTEM 6

// No agent answered.
#define OUTBOARD_ERROR_NO_AGENT 7

// The agent answered, and said no.
#define OUTBOARD_ERROR_REFUSED 8

// This rank's own agent has died, dropped it, or stopped answering. Make a new context.
#define OUTBOARD_ERROR_AGENT_LOST 9

// The team could not form.
#define OUTBOARD_ERROR_FORMATION 10

// The team has failed: the ranks' calls do not match.
#define OUTBOARD_ERROR_MISMATCH 11

// The team has failed: a rank or its agent has died, left or become unreachable.
#define OUTBOARD_ERROR_PEER_LOST 12

// The team has failed: a rank is late.
#define OUTBOARD_ERROR_TIMEOUT 13

// The team has failed: a rank aborted it.
#define OUTBOARD_ERROR_ABORTED 14

// The team has failed for another reason.
#define OUTBOARD_ERROR_TEAM_FAILED 15

// A shrink has left this rank out, or may have: it was late, or cannot reach a majority of the agents.
#define OUTBOARD_ERROR_EXCLUDED 16

// A fault in the library itself. Do not use the call's handles again, and please report the message.
#define OUTBOARD_ERROR_INTERNAL 17

// Nobody leaves before everybody has entered.
#define OUTBOARD_BARRIER 1

// Every rank gets the reduction of all inputs.
#define OUTBOARD_ALLREDUCE 2

// Every rank gets the root's buffer.
#define OUTBOARD_BCAST 3

// The root gets the reduction of all inputs.
#define OUTBOARD_REDUCE 4

// Every rank gets every rank's block.
#define OUTBOARD_ALLGATHER 5

// OUTBOARD_ALLGATHER with a length for each rank.
#define OUTBOARD_ALLGATHERV 6

// Rank i gets block i of the reduction.
#define OUTBOARD_REDUCE_SCATTER 7

// OUTBOARD_REDUCE_SCATTER with a length for each rank.
#define OUTBOARD_REDUCE_SCATTERV 8

// Rank i gets block i of every rank.
#define OUTBOARD_ALLTOALL 9

// OUTBOARD_ALLTOALL with a length for each pair of ranks.
#define OUTBOARD_ALLTOALLV 10

// The root gets every rank's block.
#define OUTBOARD_GATHER 11

// OUTBOARD_GATHER with a length for each rank.
#define OUTBOARD_GATHERV 12

// Rank i gets block i of the root.
#define OUTBOARD_SCATTER 13

// OUTBOARD_SCATTER with a length for each rank.
#define OUTBOARD_SCATTERV 14

// The root does not leave before everybody has entered.
#define OUTBOARD_FAN_IN 15

// Nobody leaves before the root has entered.
#define OUTBOARD_FAN_OUT 16

// Rank i gets the reduction of ranks 0 to i.
#define OUTBOARD_SCAN 17

// Rank i gets the reduction of ranks 0 to i - 1; rank 0's output is left alone.
#define OUTBOARD_EXSCAN 18

// int8_t.
#define OUTBOARD_I8 1

// int16_t.
#define OUTBOARD_I16 2

// int32_t.
#define OUTBOARD_I32 3

// int64_t.
#define OUTBOARD_I64 4

// uint8_t.
#define OUTBOARD_U8 5

// uint16_t.
#define OUTBOARD_U16 6

// uint32_t.
#define OUTBOARD_U32 7

// uint64_t.
#define OUTBOARD_U64 8

// IEEE half precision.
#define OUTBOARD_F16 9

// bfloat16.
#define OUTBOARD_BF16 10

// float.
#define OUTBOARD_F32 11

// double.
#define OUTBOARD_F64 12

// float _Complex.
#define OUTBOARD_COMPLEX_F32 13

// double _Complex.
#define OUTBOARD_COMPLEX_F64 14

// struct { int32_t value; int32_t index; }
#define OUTBOARD_I32_INDEX 15

// struct { int64_t value; int32_t index; }
#define OUTBOARD_I64_INDEX 16

// struct { float value; int32_t index; }
#define OUTBOARD_F32_INDEX 17

// struct { double value; int32_t index; }
#define OUTBOARD_F64_INDEX 18

// The sum. Integers wrap.
#define OUTBOARD_SUM 1

// The product. Integers wrap.
#define OUTBOARD_PROD 2

// The least. NaN propagates, and -0 is less than +0.
#define OUTBOARD_MIN 3

// The greatest. NaN propagates, and +0 is greater than -0.
#define OUTBOARD_MAX 4

// The sum divided by the number of contributions; for integers, toward zero.
#define OUTBOARD_AVG 5

// 1 if no input is zero, else 0.
#define OUTBOARD_LAND 6

// 1 if any input is not zero, else 0.
#define OUTBOARD_LOR 7

// 1 if an odd number of inputs are not zero, else 0.
#define OUTBOARD_LXOR 8

// Bitwise and.
#define OUTBOARD_BAND 9

// Bitwise or.
#define OUTBOARD_BOR 10

// Bitwise exclusive or.
#define OUTBOARD_BXOR 11

// The least value with its index; of equal values, the lowest index.
#define OUTBOARD_MINLOC 12

// The greatest value with its index; of equal values, the lowest index.
#define OUTBOARD_MAXLOC 13

// Chosen by size and team, from the team's tuning table.
#define OUTBOARD_ALGORITHM_AUTO 0

// A k-nomial tree.
#define OUTBOARD_ALGORITHM_KNOMIAL 1

// OUTBOARD_ALGORITHM_KNOMIAL with k = 2.
#define OUTBOARD_ALGORITHM_BINOMIAL 2

// A k-ary tree.
#define OUTBOARD_ALGORITHM_RADIX 3

// Two binary trees that carry half the data each.
#define OUTBOARD_ALGORITHM_DOUBLE_TREE 4

// Each vertex sends to the next.
#define OUTBOARD_ALGORITHM_RING 5

// Exchanges over distances 1, 2, 4 and so on.
#define OUTBOARD_ALGORITHM_RECURSIVE_DOUBLING 6

// Scatters or reduce-scatters, then allgathers.
#define OUTBOARD_ALGORITHM_SCATTER_GATHER 7

// Each block goes straight to the vertex that wants it.
#define OUTBOARD_ALGORITHM_DIRECT 8

// Blocks are forwarded over distances that are powers of two.
#define OUTBOARD_ALGORITHM_BRUCK 9

// As the variable OUTBOARD_PROGRESS says, or else offload.
#define OUTBOARD_PROGRESS_DEFAULT 0

// The agent does.
#define OUTBOARD_PROGRESS_OFFLOAD 1

// The lowest rank of each machine does, inside test and wait.
#define OUTBOARD_PROGRESS_HOST 2

// A thread in that rank does.
#define OUTBOARD_PROGRESS_THREAD 3

// Any, at the same time. A call on a request that another thread is inside gives OUTBOARD_ERROR_BUSY.
#define OUTBOARD_THREADS_MULTIPLE 0

// One at a time, so requests are not guarded. Any thread may still call outboard_team_abort.
#define OUTBOARD_THREADS_SINGLE 1

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The release of the library that is loaded, in the form of OUTBOARD_VERSION.
uint32_t outboard_version(void);

// The same as text, such as "0.1.0".
const char *outboard_version_string(void);

// What went wrong in this thread's last failed call, and what to do about it. It is never NULL, and is valid until
// the thread's next failed call or its end.
const char *outboard_error_message(void);

// The name of a code, such as "OUTBOARD_ERROR_TIMEOUT". It is never NULL, and is always valid.
const char *outboard_status_name(outboard_status status);

// Makes a context, and in offload mode connects it to the agent. params may be NULL.
outboard_status outboard_context_create(const struct outboard_context_params *params,
                                        struct outboard_context **context);

// Frees a context, or does nothing with NULL. The connection ends with its last team, buffer and request.
outboard_status outboard_context_free(struct outboard_context *context);

// Allocates a library buffer of zeros, aligned to a page. In the host and thread modes, form a team first.
// A forked child does not inherit its memory.
outboard_status outboard_buffer_allocate(const struct outboard_context *context,
                                         size_t bytes,
                                         struct outboard_buffer **buffer);

// Registers the application's own memory. It must stay mapped and writable until the handle, and every request
// that names it, has been freed.
outboard_status outboard_buffer_register(const struct outboard_context *context,
                                         void *address,
                                         size_t bytes,
                                         struct outboard_buffer **buffer);

// The buffer's first byte. It is NULL if the handle is NULL or the parent process's.
void *outboard_buffer_address(const struct outboard_buffer *buffer);

// Frees a library buffer or ends a registration, once no request names it. It does nothing with NULL.
outboard_status outboard_buffer_free(struct outboard_buffer *buffer);

// Forms a team. All its ranks call this, and it returns when they have. params may be NULL.
outboard_status outboard_team_create(const struct outboard_context *context,
                                     const struct outboard_team_params *params,
                                     struct outboard_team **team);

// This rank, or -1 if the team is NULL.
int outboard_team_rank(const struct outboard_team *team);

// The number of ranks, or -1 if the team is NULL.
int outboard_team_size(const struct outboard_team *team);

// Forms a team of the ranks that give the same color, ordered by key and then by rank. Every rank calls it, and one
// that gives OUTBOARD_NO_COLOR gets NULL.
outboard_status outboard_team_split(const struct outboard_team *team,
                                    int color,
                                    int64_t key,
                                    struct outboard_team **part);

// Forms another team of the same ranks, whose calls are ordered apart from this one's. Every rank calls it.
outboard_status outboard_team_dup(const struct outboard_team *team, struct outboard_team **copy);

// Fails the team on every rank. It returns at once, and this rank's requests fail promptly even if its agent does
// not answer. Ask outboard_request_is_released before using their memory again.
outboard_status outboard_team_abort(const struct outboard_team *team);

// Waits until every rank has closed the team, and frees it, also on an error. It fails if the team has, so it is
// where a rank whose own parts all succeeded learns that the calls did not match.
outboard_status outboard_team_close(struct outboard_team *team);

// Frees a team without waiting for the other ranks, or does nothing with NULL. It closes with its last request.
outboard_status outboard_team_free(struct outboard_team *team);

// Forms a team of the ranks that survive this one, in their old order. Every survivor calls it, and all get the same
// team. It aborts this team if that has not failed; free it as usual. Ranks that have not called patience_ms after
// the first are left out; 0 means the team's timeout.
outboard_status outboard_team_shrink(const struct outboard_team *team,
                                     uint64_t patience_ms,
                                     struct outboard_team **survivors);

// For a team that outboard_team_shrink made: the number that `rank` had in the team before. Otherwise -1.
int outboard_team_former_rank(const struct outboard_team *team, int rank);

// Finishes the operations that every rank has posted, and holds the rest. From its return until every rank has called
// outboard_team_resume, nothing touches this team's buffers, so a checkpoint is safe. Every rank calls it. report may
// be NULL.
outboard_status outboard_team_quiesce(const struct outboard_team *team,
                                      struct outboard_quiesced *report);

// Waits until every rank has called it, and lets the held operations go on.
outboard_status outboard_team_resume(const struct outboard_team *team);

// Posts any collective. Leave its input unchanged and its output untouched until the request has finished, or after
// an error until outboard_request_is_released says so.
outboard_status outboard_post(const struct outboard_team *team,
                              const struct outboard_call *call,
                              struct outboard_request **request);

// Sets a collective up, for outboard_request_start to post many times. That concerns only this rank. Its memory must
// stay mapped until the request is freed.
outboard_status outboard_persistent(const struct outboard_team *team,
                                    const struct outboard_call *call,
                                    struct outboard_request **request);

// outboard_post for an allreduce of plain memory.
outboard_status outboard_iallreduce(const struct outboard_team *team,
                                    const void *input,
                                    void *output,
                                    size_t count,
                                    outboard_dtype dtype,
                                    outboard_op op,
                                    struct outboard_request **request);

// outboard_post for a broadcast of plain memory.
outboard_status outboard_ibcast(const struct outboard_team *team,
                                void *data,
                                size_t count,
                                outboard_dtype dtype,
                                int root,
                                struct outboard_request **request);

// Waits until every rank has entered.
outboard_status outboard_barrier(const struct outboard_team *team);

// Posts a persistent request. Starts count in the order of the team's calls like any other.
outboard_status outboard_request_start(struct outboard_request *request);

// Says whether it has finished, and gives its error if it has failed. In offload mode it needs no call to make
// progress. The output is valid once done is true, which it is only with OUTBOARD_OK.
outboard_status outboard_request_test(struct outboard_request *request,
                                      bool *done);

// Waits until it has finished or failed, spinning briefly and then sleeping. It does not free the request.
outboard_status outboard_request_wait(struct outboard_request *request);

// outboard_request_test, after waiting for at most timeout_ms. The request goes on if it has not finished.
outboard_status outboard_request_wait_timeout(struct outboard_request *request,
                                              uint64_t timeout_ms,
                                              bool *done);

// Waits for at most timeout_ms until one of count requests has finished or failed. It sets index to the first that
// has, and returns that request's status. It skips NULL entries, so replace a request with NULL once it is dealt with.
// If none ends in time, or all are NULL, index is count. It frees no request.
outboard_status outboard_request_wait_any(struct outboard_request *const *requests,
                                          size_t count,
                                          uint64_t timeout_ms,
                                          size_t *index);

// Says whether its buffers have come back: nothing will touch them again. That is so once it has finished. After a
// failure it can take until the agent has acknowledged, has lost access or is known to be dead.
outboard_status outboard_request_is_released(struct outboard_request *request,
                                             bool *released);

// Frees a request, or does nothing with NULL. If its buffers have not come back it gives OUTBOARD_ERROR_BUSY, and
// the request stays valid.
outboard_status outboard_request_free(struct outboard_request *request);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* OUTBOARD_H */

#ifndef __cplusplus
// Each makes a pointer to a struct with its size set, the given fields, and zeros in the others:
//     outboard_post(team, OUTBOARD_CALL(.collective = OUTBOARD_BARRIER), &request);
#define OUTBOARD_CALL(...) (&(outboard_call){.size = sizeof(outboard_call), __VA_ARGS__})
#define OUTBOARD_CONTEXT_PARAMS(...) (&(outboard_context_params){.size = sizeof(outboard_context_params), __VA_ARGS__})
#define OUTBOARD_TEAM_PARAMS(...) (&(outboard_team_params){.size = sizeof(outboard_team_params), __VA_ARGS__})
#endif
