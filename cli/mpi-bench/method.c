/* The loops that take the samples. They follow cli/src/measure/method.rs step for step. */
#include "bench.h"

#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define FEWEST_ITERATIONS 9
#define MOST_ITERATIONS 400
#define LEAD_NS 200000

enum { FIGURES = 3, MAX_THREADS = 256 };

static bool one_clock;
static int64_t sweeps_per_second;
static int rank_cores;

/* One case under way. */
struct run {
    struct operation *operation;
    int iterations;
    bool wrong;
    /* For each figure of the last loop, the greatest over the ranks in each iteration. */
    int64_t *samples[FIGURES];
    struct timespec absence;
    pid_t others[MAX_THREADS];
    int other_count;
    int64_t sweeps;
    /* How many ranks share a core. */
    int sharing;
};

typedef void once_fn(struct run *run, int64_t figures[FIGURES]);

static int64_t ns(clockid_t clock) {
    struct timespec time = {0, 0};
    clock_gettime(clock, &time);
    return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

static int64_t now(void) { return ns(CLOCK_MONOTONIC); }

/* The loop of cli/src/measure/work.rs. */
static void relax(int64_t sweeps) {
    double grid[64];
    for (int cell = 0; cell < 64; cell++) grid[cell] = 1;
    for (int64_t sweep = 0; sweep < sweeps; sweep++) {
        double last = grid[0];
        for (int cell = 1; cell < 64; cell++) grid[cell] = last = 0.5 * (last + grid[cell]);
        __asm__ volatile("" : : "r"(grid) : "memory");
    }
}

/* The greatest of each value over the ranks. It yields, since ranks may share a core. */
static void greatest(int64_t *values, int count) {
    MPI_Request request;
    CALL(Iallreduce)(MPI_IN_PLACE, values, count, MPI_INT64_T, MPI_MAX, MPI_COMM_WORLD, &request);
    for (int done; CALL(Test)(&request, &done, MPI_STATUS_IGNORE), !done;) sched_yield();
}

static int64_t clock_identity(void) {
    char text[128] = {0};
    FILE *file = fopen("/proc/sys/kernel/random/boot_id", "r");
    if (!file || !fgets(text, 64, file)) fail("cannot read this machine's boot id");
    fclose(file);
    if (readlink("/proc/self/ns/time", text + 64, 64) < 0) text[64] = 0;
    uint64_t hash = 0;
    for (size_t i = 0; i < sizeof text; i++) hash = (hash ^ (unsigned char)text[i]) * UINT64_C(0x100000001b3);
    return (int64_t)hash;
}

void method_start(void) {
    prctl(PR_SET_TIMERSLACK, 1L);
    int64_t least = INT64_MAX, clock = clock_identity();
    for (int attempt = 0; attempt < 5; attempt++) {
        int64_t start = ns(CLOCK_THREAD_CPUTIME_ID);
        relax(2000);
        int64_t took = ns(CLOCK_THREAD_CPUTIME_ID) - start;
        if (took < least) least = took > 0 ? took : 1;
    }
    rank_cores = cores_for_ranks();
    int64_t agreed[] = {clock, ~clock, 2000 * INT64_C(1000000000) / least, rank_cores == 0};
    greatest(agreed, 4);
    one_clock = agreed[0] == ~agreed[1], sweeps_per_second = agreed[2];
    if (!one_clock || agreed[3]) rank_cores = 0;
}

static void start_together(void) {
    int64_t last_arrival = now();
    greatest(&last_arrival, 1);
    while (one_clock && now() < last_arrival + LEAD_NS) sched_yield();
}

/* With `check`, the output is poisoned before the last iteration and verified after it. */
static void repeat(struct run *run, once_fn *once, bool check) {
    int count = run->iterations;
    free(run->samples[0]);
    int64_t *samples = allocate((size_t)count * FIGURES, sizeof *samples);
    for (int figure = 0; figure < FIGURES; figure++) run->samples[figure] = samples + figure * count;
    for (int iteration = 0; iteration < count; iteration++) {
        if (check && iteration + 1 == count) operation_poison(run->operation);
        int64_t figures[FIGURES] = {0};
        start_together();
        once(run, figures);
        for (int figure = 0; figure < FIGURES; figure++) run->samples[figure][iteration] = figures[figure];
    }
    greatest(samples, count * FIGURES);
    int wrong = check ? operation_verify(run->operation) : -1;
    if (wrong >= 0 && !run->wrong) fprintf(stderr, "wrong result: rank %d: element %d of the output\n", rank, wrong);
    run->wrong |= wrong >= 0;
}

static int ascending(const void *a, const void *b) {
    return (*(const int64_t *)a > *(const int64_t *)b) - (*(const int64_t *)a < *(const int64_t *)b);
}

/* It leaves the samples sorted. */
static double median(struct run *run, int figure) {
    int64_t *samples = run->samples[figure];
    qsort(samples, (size_t)run->iterations, sizeof *samples, ascending);
    return (double)(samples[(run->iterations - 1) / 2] + samples[run->iterations / 2]) / 2;
}

static void time_once(struct run *run, int64_t figures[FIGURES]) {
    int64_t start = now();
    operation_post(run->operation);
    operation_wait(run->operation);
    figures[0] = now() - start;
}

static void note_other_thread(pid_t thread, void *state) {
    struct run *run = state;
    if (thread != syscall(SYS_gettid) && run->other_count < MAX_THREADS) run->others[run->other_count++] = thread;
}

static int64_t others_cpu(const struct run *run) {
    int64_t sum = 0;
    /* What pthread_getcpuclockid gives. */
    for (int i = 0; i < run->other_count; i++) sum += ns((clockid_t)(~(unsigned)run->others[i] << 3 | 6));
    return sum;
}

static void overlap_once(struct run *run, int64_t figures[FIGURES]) {
    int64_t cpu_start = others_cpu(run);
    cpu_start += ns(CLOCK_THREAD_CPUTIME_ID);
    int64_t start = now();
    operation_post(run->operation);
    int64_t left = now(), left_cpu = ns(CLOCK_THREAD_CPUTIME_ID);
    for (struct timespec rest = run->absence; nanosleep(&rest, &rest) != 0;) {}
    int64_t away_cpu = ns(CLOCK_THREAD_CPUTIME_ID) - left_cpu, away = now() - left;
    operation_wait(run->operation);
    int64_t overall = now() - start, cpu = ns(CLOCK_THREAD_CPUTIME_ID);
    cpu += others_cpu(run) - cpu_start;
    figures[0] = away, figures[1] = overall - away, figures[2] = cpu - away_cpu;
}

static void compute(const struct run *run) {
    if (run->sharing > 1) sched_yield();
    relax(run->sweeps);
}

static void end_span(int64_t start, int64_t figures[FIGURES]) {
    int64_t end = now();
    figures[0] = end - start, figures[1] = -start, figures[2] = end;
}

static void step_once(struct run *run, int64_t figures[FIGURES]) {
    int64_t start = now();
    operation_post(run->operation);
    compute(run);
    operation_wait(run->operation);
    end_span(start, figures);
}

static void late_step_once(struct run *run, int64_t figures[FIGURES]) {
    bool is_late = rank == ranks - 1;
    if (is_late) compute(run);
    step_once(run, figures);
    if (is_late) figures[0] = 0;
}

static void work_once(struct run *run, int64_t figures[FIGURES]) {
    int64_t start = now();
    compute(run);
    end_span(start, figures);
}

/* From the first start to the last end, since ranks that share a core cannot start together. */
static double median_span(struct run *run) {
    for (int i = 0; one_clock && i < run->iterations; i++) run->samples[0][i] = run->samples[1][i] + run->samples[2][i];
    return median(run, 0);
}

static void measure_overlap_and_step(struct run *run, struct figures *f) {
    int64_t absence = (int64_t)f->time;
    run->absence = (struct timespec){absence / 1000000000, absence % 1000000000};
    each_thread(getpid(), note_other_thread, run);
    repeat(run, overlap_once, true);
    f->away = median(run, 0), f->exposed = median(run, 1), f->host_cpu = median(run, 2);

    f->pinned = options.pin && rank_cores > 0;
    run->sharing = f->pinned ? (ranks + rank_cores - 1) / rank_cores : 1;
    int64_t as_long = (int64_t)(f->time * 1e-9 * (double)sweeps_per_second) / run->sharing;
    f->sweeps = run->sweeps = options.sweeps >= 0 ? options.sweeps : as_long;
    if (f->pinned) cores_pin();
    repeat(run, step_once, true);
    f->step = median_span(run);
    if (options.late && ranks > 1) {
        repeat(run, late_step_once, true);
        f->late_step = median(run, 0);
    }
    if (run->iterations > FEWEST_ITERATIONS) run->iterations = FEWEST_ITERATIONS;
    repeat(run, work_once, false);
    f->work = median_span(run);
    cores_unpin();
}

struct figures method_measure(struct operation *operation) {
    struct run run = {.operation = operation, .iterations = 1};
    repeat(&run, time_once, true);
    run.iterations = 3;
    repeat(&run, time_once, false);
    int fitting = (int)(options.budget_ms * INT64_C(1000000) / ((int64_t)median(&run, 0) + LEAD_NS));
    fitting = fitting < FEWEST_ITERATIONS ? FEWEST_ITERATIONS : fitting > MOST_ITERATIONS ? MOST_ITERATIONS : fitting;
    run.iterations = options.iterations > 0 ? options.iterations : fitting;

    struct figures f = {.away = -1, .exposed = -1, .host_cpu = -1, .step = -1, .late_step = -1, .work = -1, .sweeps = -1};
    f.iterations = run.iterations;
    repeat(&run, time_once, true);
    f.time = median(&run, 0);
    f.time_p99 = (double)run.samples[0][(run.iterations * 99 + 99) / 100 - 1];
    if (!options.time_only) measure_overlap_and_step(&run, &f);

    int64_t wrong = run.wrong;
    greatest(&wrong, 1);
    f.verified = !wrong && !run.wrong;
    free(run.samples[0]);
    return f;
}
