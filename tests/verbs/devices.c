/* Devices, their ports and tables, and their events. */
#include "stand_in.h"

#include <arpa/inet.h>
#include <stdarg.h>
#include <sys/inotify.h>

#undef ibv_query_port

#define MOST_DEVICES 16

/* One line of the machine's file. */
struct layout {
    char name[32], layer[16], addresses[256];
    int ports, lanes, lane_gigabits, mtu, gid_table, pkey_table, first_full_pkey;
};

struct device {
    struct ibv_context context;
    struct ibv_device device;
    bool has_failed;
};

void violation(const char *function, const char *rule) {
    fprintf(stderr, "verbs stand-in: %s requires %s\n", function, rule);
    abort();
}

const char *path_in_network(char *room, const char *format, ...) {
    REQUIRE(getenv("VERBS_STAND_IN") != NULL);
    int at = snprintf(room, 400, "%s/", getenv("VERBS_STAND_IN"));
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(room + at, 100, format, arguments);
    va_end(arguments);
    return room;
}

long setting(const char *path, long otherwise) {
    FILE *file = fopen(path, "re");
    if (file == NULL) return otherwise;
    long value;
    if (fscanf(file, "%ld", &value) != 1) value = 1;
    fclose(file);
    return value;
}

void record(struct ibv_context *context, const char *command) {
    int file = open(PATH("commands"), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0666);
    dprintf(file, "%d %s %s\n", getpid(), command, context->device->name);
    close(file);
}

/* The file is read for each query, so that a test can change it. */
static int read_machine(struct layout *all) {
    FILE *file = fopen(getenv("VERBS_STAND_IN_MACHINE"), "re");
    REQUIRE(file != NULL);
    int count = 0;
    for (char line[512]; fgets(line, sizeof line, file);) {
        if (line[0] == '#' || line[0] == '\n') continue;
        REQUIRE(count < MOST_DEVICES);
        struct layout *it = &all[count++];
        REQUIRE(sscanf(line, "%31s %d %15s %dx%d %d %d %d %d %255s", it->name, &it->ports, it->layer, &it->lanes,
                       &it->lane_gigabits, &it->mtu, &it->gid_table, &it->pkey_table, &it->first_full_pkey,
                       it->addresses) == 10);
    }
    fclose(file);
    return count;
}

static struct layout layout_of(struct ibv_context *context) {
    struct layout all[MOST_DEVICES];
    for (int index = read_machine(all); index-- > 0;)
        if (strcmp(all[index].name, context->device->name) == 0) return all[index];
    violation(__func__, "a device that the machine has");
}

static bool is_ethernet(const struct layout *it) { return strcmp(it->layer, "ethernet") == 0; }

enum ibv_fork_status ibv_is_fork_initialized(void) { return IBV_FORK_UNNEEDED; }
int ibv_fork_init(void) { return 0; }

struct list {
    struct ibv_device *pointers[MOST_DEVICES + 1], devices[MOST_DEVICES];
};

struct ibv_device **ibv_get_device_list(int *count) {
    struct layout all[MOST_DEVICES];
    struct list *list;
    NEW(list);
    *count = read_machine(all);
    for (int index = 0; index < *count; index++) {
        list->pointers[index] = &list->devices[index];
        strcpy(list->devices[index].name, all[index].name);
    }
    return list->pointers;
}

void ibv_free_device_list(struct ibv_device **list) { free(list); }
const char *ibv_get_device_name(struct ibv_device *device) { return device->name; }

struct ibv_context *ibv_open_device(struct ibv_device *listed) {
    struct device *it;
    NEW(it);
    it->device = *listed, it->context.device = &it->device;
    it->context.async_fd = inotify_init1(IN_CLOEXEC);
    REQUIRE(inotify_add_watch(it->context.async_fd, PATH("events"), IN_CLOSE_WRITE) >= 0);
    join_network(&it->context.ops);
    record(&it->context, "open");
    return &it->context;
}

int ibv_close_device(struct ibv_context *context) {
    close(context->async_fd);
    free(context);
    return 0;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attributes) {
    record(context, "query_device");
    *attributes = (struct ibv_device_attr){.fw_ver = "stand-in",
                                           .max_cqe = setting(PATH("max_cqe"), 4194303),
                                           .max_qp_rd_atom = 16,
                                           .max_qp_init_rd_atom = 16,
                                           .phys_port_cnt = layout_of(context).ports};
    return 0;
}

/* The exported function takes an older struct, which ends at `flags`. */
int ibv_query_port(struct ibv_context *context, uint8_t number, struct _compat_ibv_port_attr *older) {
    struct layout it = layout_of(context);
    REQUIRE(number >= 1 && number <= it.ports);
    record(context, "query_port");
    struct ibv_port_attr port = {
        .state = IBV_PORT_ACTIVE,
        .active_mtu = __builtin_ctz(it.mtu / 128),
        .gid_tbl_len = it.gid_table,
        .max_msg_sz = 1 << 30,
        .pkey_tbl_len = it.pkey_table,
        .lid = !is_ethernet(&it),
        .active_width = it.lanes == 4 ? 2 : it.lanes == 2 ? 16 : 1,
        .active_speed = it.lane_gigabits / 25 * 32,
        .link_layer = is_ethernet(&it) ? IBV_LINK_LAYER_ETHERNET : IBV_LINK_LAYER_INFINIBAND};
    memcpy(older, &port, offsetof(struct ibv_port_attr, flags) + 1);
    return 0;
}

int ibv_query_pkey(struct ibv_context *context, uint8_t, int index, __be16 *pkey) {
    record(context, "query_pkey");
    *pkey = htons(index == layout_of(context).first_full_pkey ? 0xffff : index == 0 ? 0x7fff : 0);
    return 0;
}

/* On Ethernet each address gives a RoCE v1 entry and then a v2 one. */
ssize_t _ibv_query_gid_table(struct ibv_context *context, struct ibv_gid_entry *table, size_t room, uint32_t, size_t) {
    struct layout it = layout_of(context);
    size_t count = 0;
    record(context, "query_gid_table");
    for (char *rest = it.addresses, *text; it.gid_table > 0 && (text = strsep(&rest, ","));) {
        union ibv_gid gid = {.raw = {[10] = 0xff, [11] = 0xff}};
        REQUIRE(inet_pton(AF_INET, text, gid.raw + 12) == 1 || inet_pton(AF_INET6, text, gid.raw) == 1);
        for (int type = is_ethernet(&it); type <= 2 * is_ethernet(&it); type++, count++) {
            if (count == room) return -EINVAL;
            table[count] = (struct ibv_gid_entry){.gid = gid, .gid_index = count, .port_num = 1, .gid_type = type};
        }
    }
    return count;
}

/* After a restart the file is never read, so that it stays readable. */
int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event) {
    struct device *it = (struct device *)context;
    char notices[4096];
    if (it->has_failed) return errno = EIO, -1;
    it->has_failed = setting(PATH("events/restart"), 0);
    event->event_type = it->has_failed ? IBV_EVENT_DEVICE_FATAL : IBV_EVENT_GID_CHANGE;
    return it->has_failed || read(context->async_fd, notices, sizeof notices) > 0 ? 0 : -1;
}

void ibv_ack_async_event(struct ibv_async_event *) {}

const char *ibv_event_type_str(enum ibv_event_type type) {
    return type == IBV_EVENT_DEVICE_FATAL ? "device fatal" : "GID change";
}
