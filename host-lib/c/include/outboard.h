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

// A flag of a context: plain memory that is used again gets huge pages and keeps its registration, so the agent's key
// to it outlives the call. Without the flag, the environment variable OUTBOARD_MEMORY_CACHE decides.
#define OUTBOARD_CACHE_MEMORY 1

// The color of a rank that joins no team in outboard_team_split.
#define OUTBOARD_NO_COLOR -1

// A flag that lets partial results of f16 and bf16 travel in their own type instead of f32. That halves the bytes
// sent, but rounds at each hop.
#define OUTBOARD_NARROW_PARTIALS 1

// A timeout that never ends.
#define OUTBOARD_FOREVER UINT64_MAX

// A library buffer, or registered memory. The agent already has access to it, so posting a call on it costs the
// host the same at any size.
typedef struct outboard_buffer outboard_buffer;

// A process's connection to its agent.
typedef struct outboard_context outboard_context;

// A collective that is running, has finished, or is set up to be started.
typedef struct outboard_request outboard_request;

// An ordered group of ranks. Every rank makes the same calls on it in the same order.
typedef struct outboard_team outboard_team;

// OUTBOARD_OK, or an OUTBOARD_ERROR_ code. Later releases may add codes.
typedef int32_t outboard_status;

// The progress mode, which says who runs the collectives: an OUTBOARD_PROGRESS_ code. All modes give bit-identical
// results.
typedef int32_t outboard_progress;

// Which threads use a context and its handles: an OUTBOARD_THREADS_ code.
typedef int32_t outboard_threads;

// The parameters of a context. A string that is NULL is taken from the environment variable that its comment
// names.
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
    // OUTBOARD_CACHE_MEMORY, or 0.
    uint64_t flags;
} outboard_context_params;

// The caller's own allgather, such as MPI_Allgather: it fills `all` with every rank's `bytes` bytes at `mine`, in
// rank order, and returns 0 on success. It must return normally, without longjmp or an exception.
typedef int (*outboard_allgather_fn)(const void *mine, void *all, size_t bytes, void *user_data);

// Who does the part of a collective that stays inside a node: an OUTBOARD_COMBINE_ code. All give bit-identical results.
typedef int64_t outboard_combine;

// The parameters of a team.
typedef struct outboard_team_params {
    // sizeof(outboard_team_params).
    size_t size;
    // How the ranks find each other. If it is NULL, the team is all the ranks that the launcher started.
    outboard_allgather_fn allgather;
    // Passed to allgather, which is called only on this thread and only while the team forms.
    void *user_data;
    // This rank's number, if allgather is set.
    int rank;
    // The number of ranks, if allgather is set.
    int ranks;
    // The fabric's name in the agents' config, or NULL for the context's.
    const char *fabric;
    // How long a request may take, or OUTBOARD_FOREVER. 0 means OUTBOARD_TIMEOUT, or else 10 minutes.
    uint64_t timeout_ms;
    // Who does the part of a collective that stays inside a node.
    outboard_combine combine;
} outboard_team_params;

// The state of a team after outboard_team_quiesce. Operations are counted from the team's first, and the counts
// are the same on every rank.
typedef struct outboard_quiesced {
    // The caller sets it to sizeof(outboard_quiesced), and zeroes the rest.
    size_t size;
    // How many operations every rank had posted. They are complete on all ranks.
    uint64_t drained;
    // The greatest number of operations that any rank has posted. Those after `drained` are held, and their
    // outputs are unspecified.
    uint64_t most_posted;
    // One more than the last operation that is complete on any rank.
    uint64_t most_completed;
    // The time from this rank's call until all ranks had called.
    uint64_t agree_ns;
    // The further time until all data movement had stopped on all ranks.
    uint64_t drain_ns;
} outboard_quiesced;

// What a team does together: OUTBOARD_BARRIER to OUTBOARD_EXSCAN.
typedef int32_t outboard_collective;

// The type of an element: OUTBOARD_I8 to OUTBOARD_F64_PAIR.
typedef int32_t outboard_dtype;

// A reduction operator: OUTBOARD_SUM to OUTBOARD_MAXLOC.
typedef int32_t outboard_op;

// How the agents run a collective: an OUTBOARD_ALGORITHM_ code.
typedef int32_t outboard_algorithm;

// One rank's part of a collective. Fields that the collective does not use on this rank are ignored.
//
// If input and output are the same pointer, the call is in place. If the two differ in length, as in an allgather,
// the pointer is to the longer one, and the shorter one is this rank's own block of it.
typedef struct outboard_call {
    // sizeof(outboard_call).
    size_t size;
    // The collective to run.
    outboard_collective collective;
    // The type of the elements.
    outboard_dtype dtype;
    // The operator of a reduction.
    outboard_op op;
    // The root of a rooted collective.
    int root;
    // What this rank supplies. A broadcast takes one buffer, as the input, the output or both.
    const void *input;
    // Where this rank's result goes.
    void *output;
    // The number of elements in the vector, or in one rank's block. In a v collective, such as allgatherv, it is
    // the number in this rank's own block.
    size_t count;
    // The buffer that the input lies in, or NULL for plain memory.
    const struct outboard_buffer *input_buffer;
    // The buffer that the output lies in, or NULL for plain memory. In place, either handle is enough.
    const struct outboard_buffer *output_buffer;
    // The number of elements in each rank's block of the input: for alltoallv (where NULL means in place),
    // reduce-scatterv and the root of scatterv. The arrays of counts and offsets are read only during the call.
    const size_t *input_counts;
    // The element at which each of those blocks starts, or NULL if they lie end to end, as reduce-scatterv's must.
    const size_t *input_offsets;
    // The number of elements in each rank's block of the output: for alltoallv, allgatherv and the root of
    // gatherv.
    const size_t *output_counts;
    // The element at which each of those blocks starts, or NULL if they lie end to end.
    const size_t *output_offsets;
    // The algorithm.
    outboard_algorithm algorithm;
    // The k of a k-nomial or k-ary tree, from 2 to 64, or 0 for the default.
    uint16_t radix;
    // OUTBOARD_NARROW_PARTIALS, or 0.
    uint16_t flags;
    // How long the request may take, or OUTBOARD_FOREVER. 0 means the team's timeout.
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

// The agent answered, but refused the request.
#define OUTBOARD_ERROR_REFUSED 8

// This rank's own agent has died, has disconnected the rank, or has stopped answering. Make a new context.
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

// A shrink has left this rank out, or may have done so: the rank called too late, or its agent cannot reach a
// majority of the agents.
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

// struct { float value; float index; }
#define OUTBOARD_F32_PAIR 19

// struct { double value; double index; }
#define OUTBOARD_F64_PAIR 20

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

// Each node sends to the next. A node is the ranks of a team that share one agent.
#define OUTBOARD_ALGORITHM_RING 5

// Exchanges over distances 1, 2, 4 and so on.
#define OUTBOARD_ALGORITHM_RECURSIVE_DOUBLING 6

// Scatters or reduce-scatters, then allgathers.
#define OUTBOARD_ALGORITHM_SCATTER_GATHER 7

// Each block goes straight to the node that needs it.
#define OUTBOARD_ALGORITHM_DIRECT 8

// Blocks are forwarded over distances that are powers of two.
#define OUTBOARD_ALGORITHM_BRUCK 9

// The mode that the environment variable OUTBOARD_PROGRESS names, or else offload.
#define OUTBOARD_PROGRESS_DEFAULT 0

// The agent runs the collectives.
#define OUTBOARD_PROGRESS_OFFLOAD 1

// The lowest rank of each machine runs them, inside test and wait.
#define OUTBOARD_PROGRESS_HOST 2

// A progress thread in the lowest rank of each machine runs them.
#define OUTBOARD_PROGRESS_THREAD 3

// Any threads may make calls at the same time. A call on a request that another thread is using returns
// OUTBOARD_ERROR_BUSY.
#define OUTBOARD_THREADS_MULTIPLE 0

// Only one thread makes calls at a time, so requests are not guarded against concurrent use. Any thread may still
// call outboard_team_abort.
#define OUTBOARD_THREADS_SINGLE 1

// What the environment variable OUTBOARD_COMBINE names, or else the agent.
#define OUTBOARD_COMBINE_DEFAULT 0

// The agent does it, and a rank's work does not grow with the data.
#define OUTBOARD_COMBINE_AGENT 1

// The ranks do it, inside post, test and wait.
#define OUTBOARD_COMBINE_HOST 2

// The ranks do it in calls that they wait for at once, and the agent in calls that they overlap with other work.
#define OUTBOARD_COMBINE_AUTO 3

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The release of the library that is loaded, in the form of OUTBOARD_VERSION.
uint32_t outboard_version(void);

// The release of the library that is loaded, as text such as "0.1.0".
const char *outboard_version_string(void);

// Returns a message that says what went wrong in this thread's last failed call, and what to do about it. The
// pointer is never NULL, and is valid until the thread's next failed call or until the thread exits.
const char *outboard_error_message(void);

// The name of a code, such as "OUTBOARD_ERROR_TIMEOUT". It is never NULL, and is always valid.
const char *outboard_status_name(outboard_status status);

// Makes a context, and in offload mode connects it to the agent. params may be NULL.
outboard_status outboard_context_create(const struct outboard_context_params *params,
                                        struct outboard_context **context);

// Frees a context. A NULL handle is ignored. The connection to the agent ends once the context's teams, buffers
// and requests have been freed too.
outboard_status outboard_context_free(struct outboard_context *context);

// Allocates a library buffer of zeros, aligned to a page. In the host and thread modes, form a team first.
// A forked child gets its own copy of the memory.
outboard_status outboard_buffer_allocate(const struct outboard_context *context,
                                         size_t bytes,
                                         struct outboard_buffer **buffer);

// Registers the application's own memory. It must stay mapped and writable until the handle, and every request
// that names it, has been freed.
outboard_status outboard_buffer_register(const struct outboard_context *context,
                                         void *address,
                                         size_t bytes,
                                         struct outboard_buffer **buffer);

// Returns the address of the buffer's first byte, or NULL if the handle is NULL or was inherited through fork.
void *outboard_buffer_address(const struct outboard_buffer *buffer);

// Frees a library buffer or ends a registration. If a request still uses the buffer, that happens when the request
// is freed. A NULL handle is ignored.
outboard_status outboard_buffer_free(struct outboard_buffer *buffer);

// Forms a team. All its ranks call this, and it returns when they have. params may be NULL.
outboard_status outboard_team_create(const struct outboard_context *context,
                                     const struct outboard_team_params *params,
                                     struct outboard_team **team);

// This rank's number in the team, or -1 if the team is NULL.
int outboard_team_rank(const struct outboard_team *team);

// The number of ranks, or -1 if the team is NULL.
int outboard_team_size(const struct outboard_team *team);

// Forms a team of the ranks that give the same color, ordered by key and then by rank. Every rank calls it, and one
// that gives OUTBOARD_NO_COLOR gets NULL.
outboard_status outboard_team_split(const struct outboard_team *team,
                                    int color,
                                    int64_t key,
                                    struct outboard_team **part);

// Forms another team of the same ranks. The new team has its own order of calls, independent of this team's. Every
// rank calls it.
outboard_status outboard_team_dup(const struct outboard_team *team,
                                  struct outboard_team **copy);

// Fails the team on every rank. It returns at once, and this rank's requests fail promptly even if its agent does
// not answer. Ask outboard_request_is_released before using their memory again.
outboard_status outboard_team_abort(const struct outboard_team *team);

// Waits until every rank has closed the team, and frees it, even on an error. It returns an error if the team has
// failed. A rank whose own requests all succeeded may learn only here that the ranks' calls did not match.
outboard_status outboard_team_close(struct outboard_team *team);

// Frees a team without waiting for the other ranks. A NULL handle is ignored. The team is closed once its last
// request has been freed.
outboard_status outboard_team_free(struct outboard_team *team);

// Forms a new team of this team's surviving ranks, in their old order. Every survivor calls it, and all get the
// same team. If the old team has not failed yet, the call aborts it. The old team must still be freed. Ranks that
// have not called within patience_ms of the first caller are left out; 0 means the team's timeout.
outboard_status outboard_team_shrink(const struct outboard_team *team,
                                     uint64_t patience_ms,
                                     struct outboard_team **survivors);

// If outboard_team_shrink made this team, returns the number that `rank` had in the old team. Otherwise returns
// -1.
int outboard_team_former_rank(const struct outboard_team *team,
                              int rank);

// Finishes the operations that every rank has posted, and holds the rest. From its return until every rank has called
// outboard_team_resume, nothing touches this team's buffers, so a checkpoint is safe. Every rank calls it. report may
// be NULL.
outboard_status outboard_team_quiesce(const struct outboard_team *team,
                                      struct outboard_quiesced *report);

// Waits until every rank has called this function, and lets the held operations continue.
outboard_status outboard_team_resume(const struct outboard_team *team);

// Posts any collective. Leave its input unchanged and its output untouched until the request has finished, or after
// an error until outboard_request_is_released says so.
outboard_status outboard_post(const struct outboard_team *team,
                              const struct outboard_call *call,
                              struct outboard_request **request);

// Sets up a collective that outboard_request_start can post many times. Setting up is local, and involves no other
// rank. The collective's memory must stay mapped until the request is freed.
outboard_status outboard_persistent(const struct outboard_team *team,
                                    const struct outboard_call *call,
                                    struct outboard_request **request);

// A short form of outboard_post for an allreduce of plain memory, which is memory that has no outboard_buffer.
outboard_status outboard_iallreduce(const struct outboard_team *team,
                                    const void *input,
                                    void *output,
                                    size_t count,
                                    outboard_dtype dtype,
                                    outboard_op op,
                                    struct outboard_request **request);

// A short form of outboard_post for a broadcast of plain memory.
outboard_status outboard_ibcast(const struct outboard_team *team,
                                void *data,
                                size_t count,
                                outboard_dtype dtype,
                                int root,
                                struct outboard_request **request);

// Waits until every rank has entered the barrier.
outboard_status outboard_barrier(const struct outboard_team *team);

// Posts a persistent request. Each start counts as one call in the team's order of calls.
outboard_status outboard_request_start(struct outboard_request *request);

// Sets done to whether the request has finished, or returns its error if it has failed. The output is valid once
// done is true, and done is true only if the status is OUTBOARD_OK. In offload mode the collective makes progress
// whether or not this is called.
outboard_status outboard_request_test(struct outboard_request *request,
                                      bool *done);

// Waits until the request has finished or failed. The wait polls briefly and then sleeps. It does not free the
// request.
outboard_status outboard_request_wait(struct outboard_request *request);

// Like outboard_request_test, but first waits for at most timeout_ms. A request that has not finished keeps
// running.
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

// Sets released to whether the request is released, which means that nothing will touch its buffers again. A
// request that has finished is released. A failed one is released only once the agent has acknowledged the
// failure, has lost access to the buffers, or is known to be dead.
outboard_status outboard_request_is_released(struct outboard_request *request, bool *released);

// Frees a request. A NULL handle is ignored. If the request is not released yet, it returns OUTBOARD_ERROR_BUSY,
// and the request stays valid.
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
