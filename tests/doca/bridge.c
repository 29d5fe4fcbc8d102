/* The RDMA bridge. It works only together with the stand-in for libibverbs, which moves the bytes.
 *
 * With own_keys=0 no queue pair takes the key of the card's own memory, and with imported_keys=0 none takes that of an
 * import. With imported_keys=2 an import's key is taken, but reaches the wrong bytes. */
#include "stand_in.h"

#include <dlfcn.h>

/* The access flags of libibverbs. */
enum { LOCAL_WRITE = 1, REMOTE_WRITE = 2, REMOTE_READ = 4 };

/* A function of the libibverbs that the process has loaded. */
static void *verbs(const char *name) {
    void *library = dlopen("libibverbs.so.1", RTLD_NOW | RTLD_NOLOAD);
    void *function = library ? dlsym(library, name) : NULL;
    REQUIRE(function != NULL);
    return function;
}

#define VERBS(result, name, ...) ((result(*)(__VA_ARGS__))verbs(#name))

void bridge_close(struct doca_dev *device) {
    if (device->domain == NULL) return;
    VERBS(int, ibv_dealloc_pd, struct ibv_pd *)(device->domain);
    VERBS(int, ibv_close_device, void *)(device->verbs_context);
}

void bridge_drop_key(struct doca_mmap *map) {
    if (map->key != 0) VERBS(void, stand_in_drop_key, uint32_t)(map->key);
}

#ifndef WITHOUT_EXPERIMENTAL
doca_error_t doca_rdma_bridge_get_dev_pd(const struct doca_dev *constant, struct ibv_pd **domain) {
    struct doca_dev *device = (struct doca_dev *)constant;
    MAY_FAIL();
    int count;
    void **list = VERBS(void **, ibv_get_device_list, int *)(&count);
    for (int index = 0; index < count && device->domain == NULL; index++) {
        if (strcmp(VERBS(const char *, ibv_get_device_name, void *)(list[index]), device->info.name) != 0) continue;
        device->verbs_context = VERBS(void *, ibv_open_device, void *)(list[index]);
        device->domain = VERBS(struct ibv_pd *, ibv_alloc_pd, void *)(device->verbs_context);
    }
    VERBS(void, ibv_free_device_list, void **)(list);
    REQUIRE(device->domain != NULL);
    *domain = device->domain;
    return DOCA_SUCCESS;
}

/* The key works only in the domain of the map's own device, and allows only what the map's permissions do. */
doca_error_t doca_rdma_bridge_get_buf_mkey(const struct doca_buf *buffer, struct doca_dev *device, uint32_t *key) {
    struct doca_mmap *map = buffer->map;
    const struct export *it = &map->export;
    REQUIRE(map->device == device && device->domain != NULL);
    MAY_FAIL();
    long quality = setting(map->is_imported ? "imported_keys" : "own_keys", 1);
    unsigned access = (it->access & DOCA_ACCESS_FLAG_LOCAL_READ_WRITE ? LOCAL_WRITE : 0) |
                      (it->access & DOCA_ACCESS_FLAG_RDMA_WRITE ? REMOTE_WRITE : 0) |
                      (it->access & DOCA_ACCESS_FLAG_RDMA_READ ? REMOTE_READ : 0);
    if (map->key == 0 && quality != 0) {
        map->key = VERBS(uint32_t, stand_in_make_key, struct ibv_pd *, void *, size_t, unsigned, pid_t, void *,
                         volatile void *, int64_t)(device->domain, it->start, it->bytes, access,
                                                   map->is_imported ? it->process : 0, it->guard, it->writing,
                                                   quality == 2 ? -8 : 0);
    }
    *key = map->key;
    return DOCA_SUCCESS;
}

doca_error_t doca_mmap_get_memrange(const struct doca_mmap *map, void **start, size_t *bytes) {
    REQUIRE(map->is_started);
    MAY_FAIL();
    *start = map->export.start, *bytes = map->export.bytes;
    return DOCA_SUCCESS;
}
#endif
