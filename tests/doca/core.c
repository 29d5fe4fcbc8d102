/* Settings, devices, engines, contexts and tasks. */
#include "stand_in.h"

#include <stdio.h>
#include <sys/epoll.h>

void violation(const char *function, const char *rule) {
    fprintf(stderr, "DOCA stand-in: %s requires %s\n", function, rule);
    abort();
}

long setting(const char *name, long otherwise) {
    size_t length = strlen(name);
    for (const char *at = getenv("DOCA_STAND_IN"); at; at = strchr(at, ',')) {
        at += *at == ',';
        if (strncmp(at, name, length) == 0 && at[length] == '=') return atol(at + length + 1);
    }
    return otherwise;
}

/* As in DOCA, nothing is logged until there is a backend. */
static struct doca_log_backend {
    int fd;
    uint32_t level;
} backend;

void log_warning(const char *text, const char *name) {
    if (backend.level >= DOCA_LOG_LEVEL_WARNING) dprintf(backend.fd, "[DOCA][WRN] %s %s\n", text, name);
}

#ifndef WITHOUT_EXPERIMENTAL
doca_error_t doca_log_backend_create_with_fd_sdk(int fd, struct doca_log_backend **made) {
    backend.fd = fd, *made = &backend;
    return DOCA_SUCCESS;
}

doca_error_t doca_log_backend_set_sdk_level(struct doca_log_backend *it, uint32_t level) {
    it->level = level;
    return DOCA_SUCCESS;
}

doca_error_t doca_pe_set_event_mode(struct doca_pe *engine, enum doca_pe_event_mode mode) {
    if (!setting("event_mode", 1)) return DOCA_ERROR_NOT_SUPPORTED;
    engine->mode = mode;
    return DOCA_SUCCESS;
}
#endif

bool injected(const char *name, atomic_long *calls) {
    static atomic_long all;
    bool fails = (++*calls == setting(name, 0)) | (++all == setting("any", 0));
    if (fails) fprintf(stderr, "DOCA stand-in: failing %s\n", name);
    if (fails) log_warning("the firmware has refused", name);
    return fails;
}

const char *doca_version_runtime(void) { return "stand-in"; }

const char *doca_error_get_name(doca_error_t error) {
#define NAME(name, value) \
    if (error == value) return #name;
    OUTBOARD_DOCA_ERRORS(NAME)
    return "unknown";
}

/* The first device and the first representor are not the ones to use. With first_capable=1 that device claims to
 * be suitable, but represents none of the host's functions. With scalable_function=1 there is a third, which
 * can only import memory. A list owns its entries. */
struct devices {
    struct doca_devinfo *list[3], entries[3];
};

doca_error_t doca_devinfo_create_list(struct doca_devinfo ***list, uint32_t *count) {
    MAY_FAIL();
    struct devices *all;
    NEW(all);
    *all = (struct devices){{&all->entries[0], &all->entries[1], &all->entries[2]},
                            {{"0000:02:00.0", "mlx5_9", setting("first_capable", 0), true, false},
                             {"0000:03:00.0", "mlx5_0", setting("capable", 1), true, false},
                             {"0000:03:00.1", "mlx5_3", false, true, true}}};
    *list = all->list, *count = 2 + setting("scalable_function", 0);
    return DOCA_SUCCESS;
}

doca_error_t doca_devinfo_destroy_list(struct doca_devinfo **list) {
    explicit_bzero(list, sizeof(struct devices));
    free(list);
    return DOCA_SUCCESS;
}

doca_error_t doca_devinfo_get_pci_addr_str(const struct doca_devinfo *info, char *text) {
    MAY_FAIL();
    memcpy(text, info->address, 13);
    return DOCA_SUCCESS;
}

doca_error_t doca_devinfo_get_ibdev_name(const struct doca_devinfo *info, char *text, uint32_t room) {
    REQUIRE(room >= 64);
    MAY_FAIL();
    strcpy(text, info->name);
    return DOCA_SUCCESS;
}

/* DOCA counts the opens of a device, and does not promise that threads may open and close one at once. With
 * close_us=N a close takes that long. */
static atomic_int closes_under_way;

doca_error_t doca_dev_open(struct doca_devinfo *info, struct doca_dev **device) {
    REQUIRE(info->is_listed && closes_under_way == 0);
    MAY_FAIL();
    NEW(*device);
    (*device)->info = *info;
    return DOCA_SUCCESS;
}

doca_error_t doca_dev_close(struct doca_dev *device) {
    REQUIRE(device->users == 0);
    bridge_close(device);
    closes_under_way++;
    usleep(setting("close_us", 0));
    closes_under_way--;
    free(device);
    return DOCA_SUCCESS;
}

struct doca_devinfo *doca_dev_as_devinfo(const struct doca_dev *device) {
    return (struct doca_devinfo *)&device->info;
}

struct doca_devinfo_rep {
    struct doca_dev *device;
    const char *address;
    enum doca_pci_func_type type;
};

struct representors {
    struct doca_devinfo_rep *list[2], entries[2];
};

doca_error_t doca_devinfo_rep_create_list(struct doca_dev *device, int filter, struct doca_devinfo_rep ***list,
                                          uint32_t *count) {
    REQUIRE(filter == DOCA_DEVINFO_REP_FILTER_NET);
    MAY_FAIL();
    struct representors *all;
    NEW(all);
    *all = (struct representors){
        {&all->entries[0], &all->entries[1]},
        {{device, "0000:b1:00.2", DOCA_PCI_FUNC_TYPE_VF}, {device, "0000:b1:00.0", DOCA_PCI_FUNC_TYPE_PF}}};
    *list = all->list, *count = strcmp(device->info.name, "mlx5_9") == 0 ? 0 : 2;
    return DOCA_SUCCESS;
}

doca_error_t doca_devinfo_rep_destroy_list(struct doca_devinfo_rep **list) {
    explicit_bzero(list, sizeof(struct representors));
    free(list);
    return DOCA_SUCCESS;
}

doca_error_t doca_devinfo_rep_get_pci_addr_str(const struct doca_devinfo_rep *info, char *text) {
    MAY_FAIL();
    memcpy(text, info->address, 13);
    return DOCA_SUCCESS;
}

doca_error_t doca_devinfo_rep_get_pci_func_type(const struct doca_devinfo_rep *info,
                                                enum doca_pci_func_type *type) {
    MAY_FAIL();
    *type = info->type;
    return DOCA_SUCCESS;
}

doca_error_t doca_dev_rep_open(struct doca_devinfo_rep *info, struct doca_dev_rep **representor) {
    REQUIRE(info->device != NULL && info->type == DOCA_PCI_FUNC_TYPE_PF);
    MAY_FAIL();
    NEW(*representor);
    (*representor)->device = info->device;
    info->device->users++;
    return DOCA_SUCCESS;
}

doca_error_t doca_dev_rep_close(struct doca_dev_rep *representor) {
    REQUIRE(representor->users == 0);
    representor->device->users--;
    free(representor);
    return DOCA_SUCCESS;
}

doca_error_t doca_pe_create(struct doca_pe **engine) {
    MAY_FAIL();
    int sockets = epoll_create1(EPOLL_CLOEXEC), handle = epoll_create1(EPOLL_CLOEXEC);
    if (epoll_ctl(handle, EPOLL_CTL_ADD, sockets, &(struct epoll_event){0}) != 0) {
        close(sockets), close(handle);
        return DOCA_ERROR_DRIVER;
    }
    NEW(*engine);
    **engine = (struct doca_pe){.sockets = sockets, .handle = handle, .random = setting("seed", 1)};
    return DOCA_SUCCESS;
}

doca_error_t doca_pe_destroy(struct doca_pe *engine) {
    REQUIRE(engine->context == NULL);
    close(engine->sockets), close(engine->handle);
    free(engine);
    return DOCA_SUCCESS;
}

doca_error_t doca_pe_connect_ctx(struct doca_pe *engine, struct doca_ctx *context) {
    REQUIRE(context->state == DOCA_CTX_STATE_IDLE && context->engine == NULL && engine->context == NULL);
    MAY_FAIL();
    engine->context = context, context->engine = engine;
    return DOCA_SUCCESS;
}

doca_error_t doca_pe_get_notification_handle(const struct doca_pe *engine, int *fd) {
    MAY_FAIL();
    *fd = engine->handle;
    return DOCA_SUCCESS;
}

/* With notify=0 the handle never becomes readable. */
doca_error_t doca_pe_request_notification(struct doca_pe *engine) {
    struct epoll_event armed = {.events = setting("notify", 1) ? EPOLLIN : 0};
    REQUIRE(epoll_ctl(engine->handle, EPOLL_CTL_MOD, engine->sockets, &armed) == 0);
    engine->is_armed = true;
    return DOCA_SUCCESS;
}

doca_error_t doca_pe_clear_notification(struct doca_pe *engine, int fd) {
    REQUIRE(fd == engine->handle);
    engine->is_armed = false;
    REQUIRE(epoll_ctl(engine->handle, EPOLL_CTL_MOD, engine->sockets, &(struct epoll_event){0}) == 0);
    return DOCA_SUCCESS;
}

static uint32_t below(struct doca_pe *engine, uint32_t limit) {
    engine->random = engine->random * 6364136223846793005u + 1442695040888963407u;
    return (uint32_t)(engine->random >> 33) % limit;
}

static void settle(struct doca_ctx *context) {
    if (context->state == DOCA_CTX_STATE_STOPPING && context->allocated == 0) {
        context->kind->stopped(context);
        context->state = DOCA_CTX_STATE_IDLE;
    }
}

/* Ends at most one task, any one, and sometimes none although some are waiting. In the default, selective mode an
 * armed engine skips its context until the notification has been cleared. */
uint8_t doca_pe_progress(struct doca_pe *engine) {
    if (engine->is_armed && engine->mode == DOCA_PE_EVENT_MODE_PROGRESS_SELECTIVE) return 0;
    bool is_nested_or_on_two_threads = atomic_exchange(&engine->is_busy, true), advanced = false;
    REQUIRE(!is_nested_or_on_two_threads);
    struct doca_ctx *context = engine->context;
    if (context && context->submitted > 0 && below(engine, 4) != 0) {
        struct doca_task **link = &context->tasks;
        for (uint32_t skip = below(engine, context->submitted); skip > 0; skip--) link = &(*link)->next;
        struct doca_task *task = *link;
        *link = task->next, task->is_submitted = false, context->submitted--;
        context->kind->finish(task);
        advanced = true;
    }
    if (context && (context->state == DOCA_CTX_STATE_STARTING || context->state == DOCA_CTX_STATE_RUNNING))
        advanced |= context->kind->poll(context);
    if (context) settle(context);
    engine->is_busy = false;
    return advanced;
}

void context_init(struct doca_ctx *context, const struct kind *kind, struct doca_dev *device) {
    REQUIRE(device->info.is_capable);
    context->kind = kind, context->device = device;
    device->users++;
}

void context_end(struct doca_ctx *context) {
    REQUIRE(context->state == DOCA_CTX_STATE_IDLE);
    if (context->engine) context->engine->context = NULL;
    context->device->users--;
}

doca_error_t doca_ctx_start(struct doca_ctx *context) {
    REQUIRE(context->state == DOCA_CTX_STATE_IDLE && context->engine != NULL && context->pool > 0);
    MAY_FAIL();
    doca_error_t result = context->kind->start(context);
    if (result == DOCA_SUCCESS) context->state = DOCA_CTX_STATE_RUNNING;
    if (result == DOCA_ERROR_IN_PROGRESS) context->state = DOCA_CTX_STATE_STARTING;
    return result;
}

doca_error_t doca_ctx_stop(struct doca_ctx *context) {
    REQUIRE(context->state == DOCA_CTX_STATE_STARTING || context->state == DOCA_CTX_STATE_RUNNING);
    context->state = DOCA_CTX_STATE_STOPPING;
    settle(context);
    return context->state == DOCA_CTX_STATE_IDLE ? DOCA_SUCCESS : DOCA_ERROR_IN_PROGRESS;
}

doca_error_t doca_ctx_get_state(const struct doca_ctx *context, enum doca_ctx_states *state) {
    *state = context->state;
    return DOCA_SUCCESS;
}

doca_error_t doca_ctx_set_user_data(struct doca_ctx *context, union doca_data data) {
    REQUIRE(context->state == DOCA_CTX_STATE_IDLE);
    MAY_FAIL();
    context->data = data;
    return DOCA_SUCCESS;
}

doca_error_t doca_ctx_get_user_data(const struct doca_ctx *context, union doca_data *data) {
    *data = context->data;
    return DOCA_SUCCESS;
}

/* Makes a task of `bytes`, which starts with a doca_task, and stores its address at `task`. */
doca_error_t task_init(struct doca_ctx *context, size_t bytes, void *task) {
    REQUIRE(context->state == DOCA_CTX_STATE_RUNNING);
    if (context->allocated == context->pool) return DOCA_ERROR_NO_MEMORY;
    struct doca_task *made = calloc(1, bytes);
    REQUIRE(made != NULL);
    made->context = context, context->allocated++;
    memcpy(task, &made, sizeof made);
    return DOCA_SUCCESS;
}

doca_error_t doca_task_submit(struct doca_task *task) {
    struct doca_ctx *context = task->context;
    REQUIRE(!task->is_submitted && context->state == DOCA_CTX_STATE_RUNNING);
    MAY_FAIL();
    task->is_submitted = true, task->next = context->tasks;
    context->tasks = task, context->submitted++;
    context->kind->submit(task);
    return DOCA_SUCCESS;
}

void doca_task_free(struct doca_task *task) {
    REQUIRE(!task->is_submitted);
    task->context->allocated--;
    free(task);
}

doca_error_t doca_task_get_status(const struct doca_task *task) { return task->status; }

void doca_task_set_user_data(struct doca_task *task, union doca_data data) { task->data = data; }
