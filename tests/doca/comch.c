/* Comch, over abstract Unix sockets. A message leaves as its task is submitted, and a client's handshake
 * needs the server's progress. */
#include "stand_in.h"

#include <errno.h>
#include <linux/capability.h>
#include <stdio.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>

#define NAME_BYTES 48
#define MOST_MESSAGE_BYTES 4080
#define MOST_CLIENTS 512

static long max_message(void) { return setting("message_bytes", 128); }
static long max_queue(void) { return setting("queue", 256); }
static long max_sends(void) { return setting("sends", 3); }
static long max_clients(void) { return setting("clients", 64); }

struct doca_comch_connection {
    struct end *end;
    struct doca_comch_connection *next;
    /* Negative once the connection is over. It is kept, so that a later use is caught. */
    int socket;
    union doca_data data;
    bool was_told_again;
};

/* A server or a client. */
struct end {
    struct doca_ctx context;
    struct doca_dev_rep *representor;
    struct sockaddr_un address;
    int listener, clients;
    uint32_t message_bytes, queue;
    struct doca_comch_connection *connections;
    doca_comch_task_send_completion_cb_t sent, failed;
    doca_comch_event_msg_recv_cb_t received;
    doca_comch_event_connection_status_changed_cb_t connected, disconnected;
};

struct doca_comch_server {
    struct end end;
};

struct doca_comch_client {
    struct end end;
};

struct doca_comch_task_send {
    struct doca_task task;
    struct doca_comch_connection *connection;
    const void *message;
    uint32_t bytes;
    uint8_t copy[];
};

struct arrival {
    struct arrival *next;
    struct doca_comch_connection *connection;
    /* 0 for the end of the connection. */
    ssize_t bytes;
    uint8_t message[];
};

static void watch(struct end *end, int socket, void *owner) {
    struct epoll_event event = {.events = EPOLLIN, .data.ptr = owner};
    REQUIRE(epoll_ctl(end->context.engine->sockets, EPOLL_CTL_ADD, socket, &event) == 0);
}

static struct doca_comch_connection *add_connection(struct end *end, int socket) {
    struct doca_comch_connection *connection;
    NEW(connection);
    *connection = (struct doca_comch_connection){.end = end, .next = end->connections, .socket = socket};
    end->connections = connection, end->clients++;
    watch(end, socket, connection);
    return connection;
}

static void hang_up(struct doca_comch_connection *connection) {
    if (connection->socket < 0) return;
    epoll_ctl(connection->end->context.engine->sockets, EPOLL_CTL_DEL, connection->socket, NULL);
    shutdown(connection->socket, SHUT_RDWR);
    close(connection->socket);
    connection->socket = -1, connection->end->clients--;
}

static doca_error_t start(struct doca_ctx *context) {
    struct end *end = (struct end *)context;
    REQUIRE(end->received != NULL && (end->representor == NULL || end->connected != NULL));
    int made = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    struct sockaddr *address = (struct sockaddr *)&end->address;
    if (end->representor == NULL && connect(made, address, sizeof end->address) == 0) {
        add_connection(end, made);
        return DOCA_ERROR_IN_PROGRESS;
    }
    if (end->representor && bind(made, address, sizeof end->address) == 0 && listen(made, MOST_CLIENTS) == 0) {
        watch(end, end->listener = made, NULL);
        return DOCA_SUCCESS;
    }
    close(made);
    return DOCA_ERROR_CONNECTION_ABORTED;
}

static void submit(struct doca_task *task) {
    static atomic_long sends;
    struct doca_comch_task_send *out = (struct doca_comch_task_send *)task;
    memcpy(out->copy, out->message, out->bytes);
    if (injected("send", &sends) || send(out->connection->socket, out->copy, out->bytes, MSG_NOSIGNAL) < 0)
        task->status = DOCA_ERROR_CONNECTION_RESET;
}

static void finish(struct doca_task *task) {
    struct doca_comch_task_send *out = (struct doca_comch_task_send *)task;
    struct end *end = (struct end *)task->context;
    bool message_was_left_alone = memcmp(out->copy, out->message, out->bytes) == 0;
    REQUIRE(message_was_left_alone);
    (task->status == DOCA_SUCCESS ? end->sent : end->failed)(out, task->data, end->context.data);
}

static void admit(struct end *end) {
    int socket = accept4(end->listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
    if (socket < 0) return;
    if (end->clients == max_clients() || send(socket, "", 1, MSG_NOSIGNAL) != 1) close(socket);
    else end->connected(NULL, add_connection(end, socket), 1);
}

static void deliver(struct end *end, struct arrival *arrival) {
    struct doca_comch_connection *connection = arrival->connection;
    if (connection->socket < 0) return;
    if (arrival->bytes == 0) {
        if (end->representor) end->disconnected(NULL, connection, 1);
        /* With quiet=1 a running client learns of a lost server only from its sends. */
        else if (end->context.state == DOCA_CTX_STATE_STARTING || !setting("quiet", 0))
            end->context.state = DOCA_CTX_STATE_STOPPING;
        hang_up(connection);
    } else if (end->context.state == DOCA_CTX_STATE_STARTING) {
        end->context.state = DOCA_CTX_STATE_RUNNING;
    } else {
        end->received(NULL, arrival->message, arrival->bytes, connection);
        explicit_bzero(arrival->message, arrival->bytes);
    }
}

/* Takes all that has arrived before any callback runs, to see whether it would have fitted the queue. */
static bool poll_end(struct doca_ctx *context) {
    struct end *end = (struct end *)context;
    struct epoll_event events[MOST_CLIENTS + 1];
    struct arrival *arrivals = NULL, **last = &arrivals;
    int ready = epoll_wait(context->engine->sockets, events, MOST_CLIENTS + 1, 0);
    uint32_t waiting_messages = 0;
    for (int index = 0; index < ready; index++) {
        struct doca_comch_connection *connection = events[index].data.ptr;
        if (connection == NULL) admit(end);
        while (connection) {
            uint8_t message[MOST_MESSAGE_BYTES];
            ssize_t bytes = recv(connection->socket, message, sizeof message, 0);
            if (bytes < 0 && errno == ECONNRESET) continue;
            if (bytes < 0) break;
            REQUIRE(bytes <= end->message_bytes && (waiting_messages += bytes > 0) <= end->queue);
            REQUIRE((*last = malloc(sizeof **last + bytes)) != NULL);
            **last = (struct arrival){.connection = connection, .bytes = bytes};
            memcpy((*last)->message, message, bytes);
            last = &(*last)->next;
            if (bytes == 0) break;
        }
    }
    for (struct arrival *next; arrivals; arrivals = next) {
        deliver(end, arrivals);
        next = arrivals->next;
        free(arrivals);
    }
    return ready > 0;
}

static void stopped(struct doca_ctx *context) {
    struct end *end = (struct end *)context;
    for (struct doca_comch_connection *next; end->connections; end->connections = next) {
        hang_up(end->connections);
        next = end->connections->next;
        free(end->connections);
    }
    if (end->representor) close(end->listener);
}

static void create(struct end *end, struct doca_dev *device, const char *name) {
    static const struct kind kind = {start, submit, finish, poll_end, stopped};
    REQUIRE(strlen(name) < NAME_BYTES);
    context_init(&end->context, &kind, device);
    end->address.sun_family = AF_UNIX;
    snprintf(end->address.sun_path + 1, sizeof end->address.sun_path - 1, "doca-stand-in/%s", name);
    end->message_bytes = 16, end->queue = 1;
}

static doca_error_t new_send(struct end *end, struct doca_comch_connection *connection, const void *message,
                             uint32_t bytes, struct doca_comch_task_send **task) {
    REQUIRE(connection->end == end && (connection->socket >= 0 || end->representor == NULL));
    REQUIRE(bytes > 0 && bytes <= end->message_bytes);
    MAY_FAIL();
    doca_error_t result = task_init(&end->context, sizeof **task + bytes, task);
    if (result == DOCA_SUCCESS) (*task)->connection = connection, (*task)->message = message, (*task)->bytes = bytes;
    return result;
}

#define CAPABILITY(name, value) \
    doca_error_t doca_comch_cap_get_max_##name(const struct doca_devinfo *info, uint32_t *most) { \
        REQUIRE(info->is_capable); \
        MAY_FAIL(); \
        *most = value; \
        return DOCA_SUCCESS; \
    }

CAPABILITY(name_len, NAME_BYTES)
CAPABILITY(msg_size, max_message())
CAPABILITY(recv_queue_size, max_queue())
CAPABILITY(send_tasks, max_sends())
CAPABILITY(clients, max_clients())

#define CONFIGURE(holds, ...) \
    REQUIRE(it->end.context.state == DOCA_CTX_STATE_IDLE && (holds)); \
    MAY_FAIL(); \
    __VA_ARGS__; \
    return DOCA_SUCCESS

/* What servers and clients have alike. */
#define SIDE(side) \
    doca_error_t doca_comch_cap_##side##_is_supported(const struct doca_devinfo *info) { \
        return info->is_capable ? DOCA_SUCCESS : DOCA_ERROR_NOT_SUPPORTED; \
    } \
    doca_error_t doca_comch_##side##_destroy(struct doca_comch_##side *it) { \
        context_end(&it->end.context); \
        if (it->end.representor) it->end.representor->users--; \
        free(it); \
        return DOCA_SUCCESS; \
    } \
    struct doca_ctx *doca_comch_##side##_as_ctx(struct doca_comch_##side *it) { return &it->end.context; } \
    struct doca_comch_##side *doca_comch_##side##_get_##side##_ctx(const struct doca_comch_connection *of) { \
        REQUIRE(of->socket >= 0 && (of->end->representor != NULL) == (#side[0] == 's')); \
        return (struct doca_comch_##side *)of->end; \
    } \
    doca_error_t doca_comch_##side##_set_max_msg_size(struct doca_comch_##side *it, uint32_t bytes) { \
        CONFIGURE(bytes <= max_message(), it->end.message_bytes = bytes); \
    } \
    doca_error_t doca_comch_##side##_set_recv_queue_size(struct doca_comch_##side *it, uint32_t messages) { \
        CONFIGURE(messages <= max_queue(), it->end.queue = messages); \
    } \
    doca_error_t doca_comch_##side##_task_send_set_conf( \
        struct doca_comch_##side *it, doca_comch_task_send_completion_cb_t done, \
        doca_comch_task_send_completion_cb_t failed, uint32_t tasks) { \
        CONFIGURE(done && failed && tasks <= max_sends(), it->end.sent = done, it->end.failed = failed, \
                  it->end.context.pool = tasks); \
    } \
    doca_error_t doca_comch_##side##_event_msg_recv_register(struct doca_comch_##side *it, \
                                                             doca_comch_event_msg_recv_cb_t received) { \
        CONFIGURE(received != NULL, it->end.received = received); \
    } \
    doca_error_t doca_comch_##side##_task_send_alloc_init( \
        struct doca_comch_##side *it, struct doca_comch_connection *connection, const void *message, \
        uint32_t bytes, struct doca_comch_task_send **task) { \
        return new_send(&it->end, connection, message, bytes, task); \
    }

SIDE(server)
SIDE(client)

static bool has_capability(int capability) {
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct sets[2];
    return syscall(SYS_capget, &header, sets) == 0 && sets[0].effective >> capability & 1;
}

/* With privileged=1 a server needs CAP_NET_RAW. What a real one needs is not documented. */
doca_error_t doca_comch_server_create(struct doca_dev *device, struct doca_dev_rep *representor,
                                      const char *name, struct doca_comch_server **server) {
    REQUIRE(representor->device == device);
    if (setting("privileged", 0) && !has_capability(CAP_NET_RAW)) return DOCA_ERROR_NOT_PERMITTED;
    MAY_FAIL();
    NEW(*server);
    create(&(*server)->end, device, name);
    (*server)->end.representor = representor, representor->users++;
    return DOCA_SUCCESS;
}

doca_error_t doca_comch_server_event_connection_status_changed_register(
    struct doca_comch_server *it, doca_comch_event_connection_status_changed_cb_t connected,
    doca_comch_event_connection_status_changed_cb_t disconnected) {
    CONFIGURE(connected && disconnected, it->end.connected = connected, it->end.disconnected = disconnected);
}

/* The first attempt always finds the queue full. */
doca_error_t doca_comch_server_disconnect(struct doca_comch_server *server,
                                          struct doca_comch_connection *connection) {
    REQUIRE(server->end.context.state == DOCA_CTX_STATE_RUNNING);
    REQUIRE(connection->end == &server->end && connection->socket >= 0);
    if (!connection->was_told_again) return connection->was_told_again = true, DOCA_ERROR_AGAIN;
    hang_up(connection);
    return DOCA_SUCCESS;
}

doca_error_t doca_comch_client_create(struct doca_dev *device, const char *name,
                                      struct doca_comch_client **client) {
    MAY_FAIL();
    NEW(*client);
    create(&(*client)->end, device, name);
    return DOCA_SUCCESS;
}

doca_error_t doca_comch_client_get_connection(const struct doca_comch_client *client,
                                              struct doca_comch_connection **connection) {
    REQUIRE(client->end.context.state == DOCA_CTX_STATE_RUNNING);
    MAY_FAIL();
    *connection = client->end.connections;
    return DOCA_SUCCESS;
}

struct doca_task *doca_comch_task_send_as_task(struct doca_comch_task_send *task) { return &task->task; }

doca_error_t doca_comch_connection_set_user_data(struct doca_comch_connection *connection, union doca_data data) {
    REQUIRE(connection->socket >= 0);
    connection->data = data;
    return DOCA_SUCCESS;
}

union doca_data doca_comch_connection_get_user_data(const struct doca_comch_connection *connection) {
    REQUIRE(connection->socket >= 0);
    return connection->data;
}
