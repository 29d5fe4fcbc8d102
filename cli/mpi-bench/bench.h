/* The method of `outboard bench`, on any MPI library: mpicc -O2 -o outboard-mpi-bench *.c
 *
 * The data is f32, the operator is the sum, and the root is rank 0. docs/bench.md has the options. */
#ifndef BENCH_H
#define BENCH_H

#define _GNU_SOURCE
#include <mpi.h>
#include <sched.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

enum collective {
    BARRIER, ALLREDUCE, BCAST, REDUCE, ALLGATHER, ALLGATHERV, REDUCE_SCATTER, REDUCE_SCATTERV,
    ALLTOALL, ALLTOALLV, GATHER, GATHERV, SCATTER, SCATTERV, SCAN, EXSCAN, COLLECTIVES
};

struct options {
    bool blocking;
    bool alloc_mem;
    /* Call the MPI library itself, past any layer that is preloaded. */
    bool bypass;
    bool time_only;
    bool late;
    bool pin;
    /* With 0 iterations, each figure gets about the budget. */
    int iterations, budget_ms;
    /* Below 0: as long as the collective. */
    int64_t sweeps;
};

extern struct options options;
extern int rank, ranks;

/* The MPI library's own function. The layer defines the PMPI_ names too, for the sake of Fortran. */
void *native(const char *name);

#define NATIVE(name) \
    __extension__({ static void *found; (__typeof__(&MPI_##name))(found ? found : (found = native("PMPI_" #name))); })
#define CALL(name) (options.bypass ? NATIVE(name) : MPI_##name)

/* Prints the message and ends the job. */
_Noreturn void fail(const char *format, ...) __attribute__((format(printf, 1, 2)));
/* Zeroed memory, or the end of the job. */
void *allocate(size_t count, size_t size);

/* One rank's buffers for an out-of-place collective that can be run again and again. */
struct operation {
    enum collective collective;
    uint32_t seed;
    /* The elements in an equal share, and in the longest buffer of any rank. */
    int block, longest;
    /* The blocks of the input and of the output. */
    int *counts[2], *offsets[2];
    float *memory[2];
    int lengths[2];
    unsigned char poison;
    MPI_Request request;
};

struct operation operation_new(enum collective collective, uint64_t bytes);
void operation_free(struct operation *operation);
/* A blocking call is complete when it has been posted. */
void operation_post(struct operation *operation);
void operation_wait(struct operation *operation);
void operation_poison(struct operation *operation);
/* The index of the first wrong element of the output, or -1. */
int operation_verify(const struct operation *operation);
double operation_bus_factor(const struct operation *operation);

/* Medians in nanoseconds, below 0 where they were not taken. */
struct figures {
    int iterations;
    double time, time_p99, away, exposed, host_cpu, step, late_step, work;
    int64_t sweeps;
    bool pinned, verified;
};

/* Prepares the calling thread. Every rank calls both, and gets the same figures. */
void method_start(void);
struct figures method_measure(struct operation *operation);

/* How many cores the ranks have during a pinned step, or 0 if the cores cannot be divided. */
int cores_for_ranks(void);
/* Puts ranks and the agents of `outboard run` on separate cores, and back. */
void cores_pin(void);
void cores_unpin(void);
/* Calls `visit` with each thread of a process. */
void each_thread(pid_t process, void (*visit)(pid_t thread, void *state), void *state);

#endif
