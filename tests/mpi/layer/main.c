#include "test.h"

#include <sched.h>

_Atomic long offloaded, passed;
int rank, size;
char context[200];
/* The C library takes this out of the stack of every thread, the layer's included. */
__thread char thread_local_array[4000000];

void fail(const char *file, int line, const char *condition) {
    fprintf(stderr, "%s:%d: rank %d: %s is false. %s\n", file, line, rank, condition, context);
    exit(2);
}

void native_wait(MPI_Request *request) {
    for (int done; NATIVE(Test)(request, &done, MPI_STATUS_IGNORE), !done;) sched_yield();
}

void native_barrier(void) {
    MPI_Request request;
    NATIVE(Ibarrier)(MPI_COMM_WORLD, &request);
    native_wait(&request);
}

int sum_from(int first, MPI_Comm comm) {
    int ranks;
    MPI_Comm_size(comm, &ranks);
    return ranks * first + ranks * (ranks - 1) / 2;
}

#define CASE(name) {#name, test_##name}
static const struct {
    const char *name;
    void (*run)(void);
} cases[] = {
    CASE(collectives), CASE(reductions), CASE(datatypes), CASE(huge),         CASE(completion), CASE(progress),
    CASE(persistent),  CASE(many),       CASE(sleep),     CASE(constructors), CASE(reuse),      CASE(crowd),
    CASE(threads),     CASE(defaults),   CASE(threshold), CASE(fallback),     CASE(memory),     CASE(plain),
    CASE(mismatch),    CASE(invalid),    CASE(fatal),     CASE(timeout),      CASE(lost_agent),  CASE(refused),
    CASE(files),       CASE(truncated),  CASE(rules),     CASE(direct_wait),  CASE(window),     CASE(erroneous),
    CASE(straddle),    CASE(handover),   CASE(failed_handover), CASE(handover_behind_a_receive),
    CASE(defaults_without_a_core), CASE(usual_size), CASE(overlap), CASE(no_overlap), CASE(changing_habits),
    CASE(reviews_after_a_failure),
};

int main(int count, char **words) {
    int level;
    if (count > 1 && (!strcmp(words[1], "threads") || !strcmp(words[1], "direct_wait")))
        MPI_Init_thread(&count, &words, MPI_THREAD_MULTIPLE, &level);
    else MPI_Init(&count, &words);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    CHECK(count > 1 && size > 1 && size <= MOST_RANKS);
    for (int word = 1; word < count; word++) {
        int i = 0;
        while (i < LENGTH(cases) && strcmp(cases[i].name, words[word])) i++;
        snprintf(context, sizeof context, "In case %s.", words[word]);
        CHECK(i < LENGTH(cases));
        cases[i].run();
    }
    MPI_Finalize();
    if (rank == 0) printf("outboard: offloaded %ld of %ld collective calls\n", offloaded, offloaded + passed);
    return 0;
}
