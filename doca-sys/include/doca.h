/* What outboard calls in DOCA 2.9 to 3.x, and nothing else. A release may lack the last
 * six functions.
 *
 * With OUTBOARD_DOCA_SDK defined, the SDK's own headers come first, and the compiler rejects any value or
 * declaration here that disagrees with them. */
#ifndef OUTBOARD_DOCA_H
#define OUTBOARD_DOCA_H

#include <stddef.h>
#include <stdint.h>

#define OUTBOARD_DOCA_ERRORS(X) \
    X(DOCA_SUCCESS, 0) X(DOCA_ERROR_NOT_PERMITTED, 2) X(DOCA_ERROR_NOT_SUPPORTED, 4) X(DOCA_ERROR_AGAIN, 5) \
    X(DOCA_ERROR_INVALID_VALUE, 6) X(DOCA_ERROR_NO_MEMORY, 7) X(DOCA_ERROR_CONNECTION_RESET, 11) \
    X(DOCA_ERROR_CONNECTION_ABORTED, 12) X(DOCA_ERROR_IO_FAILED, 17) X(DOCA_ERROR_BAD_STATE, 18) \
    X(DOCA_ERROR_DRIVER, 21) X(DOCA_ERROR_IN_PROGRESS, 26)
#define OUTBOARD_DOCA_STATES(X) \
    X(DOCA_CTX_STATE_IDLE, 0) X(DOCA_CTX_STATE_STARTING, 1) X(DOCA_CTX_STATE_RUNNING, 2) \
    X(DOCA_CTX_STATE_STOPPING, 3)
#define OUTBOARD_DOCA_ACCESS(X) \
    X(DOCA_ACCESS_FLAG_LOCAL_READ_WRITE, 1) X(DOCA_ACCESS_FLAG_RDMA_READ, 2) X(DOCA_ACCESS_FLAG_RDMA_WRITE, 4) \
    X(DOCA_ACCESS_FLAG_PCI_READ_ONLY, 16) X(DOCA_ACCESS_FLAG_PCI_READ_WRITE, 32)
#define OUTBOARD_DOCA_FILTERS(X) X(DOCA_DEVINFO_REP_FILTER_NET, 2)
#define OUTBOARD_DOCA_FUNCTIONS(X) X(DOCA_PCI_FUNC_TYPE_PF, 0) X(DOCA_PCI_FUNC_TYPE_VF, 1)
#define OUTBOARD_DOCA_EVENT_MODES(X) X(DOCA_PE_EVENT_MODE_PROGRESS_SELECTIVE, 0) X(DOCA_PE_EVENT_MODE_PROGRESS_ALL, 1)
#define OUTBOARD_DOCA_LOG_LEVELS(X) X(DOCA_LOG_LEVEL_WARNING, 40) X(DOCA_LOG_LEVEL_DEBUG, 60)

#ifdef OUTBOARD_DOCA_SDK
#include <doca_buf.h>
#include <doca_buf_inventory.h>
#include <doca_comch.h>
#include <doca_ctx.h>
#include <doca_dev.h>
#include <doca_dma.h>
#include <doca_error.h>
#include <doca_log.h>
#include <doca_mmap.h>
#include <doca_pe.h>
#include <doca_rdma_bridge.h>
#define OUTBOARD_DOCA_VALUE(name, value) _Static_assert(name == value, #name);
#define OUTBOARD_DOCA_ENUM(tag, values) values(OUTBOARD_DOCA_VALUE) _Static_assert(sizeof(enum tag) == 4, #tag)
_Static_assert(sizeof(union doca_data) == 8, "doca_data");
#else
#define OUTBOARD_DOCA_VALUE(name, value) name = value,
#define OUTBOARD_DOCA_ENUM(tag, values) enum tag { values(OUTBOARD_DOCA_VALUE) }
union doca_data {
    void *ptr;
    uint64_t u64;
};
#endif

OUTBOARD_DOCA_ENUM(doca_error, OUTBOARD_DOCA_ERRORS);
OUTBOARD_DOCA_ENUM(doca_ctx_states, OUTBOARD_DOCA_STATES);
OUTBOARD_DOCA_ENUM(doca_access_flag, OUTBOARD_DOCA_ACCESS);
OUTBOARD_DOCA_ENUM(doca_devinfo_rep_filter, OUTBOARD_DOCA_FILTERS);
OUTBOARD_DOCA_ENUM(doca_pci_func_type, OUTBOARD_DOCA_FUNCTIONS);
OUTBOARD_DOCA_ENUM(doca_pe_event_mode, OUTBOARD_DOCA_EVENT_MODES);
OUTBOARD_DOCA_ENUM(doca_log_level, OUTBOARD_DOCA_LOG_LEVELS);
typedef enum doca_error doca_error_t;

struct doca_buf;
struct doca_buf_inventory;
struct doca_comch_client;
struct doca_comch_connection;
struct doca_comch_event_connection_status_changed;
struct doca_comch_event_msg_recv;
struct doca_comch_server;
struct doca_comch_task_send;
struct doca_ctx;
struct doca_dev;
struct doca_dev_rep;
struct doca_devinfo;
struct doca_devinfo_rep;
struct doca_dma;
struct doca_dma_task_memcpy;
struct doca_log_backend;
struct doca_mmap;
struct doca_pe;
struct doca_task;
struct ibv_pd;

const char *doca_error_get_name(doca_error_t error);

/* Devices. A PCI address needs 13 bytes, and a verbs name 64. */
doca_error_t doca_devinfo_create_list(struct doca_devinfo ***list, uint32_t *count);
doca_error_t doca_devinfo_destroy_list(struct doca_devinfo **list);
doca_error_t doca_devinfo_get_pci_addr_str(const struct doca_devinfo *info, char *text);
doca_error_t doca_devinfo_get_ibdev_name(const struct doca_devinfo *info, char *text, uint32_t room);
doca_error_t doca_dev_open(struct doca_devinfo *info, struct doca_dev **device);
doca_error_t doca_dev_close(struct doca_dev *device);
struct doca_devinfo *doca_dev_as_devinfo(const struct doca_dev *device);

/* The host's functions, as the card sees them. */
doca_error_t doca_devinfo_rep_create_list(struct doca_dev *device, int filter, struct doca_devinfo_rep ***list,
                                          uint32_t *count);
doca_error_t doca_devinfo_rep_destroy_list(struct doca_devinfo_rep **list);
doca_error_t doca_devinfo_rep_get_pci_addr_str(const struct doca_devinfo_rep *info, char *text);
doca_error_t doca_devinfo_rep_get_pci_func_type(const struct doca_devinfo_rep *info,
                                                enum doca_pci_func_type *type);
doca_error_t doca_dev_rep_open(struct doca_devinfo_rep *info, struct doca_dev_rep **representor);
doca_error_t doca_dev_rep_close(struct doca_dev_rep *representor);

/* Progress engines, contexts and tasks. Callbacks run inside doca_pe_progress, which gives 1 if any did. */
doca_error_t doca_pe_create(struct doca_pe **engine);
doca_error_t doca_pe_destroy(struct doca_pe *engine);
doca_error_t doca_pe_connect_ctx(struct doca_pe *engine, struct doca_ctx *context);
uint8_t doca_pe_progress(struct doca_pe *engine);
doca_error_t doca_pe_get_notification_handle(const struct doca_pe *engine, int *fd);
doca_error_t doca_pe_request_notification(struct doca_pe *engine);
doca_error_t doca_pe_clear_notification(struct doca_pe *engine, int fd);
doca_error_t doca_ctx_start(struct doca_ctx *context);
doca_error_t doca_ctx_stop(struct doca_ctx *context);
doca_error_t doca_ctx_get_state(const struct doca_ctx *context, enum doca_ctx_states *state);
doca_error_t doca_ctx_set_user_data(struct doca_ctx *context, union doca_data data);
doca_error_t doca_ctx_get_user_data(const struct doca_ctx *context, union doca_data *data);
doca_error_t doca_task_submit(struct doca_task *task);
void doca_task_free(struct doca_task *task);
doca_error_t doca_task_get_status(const struct doca_task *task);
void doca_task_set_user_data(struct doca_task *task, union doca_data data);

/* Memory maps, and buffers in them. */
doca_error_t doca_mmap_cap_is_export_pci_supported(const struct doca_devinfo *info, uint8_t *yes);
doca_error_t doca_mmap_cap_is_create_from_export_pci_supported(const struct doca_devinfo *info, uint8_t *yes);
doca_error_t doca_mmap_create(struct doca_mmap **map);
doca_error_t doca_mmap_destroy(struct doca_mmap *map);
doca_error_t doca_mmap_add_dev(struct doca_mmap *map, struct doca_dev *device);
doca_error_t doca_mmap_set_memrange(struct doca_mmap *map, void *start, size_t bytes);
doca_error_t doca_mmap_set_permissions(struct doca_mmap *map, uint32_t access);
doca_error_t doca_mmap_start(struct doca_mmap *map);
doca_error_t doca_mmap_export_pci(struct doca_mmap *map, const struct doca_dev *device, const void **exported,
                                  size_t *bytes);
doca_error_t doca_mmap_create_from_export(const union doca_data *data, const void *exported, size_t bytes,
                                          struct doca_dev *device, struct doca_mmap **map);
doca_error_t doca_buf_inventory_create(size_t buffers, struct doca_buf_inventory **inventory);
doca_error_t doca_buf_inventory_start(struct doca_buf_inventory *inventory);
doca_error_t doca_buf_inventory_destroy(struct doca_buf_inventory *inventory);
doca_error_t doca_buf_inventory_buf_get_by_args(struct doca_buf_inventory *inventory, struct doca_mmap *map,
                                                void *start, size_t bytes, void *data, size_t data_bytes,
                                                struct doca_buf **buffer);
doca_error_t doca_buf_dec_refcount(struct doca_buf *buffer, uint16_t *left);

/* DMA. A task appends its source's data to its destination's. */
typedef void (*doca_dma_task_memcpy_completion_cb_t)(struct doca_dma_task_memcpy *task,
                                                     union doca_data task_data, union doca_data context_data);
doca_error_t doca_dma_cap_task_memcpy_is_supported(const struct doca_devinfo *info);
doca_error_t doca_dma_cap_task_memcpy_get_max_buf_size(const struct doca_devinfo *info, uint64_t *bytes);
doca_error_t doca_dma_cap_get_max_num_tasks(struct doca_dma *dma, uint32_t *tasks);
doca_error_t doca_dma_create(struct doca_dev *device, struct doca_dma **dma);
doca_error_t doca_dma_destroy(struct doca_dma *dma);
struct doca_ctx *doca_dma_as_ctx(struct doca_dma *dma);
doca_error_t doca_dma_task_memcpy_set_conf(struct doca_dma *dma, doca_dma_task_memcpy_completion_cb_t done,
                                           doca_dma_task_memcpy_completion_cb_t failed, uint32_t tasks);
doca_error_t doca_dma_task_memcpy_alloc_init(struct doca_dma *dma, const struct doca_buf *from,
                                             struct doca_buf *to, union doca_data data,
                                             struct doca_dma_task_memcpy **task);
struct doca_task *doca_dma_task_memcpy_as_task(struct doca_dma_task_memcpy *task);
const struct doca_buf *doca_dma_task_memcpy_get_src(const struct doca_dma_task_memcpy *task);
struct doca_buf *doca_dma_task_memcpy_get_dst(const struct doca_dma_task_memcpy *task);

/* Comch: messages between a server on the card and its clients on the host. */
typedef void (*doca_comch_task_send_completion_cb_t)(struct doca_comch_task_send *task,
                                                     union doca_data task_data, union doca_data context_data);
typedef void (*doca_comch_event_msg_recv_cb_t)(struct doca_comch_event_msg_recv *event, uint8_t *message,
                                               uint32_t bytes, struct doca_comch_connection *connection);
typedef void (*doca_comch_event_connection_status_changed_cb_t)(
    struct doca_comch_event_connection_status_changed *event, struct doca_comch_connection *connection,
    uint8_t succeeded);
doca_error_t doca_comch_cap_server_is_supported(const struct doca_devinfo *info);
doca_error_t doca_comch_cap_client_is_supported(const struct doca_devinfo *info);
doca_error_t doca_comch_cap_get_max_name_len(const struct doca_devinfo *info, uint32_t *bytes);
doca_error_t doca_comch_cap_get_max_msg_size(const struct doca_devinfo *info, uint32_t *bytes);
doca_error_t doca_comch_cap_get_max_recv_queue_size(const struct doca_devinfo *info, uint32_t *messages);
doca_error_t doca_comch_cap_get_max_send_tasks(const struct doca_devinfo *info, uint32_t *tasks);
doca_error_t doca_comch_cap_get_max_clients(const struct doca_devinfo *info, uint32_t *clients);
struct doca_task *doca_comch_task_send_as_task(struct doca_comch_task_send *task);
doca_error_t doca_comch_connection_set_user_data(struct doca_comch_connection *connection, union doca_data data);
union doca_data doca_comch_connection_get_user_data(const struct doca_comch_connection *connection);

doca_error_t doca_comch_server_create(struct doca_dev *device, struct doca_dev_rep *representor,
                                      const char *name, struct doca_comch_server **server);
doca_error_t doca_comch_server_destroy(struct doca_comch_server *server);
struct doca_ctx *doca_comch_server_as_ctx(struct doca_comch_server *server);
struct doca_comch_server *doca_comch_server_get_server_ctx(const struct doca_comch_connection *connection);
doca_error_t doca_comch_server_set_max_msg_size(struct doca_comch_server *server, uint32_t bytes);
doca_error_t doca_comch_server_set_recv_queue_size(struct doca_comch_server *server, uint32_t messages);
doca_error_t doca_comch_server_task_send_set_conf(struct doca_comch_server *server,
                                                  doca_comch_task_send_completion_cb_t done,
                                                  doca_comch_task_send_completion_cb_t failed, uint32_t tasks);
doca_error_t doca_comch_server_event_msg_recv_register(struct doca_comch_server *server,
                                                       doca_comch_event_msg_recv_cb_t received);
doca_error_t doca_comch_server_event_connection_status_changed_register(
    struct doca_comch_server *server, doca_comch_event_connection_status_changed_cb_t connected,
    doca_comch_event_connection_status_changed_cb_t disconnected);
doca_error_t doca_comch_server_task_send_alloc_init(struct doca_comch_server *server,
                                                    struct doca_comch_connection *connection,
                                                    const void *message, uint32_t bytes,
                                                    struct doca_comch_task_send **task);
doca_error_t doca_comch_server_disconnect(struct doca_comch_server *server,
                                          struct doca_comch_connection *connection);

doca_error_t doca_comch_client_create(struct doca_dev *device, const char *name,
                                      struct doca_comch_client **client);
doca_error_t doca_comch_client_destroy(struct doca_comch_client *client);
struct doca_ctx *doca_comch_client_as_ctx(struct doca_comch_client *client);
struct doca_comch_client *doca_comch_client_get_client_ctx(const struct doca_comch_connection *connection);
doca_error_t doca_comch_client_set_max_msg_size(struct doca_comch_client *client, uint32_t bytes);
doca_error_t doca_comch_client_set_recv_queue_size(struct doca_comch_client *client, uint32_t messages);
doca_error_t doca_comch_client_task_send_set_conf(struct doca_comch_client *client,
                                                  doca_comch_task_send_completion_cb_t done,
                                                  doca_comch_task_send_completion_cb_t failed, uint32_t tasks);
doca_error_t doca_comch_client_event_msg_recv_register(struct doca_comch_client *client,
                                                       doca_comch_event_msg_recv_cb_t received);
doca_error_t doca_comch_client_get_connection(const struct doca_comch_client *client,
                                              struct doca_comch_connection **connection);
doca_error_t doca_comch_client_task_send_alloc_init(struct doca_comch_client *client,
                                                    struct doca_comch_connection *connection,
                                                    const void *message, uint32_t bytes,
                                                    struct doca_comch_task_send **task);

/* Only the direct path calls these, and it does without them. The first two are the RDMA bridge. */
doca_error_t doca_rdma_bridge_get_dev_pd(const struct doca_dev *device, struct ibv_pd **domain);
doca_error_t doca_rdma_bridge_get_buf_mkey(const struct doca_buf *buffer, struct doca_dev *device, uint32_t *key);
doca_error_t doca_mmap_get_memrange(const struct doca_mmap *map, void **start, size_t *bytes);

/* These are experimental in 2.10, so any release may lack them. */
doca_error_t doca_pe_set_event_mode(struct doca_pe *engine, enum doca_pe_event_mode mode);
doca_error_t doca_log_backend_create_with_fd_sdk(int fd, struct doca_log_backend **backend);
doca_error_t doca_log_backend_set_sdk_level(struct doca_log_backend *backend, uint32_t level);

#endif
