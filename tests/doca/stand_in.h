/* A stand-in for the DOCA libraries, for tests on a machine with no BlueField.
 *
 * It works between processes: Comch is a Unix socket, and DMA is process_vm_readv and process_vm_writev, so
 * a stopped process's memory is still reached. It is strict: a call in the wrong state or order aborts.
 * DOCA_STAND_IN holds settings, as NAME=NUMBER with commas between. Each is read where it is used. With
 * FUNCTION=N the Nth call of that function fails; `copy` and `send` fail the Nth task, and `any` counts all. */
#ifndef STAND_IN_H
#define STAND_IN_H

#define _GNU_SOURCE
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/types.h>
#include <unistd.h>

#include "doca.h"

#define INTERNAL __attribute__((visibility("hidden")))
#define REQUIRE(holds) ((holds) ? (void)0 : violation(__func__, #holds))
#define MAY_FAIL() \
    do { \
        static atomic_long calls; \
        if (injected(__func__, &calls)) return DOCA_ERROR_DRIVER; \
    } while (0)
#define NEW(pointer) ((pointer) = calloc(1, sizeof *(pointer)), REQUIRE((pointer) != NULL))

struct doca_devinfo {
    const char *address, *name;
    bool is_capable, is_listed, can_import;
};

struct doca_dev {
    struct doca_devinfo info;
    atomic_int users;
    /* These come from libibverbs, once the RDMA bridge has been asked for the domain. */
    void *verbs_context;
    struct ibv_pd *domain;
};

struct doca_dev_rep {
    struct doca_dev *device;
    atomic_int users;
};

struct doca_task {
    struct doca_ctx *context;
    struct doca_task *next;
    union doca_data data;
    doca_error_t status;
    bool is_submitted;
};

/* One system call touches the guard page and then the data, so a copy fails once the guard is gone. */
struct export {
    uint64_t magic;
    pid_t process;
    uint32_t access;
    char *start, *guard;
    size_t bytes;
    volatile char *writing;
};

struct doca_mmap {
    struct export export;
    struct doca_dev *device;
    bool is_started, is_imported;
    atomic_int buffers;
    /* Its key on the RDMA bridge, or 0. */
    uint32_t key;
};

struct doca_buf {
    struct doca_buf_inventory *inventory;
    struct doca_mmap *map;
    char *data, *end;
    size_t bytes;
    int tasks;
};

/* What tells the kinds of context apart. */
struct kind {
    doca_error_t (*start)(struct doca_ctx *);
    void (*submit)(struct doca_task *);
    /* Ends a task and runs its callback. */
    void (*finish)(struct doca_task *);
    /* Runs the callbacks of events, and says whether there were any. */
    bool (*poll)(struct doca_ctx *);
    void (*stopped)(struct doca_ctx *);
};

struct doca_ctx {
    const struct kind *kind;
    struct doca_dev *device;
    struct doca_pe *engine;
    enum doca_ctx_states state;
    union doca_data data;
    uint32_t pool, allocated, submitted;
    struct doca_task *tasks;
};

/* Ours serve one context each. */
struct doca_pe {
    struct doca_ctx *context;
    /* The context's sockets, and the handle, which shows them only while it is armed. */
    int sockets, handle;
    atomic_bool is_busy;
    bool is_armed;
    enum doca_pe_event_mode mode;
    uint64_t random;
};

INTERNAL _Noreturn void violation(const char *function, const char *rule);
INTERNAL long setting(const char *name, long otherwise);
INTERNAL void log_warning(const char *text, const char *name);
INTERNAL bool injected(const char *name, atomic_long *calls);
INTERNAL void bridge_close(struct doca_dev *device);
INTERNAL void bridge_drop_key(struct doca_mmap *map);
INTERNAL void context_init(struct doca_ctx *context, const struct kind *kind, struct doca_dev *device);
INTERNAL void context_end(struct doca_ctx *context);
INTERNAL doca_error_t task_init(struct doca_ctx *context, size_t bytes, void *task);

#endif
