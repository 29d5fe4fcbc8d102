/* Memory maps, buffers and DMA. A copy happens only as its task ends, so copies land out of order too. */
#include "stand_in.h"

#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/uio.h>

#define MAGIC 0x6e692d646e617473u

struct doca_buf_inventory {
    size_t size, out;
    bool is_started;
};

struct doca_dma {
    struct doca_ctx context;
    doca_dma_task_memcpy_completion_cb_t done, failed;
};

struct doca_dma_task_memcpy {
    struct doca_task task;
    struct doca_buf *from, *to;
};

/* Set by another process for as long as its system call writes to this one. */
static volatile char writing;

doca_error_t doca_mmap_cap_is_export_pci_supported(const struct doca_devinfo *info, uint8_t *yes) {
    *yes = info->is_capable;
    return DOCA_SUCCESS;
}

doca_error_t doca_mmap_cap_is_create_from_export_pci_supported(const struct doca_devinfo *info, uint8_t *yes) {
    *yes = info->is_capable || info->can_import;
    return DOCA_SUCCESS;
}

doca_error_t doca_mmap_create(struct doca_mmap **map) {
    MAY_FAIL();
    NEW(*map);
    (*map)->export.access = DOCA_ACCESS_FLAG_LOCAL_READ_WRITE;
    return DOCA_SUCCESS;
}

/* With immortal_exports=1 the card keeps its access, as it must not. */
doca_error_t doca_mmap_destroy(struct doca_mmap *map) {
    REQUIRE(map->buffers == 0);
    bridge_drop_key(map);
    if (!map->is_imported && map->export.guard && !setting("immortal_exports", 0)) {
        /* The address stays taken, so that no later guard can have it. */
        int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
        REQUIRE(mmap(map->export.guard, 1, PROT_NONE, flags, -1, 0) != MAP_FAILED);
        for (int tries = 0; writing && tries < 1000; tries++) usleep(100);
    }
    if (map->device) map->device->users--;
    free(map);
    return DOCA_SUCCESS;
}

doca_error_t doca_mmap_add_dev(struct doca_mmap *map, struct doca_dev *device) {
    REQUIRE(!map->is_started && map->device == NULL);
    MAY_FAIL();
    map->device = device, device->users++;
    return DOCA_SUCCESS;
}

doca_error_t doca_mmap_set_memrange(struct doca_mmap *map, void *start, size_t bytes) {
    REQUIRE(!map->is_started && map->export.start == NULL && start != NULL && bytes > 0);
    MAY_FAIL();
    map->export.start = start, map->export.bytes = bytes;
    return DOCA_SUCCESS;
}

doca_error_t doca_mmap_set_permissions(struct doca_mmap *map, uint32_t access) {
    REQUIRE(!map->is_started);
    REQUIRE(!(access & DOCA_ACCESS_FLAG_PCI_READ_ONLY && access & DOCA_ACCESS_FLAG_PCI_READ_WRITE));
    REQUIRE(!(access & DOCA_ACCESS_FLAG_PCI_READ_WRITE) || access & DOCA_ACCESS_FLAG_LOCAL_READ_WRITE);
    REQUIRE(!(access & DOCA_ACCESS_FLAG_RDMA_WRITE) || access & DOCA_ACCESS_FLAG_LOCAL_READ_WRITE);
    MAY_FAIL();
    map->export.access = access;
    return DOCA_SUCCESS;
}

doca_error_t doca_mmap_start(struct doca_mmap *map) {
    REQUIRE(!map->is_started && map->device != NULL && map->export.start != NULL);
    MAY_FAIL();
    map->is_started = true;
    return DOCA_SUCCESS;
}

doca_error_t doca_mmap_export_pci(struct doca_mmap *map, const struct doca_dev *device, const void **exported,
                                  size_t *bytes) {
    struct export *export = &map->export;
    REQUIRE(map->is_started && !map->is_imported && map->device == device && export->guard == NULL);
    REQUIRE(export->access & (DOCA_ACCESS_FLAG_PCI_READ_ONLY | DOCA_ACCESS_FLAG_PCI_READ_WRITE));
    MAY_FAIL();
    /* Yama would keep the agent out. A kernel without it refuses this call, and needs none. */
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY, 0, 0, 0);
    export->guard = mmap(NULL, 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    REQUIRE(export->guard != MAP_FAILED);
    export->magic = MAGIC, export->process = getpid(), export->writing = &writing;
    *exported = export, *bytes = sizeof *export;
    return DOCA_SUCCESS;
}

doca_error_t doca_mmap_create_from_export(const union doca_data *data, const void *exported, size_t bytes,
                                          struct doca_dev *device, struct doca_mmap **map) {
    (void)data;
    MAY_FAIL();
    struct export export;
    if (bytes != sizeof export) return DOCA_ERROR_INVALID_VALUE;
    memcpy(&export, exported, bytes);
    if (export.magic != MAGIC) return DOCA_ERROR_INVALID_VALUE;
    NEW(*map);
    **map = (struct doca_mmap){.export = export, .device = device, .is_started = true, .is_imported = true};
    device->users++;
    return DOCA_SUCCESS;
}

doca_error_t doca_buf_inventory_create(size_t buffers, struct doca_buf_inventory **inventory) {
    MAY_FAIL();
    NEW(*inventory);
    (*inventory)->size = buffers;
    return DOCA_SUCCESS;
}

doca_error_t doca_buf_inventory_start(struct doca_buf_inventory *inventory) {
    MAY_FAIL();
    inventory->is_started = true;
    return DOCA_SUCCESS;
}

doca_error_t doca_buf_inventory_destroy(struct doca_buf_inventory *inventory) {
    REQUIRE(inventory->out == 0);
    free(inventory);
    return DOCA_SUCCESS;
}

doca_error_t doca_buf_inventory_buf_get_by_args(struct doca_buf_inventory *inventory, struct doca_mmap *map,
                                                void *start, size_t bytes, void *data, size_t data_bytes,
                                                struct doca_buf **buffer) {
    REQUIRE(inventory->is_started && map->is_started && data == start && data_bytes <= bytes);
    MAY_FAIL();
    size_t offset = (uintptr_t)start - (uintptr_t)map->export.start;
    if (offset > map->export.bytes || bytes > map->export.bytes - offset) return DOCA_ERROR_INVALID_VALUE;
    if (inventory->out == inventory->size) return DOCA_ERROR_NO_MEMORY;
    NEW(*buffer);
    **buffer = (struct doca_buf){inventory, map, data, (char *)start + bytes, data_bytes, 0};
    inventory->out++, map->buffers++;
    return DOCA_SUCCESS;
}

doca_error_t doca_buf_dec_refcount(struct doca_buf *buffer, uint16_t *left) {
    REQUIRE(buffer->tasks == 0);
    buffer->inventory->out--, buffer->map->buffers--;
    free(buffer);
    if (left) *left = 0;
    return DOCA_SUCCESS;
}

static bool fetch(const struct export *export, char *there, char *here, size_t bytes) {
    char guard;
    struct iovec local[] = {{&guard, 1}, {here, bytes}}, remote[] = {{export->guard, 1}, {there, bytes}};
    return process_vm_readv(export->process, local, 2, remote, 2, 0) == (ssize_t)bytes + 1;
}

static bool store(const struct export *export, char *there, char *here, size_t bytes) {
    char yes = 1, no = 0, *flag = (char *)export->writing;
    struct iovec local[] = {{&yes, 1}, {&yes, 1}, {here, bytes}, {&no, 1}};
    struct iovec remote[] = {{flag, 1}, {export->guard, 1}, {there, bytes}, {flag, 1}};
    if (!(export->access & DOCA_ACCESS_FLAG_PCI_READ_WRITE)) return false;
    if (process_vm_writev(export->process, local, 4, remote, 4, 0) == (ssize_t)bytes + 3) return true;
    process_vm_writev(export->process, &local[3], 1, &remote[3], 1, 0);
    return false;
}

static doca_error_t start(struct doca_ctx *context) {
    (void)context;
    return DOCA_SUCCESS;
}

static void submit(struct doca_task *task) {
    struct doca_dma_task_memcpy *copy = (struct doca_dma_task_memcpy *)task;
    struct doca_buf *from = copy->from, *to = copy->to;
    REQUIRE(from->bytes > 0 && from->bytes <= (size_t)setting("dma_bytes", 48 << 10));
    REQUIRE(from->bytes <= (size_t)(to->end - to->data) - to->bytes);
    REQUIRE(from->map->is_imported != to->map->is_imported);
    REQUIRE(from->map->device == task->context->device && to->map->device == task->context->device);
    REQUIRE(to->map->is_imported || to->map->export.access & DOCA_ACCESS_FLAG_LOCAL_READ_WRITE);
    from->tasks++, to->tasks++;
}

/* A failed copy stops its context. Copies that were under way then still land. */
static void finish(struct doca_task *task) {
    static atomic_long copies;
    struct doca_dma_task_memcpy *copy = (struct doca_dma_task_memcpy *)task;
    struct doca_dma *dma = (struct doca_dma *)task->context;
    struct doca_buf *from = copy->from, *to = copy->to;
    char *tail = to->data + to->bytes;
    bool copied = !injected("copy", &copies) &&
                  (from->map->is_imported ? fetch(&from->map->export, from->data, tail, from->bytes)
                                          : store(&to->map->export, tail, from->data, from->bytes));
    from->tasks--, to->tasks--;
    if (copied) to->bytes += from->bytes;
    else task->status = DOCA_ERROR_IO_FAILED, dma->context.state = DOCA_CTX_STATE_STOPPING;
    (copied ? dma->done : dma->failed)(copy, task->data, dma->context.data);
}

static bool no_events(struct doca_ctx *context) {
    (void)context;
    return false;
}

static void stopped(struct doca_ctx *context) { (void)context; }

doca_error_t doca_dma_cap_task_memcpy_is_supported(const struct doca_devinfo *info) {
    return info->is_capable ? DOCA_SUCCESS : DOCA_ERROR_NOT_SUPPORTED;
}

doca_error_t doca_dma_cap_task_memcpy_get_max_buf_size(const struct doca_devinfo *info, uint64_t *bytes) {
    REQUIRE(info->is_capable);
    MAY_FAIL();
    *bytes = setting("dma_bytes", 48 << 10);
    return DOCA_SUCCESS;
}

doca_error_t doca_dma_cap_get_max_num_tasks(struct doca_dma *dma, uint32_t *tasks) {
    REQUIRE(dma != NULL);
    MAY_FAIL();
    *tasks = setting("dma_tasks", 6);
    return DOCA_SUCCESS;
}

doca_error_t doca_dma_create(struct doca_dev *device, struct doca_dma **dma) {
    static const struct kind kind = {start, submit, finish, no_events, stopped};
    MAY_FAIL();
    NEW(*dma);
    context_init(&(*dma)->context, &kind, device);
    return DOCA_SUCCESS;
}

doca_error_t doca_dma_destroy(struct doca_dma *dma) {
    context_end(&dma->context);
    free(dma);
    return DOCA_SUCCESS;
}

struct doca_ctx *doca_dma_as_ctx(struct doca_dma *dma) { return &dma->context; }

doca_error_t doca_dma_task_memcpy_set_conf(struct doca_dma *dma, doca_dma_task_memcpy_completion_cb_t done,
                                           doca_dma_task_memcpy_completion_cb_t failed, uint32_t tasks) {
    REQUIRE(dma->context.state == DOCA_CTX_STATE_IDLE && done && failed && tasks <= setting("dma_tasks", 6));
    MAY_FAIL();
    dma->done = done, dma->failed = failed, dma->context.pool = tasks;
    return DOCA_SUCCESS;
}

doca_error_t doca_dma_task_memcpy_alloc_init(struct doca_dma *dma, const struct doca_buf *from,
                                             struct doca_buf *to, union doca_data data,
                                             struct doca_dma_task_memcpy **task) {
    MAY_FAIL();
    doca_error_t result = task_init(&dma->context, sizeof **task, task);
    if (result == DOCA_SUCCESS)
        (*task)->from = (struct doca_buf *)from, (*task)->to = to, (*task)->task.data = data;
    return result;
}

struct doca_task *doca_dma_task_memcpy_as_task(struct doca_dma_task_memcpy *task) { return &task->task; }

const struct doca_buf *doca_dma_task_memcpy_get_src(const struct doca_dma_task_memcpy *task) {
    return task->from;
}

struct doca_buf *doca_dma_task_memcpy_get_dst(const struct doca_dma_task_memcpy *task) { return task->to; }
