/* The layer's own tests: `layer CASE...` under mpirun. Rank 0 ends by printing the line that the report must have. */
#ifndef TEST_H
#define TEST_H

#include "../native.h"

#include <stdatomic.h>
#include <stdint.h>
#include <string.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))
#define LENGTH(array) ((int)(sizeof(array) / sizeof *(array)))
#define MOST_RANKS 8

/* Each collective call says which way it must go. */
#define OFFLOADED(call) (atomic_fetch_add(&offloaded, 1), (call))
#define PASSED(call) (atomic_fetch_add(&passed, 1), (call))

extern _Atomic long offloaded, passed;
extern int rank, size;
/* What a failure is printed with. */
extern char context[200];

_Noreturn void fail(const char *file, int line, const char *condition);
/* Waits for one of MPI's own requests, yielding: the ranks outnumber the cores. */
void native_wait(MPI_Request *request);
void native_barrier(void);
/* The sum over `comm` of a value that is `first` plus the rank. */
int sum_from(int first, MPI_Comm comm);

void test_collectives(void), test_reductions(void), test_datatypes(void), test_huge(void);
void test_completion(void), test_progress(void), test_persistent(void), test_many(void), test_sleep(void);
void test_constructors(void), test_reuse(void), test_crowd(void), test_threads(void);
void test_defaults(void), test_defaults_without_a_core(void);
void test_threshold(void), test_fallback(void), test_memory(void), test_plain(void);
void test_mismatch(void), test_invalid(void), test_fatal(void), test_timeout(void), test_lost_agent(void);
void test_refused(void), test_files(void), test_truncated(void), test_rules(void);
void test_direct_wait(void), test_window(void), test_erroneous(void), test_straddle(void);
void test_handover(void), test_handover_behind_a_receive(void), test_failed_handover(void);
void test_usual_size(void), test_overlap(void), test_no_overlap(void), test_changing_habits(void);
void test_reviews_after_a_failure(void);

#endif
