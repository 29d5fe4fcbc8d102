/* Keys, completion queues and reliable queue pairs. One lock covers all of them, in every process. */
#include "stand_in.h"

#include <pthread.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <time.h>

#define MOST_QUEUES 1024
#define MOST_KEYS 65536
#define MOST_REQUESTS 2048
#define MOST_COMPLETIONS 32768

/* Where another process's memory lies. The access ends once that process has protected its `guard` page, and it waits
 * while `writing` is set. */
struct alias {
    pid_t process;
    void *guard, *writing;
    /* What is added to each address. */
    int64_t displacement;
};

struct key {
    uint32_t value, domain, access;
    uint64_t start, bytes;
    /* Its process is 0 unless the key is an alias. */
    struct alias alias;
};

struct completions {
    uint32_t channel, size, taken, added;
    enum { IDLE, ANY, SOLICITED } armed;
    struct ibv_wc entries[MOST_COMPLETIONS];
};

struct receive {
    uint64_t id;
    struct ibv_sge buffer;
};

/* What other processes need of a queue pair. */
struct responder {
    pid_t pid;
    /* An address in that process, which can be read while the process lives. */
    void *beacon;
    char device[IBV_SYSFS_NAME_MAX];
    bool is_ready;
    uint32_t domain, completions, size, taken, added;
    struct receive receives[MOST_REQUESTS];
};

/* Numbers are never used twice, and 0 is none. */
static struct network {
    pthread_mutex_t lock;
    uint32_t last_domain, last_channel, last_key, last_queue, last_pair;
    struct key keys[MOST_KEYS];
    struct responder pairs[MOST_QUEUES];
    struct completions queues[MOST_QUEUES];
} *network;

struct request {
    struct request *next;
    struct ibv_send_wr work;
    uint32_t bytes, local_key;
    uint8_t *local, inline_copy[];
};

struct pair {
    struct ibv_qp public;
    struct pair *next;
    struct ibv_qp_attr attributes;
    bool has_failed;
    /* The requests that wait for a retry, and when that is due. */
    struct request *waiting;
    uint64_t retry_at;
    int retries;
    /* With `relaxed`, the WRITEs that have been acknowledged and are not visible yet. */
    struct request *invisible;
};

static struct pair *own_pairs;

static void lock(void) {
    if (pthread_mutex_lock(&network->lock) == EOWNERDEAD) pthread_mutex_consistent(&network->lock);
}

static void unlock(void) { pthread_mutex_unlock(&network->lock); }

static uint32_t next_number(uint32_t *last, uint32_t limit) {
    uint32_t number = __atomic_add_fetch(last, 1, __ATOMIC_RELAXED);
    REQUIRE(number < limit);
    return number;
}

static uint64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000ull + time.tv_nsec;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context) {
    struct ibv_pd *domain;
    NEW(domain);
    *domain = (struct ibv_pd){context, next_number(&network->last_domain, UINT32_MAX)};
    return domain;
}

int ibv_dealloc_pd(struct ibv_pd *domain) { return free(domain), 0; }

/* The stand-in for DOCA calls these two, for the keys of its RDMA bridge. */
uint32_t stand_in_make_key(struct ibv_pd *domain, void *start, size_t bytes, unsigned access, pid_t process, void *guard,
                           void *writing, int64_t displacement) {
    uint32_t value;
    lock();
    do value = ++network->last_key;
    while (network->keys[value % MOST_KEYS].value != 0);
    network->keys[value % MOST_KEYS] =
        (struct key){value, domain->handle, access, (uintptr_t)start, bytes, {process, guard, writing, displacement}};
    unlock();
    return value;
}

void stand_in_drop_key(uint32_t value) {
    lock();
    network->keys[value % MOST_KEYS].value = 0;
    unlock();
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *domain, void *start, size_t bytes, uint64_t, unsigned access) {
    struct ibv_mr *region;
    NEW(region);
    region->lkey = region->rkey = stand_in_make_key(domain, start, bytes, access, 0, NULL, NULL, 0);
    return region;
}

int ibv_dereg_mr(struct ibv_mr *region) { return stand_in_drop_key(region->rkey), free(region), 0; }

/* A channel is a named pipe. `refcnt` holds its number. */
struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context) {
    struct ibv_comp_channel *channel;
    NEW(channel);
    int number = next_number(&network->last_channel, MOST_QUEUES);
    REQUIRE(mkfifo(PATH("channel-%d", number), 0666) == 0);
    *channel = (struct ibv_comp_channel){context, open(PATH("channel-%d", number), O_RDWR | O_CLOEXEC), number};
    return channel;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel) { return close(channel->fd), free(channel), 0; }

/* There is no ibv_resize_cq, since some firmware cannot do that. */
struct ibv_cq *ibv_create_cq(struct ibv_context *context, int size, void *, struct ibv_comp_channel *channel, int) {
    if (size > setting(PATH("max_cqe"), MOST_COMPLETIONS)) return errno = EINVAL, NULL;
    struct ibv_cq *queue;
    NEW(queue);
    record(context, "create_cq");
    queue->context = context, queue->handle = next_number(&network->last_queue, MOST_QUEUES);
    network->queues[queue->handle].channel = channel->refcnt, network->queues[queue->handle].size = size;
    return queue;
}

int ibv_destroy_cq(struct ibv_cq *queue) { return record(queue->context, "destroy_cq"), free(queue), 0; }

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **, void **) {
    return read(channel->fd, &(char){0}, 1) == 1 ? 0 : -1;
}

void ibv_ack_cq_events(struct ibv_cq *, unsigned) {}

const char *ibv_wc_status_str(enum ibv_wc_status status) {
    return status == IBV_WC_RETRY_EXC_ERR ? "retries exceeded" : "error";
}

static void complete(uint32_t number, struct ibv_wc entry, bool is_solicited) {
    struct completions *queue = &network->queues[number];
    REQUIRE(queue->added - queue->taken < queue->size);
    queue->entries[queue->added++ % queue->size] = entry;
    if (queue->armed == ANY || (queue->armed == SOLICITED && (is_solicited || entry.status != IBV_WC_SUCCESS))) {
        queue->armed = IDLE;
        int channel = open(PATH("channel-%d", queue->channel), O_RDWR | O_CLOEXEC);
        REQUIRE(write(channel, "", 1) == 1);
        close(channel);
    }
}

static int poll_queue(struct ibv_cq *public, int room, struct ibv_wc *entries) {
    struct completions *queue = &network->queues[public->handle];
    int count = 0;
    if (__atomic_load_n(&queue->added, __ATOMIC_SEQ_CST) == queue->taken) return 0;
    lock();
    while (count < room && queue->taken != queue->added) entries[count++] = queue->entries[queue->taken++ % queue->size];
    unlock();
    return count;
}

static int arm_queue(struct ibv_cq *public, int solicited_only) {
    lock();
    network->queues[public->handle].armed = solicited_only ? SOLICITED : ANY;
    unlock();
    return 0;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *domain, struct ibv_qp_init_attr *wanted) {
    struct pair *pair;
    NEW(pair);
    REQUIRE(wanted->cap.max_recv_wr <= MOST_REQUESTS && wanted->send_cq == wanted->recv_cq);
    REQUIRE(wanted->send_cq->context == domain->context);
    record(domain->context, "create_qp");
    while (setting(PATH("slow_firmware"), 0)) usleep(1000);
    pair->public.context = domain->context, pair->public.qp_num = next_number(&network->last_pair, MOST_QUEUES);
    lock();
    struct responder *shared = &network->pairs[pair->public.qp_num];
    shared->pid = getpid(), shared->beacon = &network, shared->domain = domain->handle;
    shared->completions = wanted->send_cq->handle, shared->size = wanted->cap.max_recv_wr;
    strcpy(shared->device, domain->context->device->name);
    pair->next = own_pairs, own_pairs = pair;
    unlock();
    return &pair->public;
}

int ibv_modify_qp(struct ibv_qp *public, struct ibv_qp_attr *attributes, int) {
    struct pair *pair = (struct pair *)public;
    lock();
    if (attributes->qp_state == IBV_QPS_RTR) pair->attributes = *attributes;
    if (attributes->qp_state == IBV_QPS_RTS)
        pair->attributes.timeout = attributes->timeout, pair->attributes.retry_cnt = attributes->retry_cnt;
    network->pairs[public->qp_num].is_ready = attributes->qp_state != IBV_QPS_INIT;
    unlock();
    return 0;
}

static void append(struct request **list, struct request *request) {
    while (*list) list = &(*list)->next;
    *list = request, request->next = NULL;
}

static void free_first(struct request **list) {
    struct request *first = *list;
    *list = first->next;
    free(first);
}

int ibv_destroy_qp(struct ibv_qp *public) {
    struct pair *pair = (struct pair *)public, **link = &own_pairs;
    lock();
    network->pairs[public->qp_num].is_ready = false;
    while (*link != pair) link = &(*link)->next;
    *link = pair->next;
    unlock();
    while (pair->waiting) free_first(&pair->waiting);
    while (pair->invisible) free_first(&pair->invisible);
    return free(pair), 0;
}

static struct request *new_request(const struct ibv_send_wr *work, void *local, uint32_t bytes, bool is_copied) {
    struct request *request = malloc(sizeof *request + (is_copied ? bytes : 0));
    REQUIRE(request != NULL);
    *request = (struct request){.work = *work, .bytes = bytes, .local = local};
    if (is_copied && bytes > 0) request->local = memcpy(request->inline_copy, local, bytes);
    return request;
}

static bool copy(pid_t pid, bool is_read, void *local, uint64_t remote, uint32_t bytes) {
    struct iovec here = {local, bytes}, there = {(void *)remote, bytes};
    return (is_read ? process_vm_readv : process_vm_writev)(pid, &here, 1, &there, 1, 0) == bytes;
}

/* Whether the request's packets and their answers get through. */
static bool is_answered(struct pair *pair, const struct responder *peer, const struct request *request) {
    const char *sender = request->work.opcode == IBV_WR_RDMA_READ ? peer->device : pair->public.context->device->name;
    uint32_t mtu = 128u << pair->attributes.path_mtu, payload = request->bytes < mtu ? request->bytes : mtu;
    return peer->is_ready && copy(peer->pid, true, &(char){0}, (uintptr_t)peer->beacon, 1) &&
           !setting(PATH("cut"), 0) && payload <= setting(PATH("mtu-%s", sender), 4096);
}

/* The key with this value, if it gives `domain` all of `access` to the bytes. */
static const struct key *find_key(uint32_t value, uint32_t domain, uint32_t access, uint64_t address, uint32_t bytes) {
    const struct key *key = &network->keys[value % MOST_KEYS];
    uint64_t offset = address - key->start;
    bool is_inside = offset <= key->bytes && bytes <= key->bytes - offset;
    return value != 0 && key->value == value && key->domain == domain && (key->access & access) == access && is_inside
               ? key
               : NULL;
}

/* One system call touches the guard page and then the data, so it fails once the memory's owner has revoked it. */
static bool copy_aliased(const struct alias *alias, bool is_read, void *local, uint64_t address, uint32_t bytes) {
    char yes = 1, no = 0, *data = (char *)address + alias->displacement;
    struct iovec here[] = {{&yes, 1}, {&yes, 1}, {local, bytes}, {&no, 1}};
    struct iovec there[] = {{alias->writing, 1}, {alias->guard, 1}, {data, bytes}, {alias->writing, 1}};
    if (is_read) return process_vm_readv(alias->process, here + 1, 2, there + 1, 2, 0) == (ssize_t)bytes + 1;
    if (process_vm_writev(alias->process, here, 4, there, 4, 0) == (ssize_t)bytes + 3) return true;
    process_vm_writev(alias->process, here + 3, 1, there + 3, 1, 0);
    return false;
}

/* Copies from or to the request's remote address, which is in process `pid` unless its key is an alias. */
static bool copy_remote(pid_t pid, bool is_read, const struct request *request, void *local) {
    const struct alias *alias = &network->keys[request->work.wr.rdma.rkey % MOST_KEYS].alias;
    uint64_t address = request->work.wr.rdma.remote_addr;
    if (request->bytes > 0 && alias->process) return copy_aliased(alias, is_read, local, address, request->bytes);
    copy(pid, is_read, local, address, request->bytes);
    return true;
}

static void make_visible(struct pair *pair, pid_t pid) {
    for (struct request *it; (it = pair->invisible); free_first(&pair->invisible)) copy_remote(pid, false, it, it->local);
}

/* Checks the keys of a request and moves its bytes, unless it is a SEND. */
static enum ibv_wc_status move_bytes(struct pair *pair, struct responder *peer, struct request *request) {
    struct ibv_send_wr *work = &request->work;
    bool is_read = work->opcode == IBV_WR_RDMA_READ;
    uint32_t bytes = request->bytes, own_domain = network->pairs[pair->public.qp_num].domain;
    uint64_t local_address = (uintptr_t)request->local;
    const struct key *own = NULL;
    if (bytes > 0 && !(work->send_flags & IBV_SEND_INLINE)) {
        own = find_key(request->local_key, own_domain, is_read ? IBV_ACCESS_LOCAL_WRITE : 0, local_address, bytes);
        if (own == NULL) return IBV_WC_LOC_PROT_ERR;
    }
    if (work->opcode == IBV_WR_SEND) return IBV_WC_SUCCESS;
    uint32_t access = is_read ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_WRITE;
    if (bytes > 0 && !find_key(work->wr.rdma.rkey, peer->domain, access, work->wr.rdma.remote_addr, bytes))
        return IBV_WC_REM_ACCESS_ERR;

    const struct alias *alias = own && own->alias.process ? &own->alias : NULL;
    uint8_t *local = alias ? malloc(bytes) : request->local;
    enum ibv_wc_status status = IBV_WC_SUCCESS;
    if (is_read) make_visible(pair, peer->pid);
    if (alias && !is_read && !copy_aliased(alias, true, local, local_address, bytes)) {
        status = IBV_WC_LOC_PROT_ERR;
    } else if (work->opcode == IBV_WR_RDMA_WRITE && setting(PATH("relaxed"), 0)) {
        if (bytes > 0) append(&pair->invisible, new_request(work, local, bytes, true));
    } else if (!copy_remote(peer->pid, is_read, request, local)) {
        status = IBV_WC_REM_ACCESS_ERR;
    } else if (alias && is_read && !copy_aliased(alias, false, local, local_address, bytes)) {
        status = IBV_WC_LOC_PROT_ERR;
    }
    if (alias) free(local);
    return status;
}

static enum ibv_wc_status execute(struct pair *pair, struct responder *peer, struct request *request) {
    struct ibv_send_wr *work = &request->work;
    bool is_send = work->opcode == IBV_WR_SEND, is_read = work->opcode == IBV_WR_RDMA_READ;
    enum ibv_wc_status status = move_bytes(pair, peer, request);
    if (status != IBV_WC_SUCCESS) return status;
    if (is_read || work->opcode == IBV_WR_RDMA_WRITE) return IBV_WC_SUCCESS;

    bool has_a_receive = peer->taken != peer->added;
    REQUIRE(has_a_receive);
    struct receive *receive = &peer->receives[peer->taken++ % MOST_REQUESTS];
    REQUIRE(!is_send || request->bytes <= receive->buffer.length);
    if (is_send) copy(peer->pid, false, request->local, receive->buffer.addr, request->bytes);
    /* A rank that trusts the word that was just written has this long to read stale data. */
    if (pair->invisible) usleep(2000);
    make_visible(pair, peer->pid);
    struct ibv_wc entry = {.wr_id = receive->id,
                           .byte_len = request->bytes,
                           .imm_data = work->imm_data,
                           .qp_num = pair->attributes.dest_qp_num,
                           .wc_flags = is_send ? 0 : IBV_WC_WITH_IMM};
    complete(peer->completions, entry, work->send_flags & IBV_SEND_SOLICITED);
    return IBV_WC_SUCCESS;
}

static void *retry_for_ever(void *);

static void start_retrying(void) { REQUIRE(pthread_create(&(pthread_t){0}, NULL, retry_for_ever, NULL) == 0); }

/* Runs the waiting requests in order. One that gets no answer is sent again after each timeout, as an adapter does. */
static void advance(struct pair *pair) {
    static pthread_once_t thread = PTHREAD_ONCE_INIT;
    struct responder *own = &network->pairs[pair->public.qp_num];
    struct responder *peer = &network->pairs[pair->attributes.dest_qp_num % MOST_QUEUES];
    for (struct request *request; (request = pair->waiting) && now() >= pair->retry_at; free_first(&pair->waiting)) {
        enum ibv_wc_status status = pair->has_failed ? IBV_WC_WR_FLUSH_ERR : IBV_WC_RETRY_EXC_ERR;
        if (!pair->has_failed && pair->retries <= pair->attributes.retry_cnt) {
            if (!is_answered(pair, peer, request)) {
                pair->retries++, pair->retry_at = now() + (4096ull << pair->attributes.timeout);
                pthread_once(&thread, start_retrying);
                return;
            }
            pair->retries = 0, status = execute(pair, peer, request);
        }
        if (status != IBV_WC_SUCCESS) pair->has_failed = true, own->is_ready = false;
        struct ibv_wc entry = {.wr_id = request->work.wr_id, .status = status, .qp_num = pair->public.qp_num};
        if (pair->has_failed || request->work.send_flags & IBV_SEND_SIGNALED) complete(own->completions, entry, false);
    }
}

static void *retry_for_ever(void *) {
    while (usleep(5000), true) {
        lock();
        for (struct pair *pair = own_pairs; pair; pair = pair->next) advance(pair);
        unlock();
    }
    return NULL;
}

static int post_sends(struct ibv_qp *public, struct ibv_send_wr *work, struct ibv_send_wr **) {
    struct pair *pair = (struct pair *)public;
    lock();
    for (; work; work = work->next) {
        struct ibv_sge local = work->num_sge ? *work->sg_list : (struct ibv_sge){0};
        struct request *request = new_request(work, (void *)local.addr, local.length, work->send_flags & IBV_SEND_INLINE);
        request->local_key = local.lkey;
        append(&pair->waiting, request);
    }
    advance(pair);
    unlock();
    return 0;
}

static int post_receives(struct ibv_qp *public, struct ibv_recv_wr *work, struct ibv_recv_wr **) {
    struct responder *own = &network->pairs[public->qp_num];
    lock();
    for (; work; work = work->next) {
        REQUIRE(own->added - own->taken < own->size);
        own->receives[own->added++ % MOST_REQUESTS] =
            (struct receive){work->wr_id, work->num_sge ? *work->sg_list : (struct ibv_sge){0}};
    }
    unlock();
    return 0;
}

/* The file is sparse, and the first process to get here makes the lock. */
static void map_network(void) {
    int file = open(PATH("queues"), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    REQUIRE(flock(file, LOCK_EX) == 0);
    bool is_first = lseek(file, 0, SEEK_END) == 0;
    REQUIRE(ftruncate(file, sizeof *network) == 0);
    network = mmap(NULL, sizeof *network, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    REQUIRE(network != MAP_FAILED);
    madvise(network, sizeof *network, MADV_RANDOM);
    pthread_mutexattr_t kind;
    pthread_mutexattr_init(&kind);
    pthread_mutexattr_setpshared(&kind, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&kind, PTHREAD_MUTEX_ROBUST);
    if (is_first) pthread_mutex_init(&network->lock, &kind);
    flock(file, LOCK_UN), close(file);
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY, 0, 0, 0);
}

void join_network(struct ibv_context_ops *operations) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, map_network);
    operations->poll_cq = poll_queue, operations->req_notify_cq = arm_queue;
    operations->post_send = post_sends, operations->post_recv = post_receives;
}
