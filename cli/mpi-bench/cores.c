/* Keeps ranks and local agents on separate cores for the step, as cli/src/measure/cores.rs does. */
#include "bench.h"

#include <dirent.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAX_AGENTS = 256 };

static pid_t agents[MAX_AGENTS];
static int agent_count;
static cpu_set_t rank_cores, agent_cores;

/* The threads that are pinned, with the cores that they get back. */
static struct pinned {
    pid_t thread;
    cpu_set_t old;
    struct pinned *next;
} *pinned;

void each_thread(pid_t process, void (*visit)(pid_t thread, void *state), void *state) {
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/task", process);
    DIR *folder = opendir(path);
    if (!folder) fail("cannot list %s: %s", path, strerror(errno));
    for (struct dirent *entry; (entry = readdir(folder));)
        if (entry->d_name[0] != '.') visit(atoi(entry->d_name), state);
    closedir(folder);
}

int cores_for_ranks(void) {
    agent_count = 0;
    for (char *list = getenv("OUTBOARD_AGENT_PIDS"); list && *list && agent_count < MAX_AGENTS; list += *list == ',') {
        agents[agent_count] = (pid_t)strtol(list, &list, 10);
        if (agents[agent_count++] <= 0) return 0;
    }
    /* A launcher may have bound this rank, but not the agents. */
    if (agent_count == 0 || sched_getaffinity(agents[0], sizeof rank_cores, &rank_cores) != 0) return 0;
    int half = CPU_COUNT(&rank_cores) / 2, wanted = agent_count < half ? agent_count : half;
    CPU_ZERO(&agent_cores);
    for (int core = CPU_SETSIZE - 1; CPU_COUNT(&agent_cores) < wanted; core--) {
        if (!CPU_ISSET(core, &rank_cores)) continue;
        CPU_CLR(core, &rank_cores);
        CPU_SET(core, &agent_cores);
    }
    return wanted > 0 ? CPU_COUNT(&rank_cores) : 0;
}

static void pin(pid_t thread, void *cores) {
    struct pinned *entry = allocate(1, sizeof *entry);
    *entry = (struct pinned){.thread = thread, .next = pinned};
    pinned = entry;
    bool done = sched_getaffinity(thread, sizeof entry->old, &entry->old) == 0 &&
                sched_setaffinity(thread, sizeof(cpu_set_t), cores) == 0;
    if (!done && errno != ESRCH) fail("cannot pin thread %d: %s", thread, strerror(errno));
}

void cores_pin(void) {
    each_thread(getpid(), pin, &rank_cores);
    for (int agent = 0; rank == 0 && agent < agent_count; agent++) each_thread(agents[agent], pin, &agent_cores);
}

void cores_unpin(void) {
    for (struct pinned *entry; (entry = pinned); free(entry)) {
        sched_setaffinity(entry->thread, sizeof entry->old, &entry->old);
        pinned = entry->next;
    }
}
