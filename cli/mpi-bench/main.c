/* The command line, the JSON, and the commands of `outboard compare`. */
#include "bench.h"

#include <ctype.h>
#include <errno.h>
#include <getopt.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/socket.h>
#include <sys/un.h>

static const char USAGE[] =
    "usage: outboard-mpi-bench [COLLECTIVE,...|all] [--sizes A,B,MIN:MAX] [--call nonblocking|blocking]\n"
    "         [--buffers malloc|alloc-mem] [--iters N | --budget-ms MS] [--work SWEEPS]\n"
    "         [--time-only] [--late] [--pin] [--bypass]";

static const char *const NAMES[COLLECTIVES] = {
    "barrier", "allreduce", "bcast", "reduce", "allgather", "allgatherv", "reduce-scatter", "reduce-scatterv",
    "alltoall", "alltoallv", "gather", "gatherv", "scatter", "scatterv", "scan", "exscan",
};

enum { MAX_SIZES = 256, MAX_WORDS = 32 };

struct options options;
int rank, ranks;

/* What one command line asks for. */
struct request {
    bool collectives[COLLECTIVES];
    uint64_t sizes[MAX_SIZES];
    int size_count;
};

void fail(const char *format, ...) {
    char text[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    fprintf(stderr, "outboard-mpi-bench: %s\n", text);
    /* Unlike MPI_Abort, this gives the launcher time to pass the message on. */
    exit(2);
}

void *allocate(size_t count, size_t size) {
    void *memory = calloc(count, size);
    if (!memory) fail("cannot allocate %zu bytes", count * size);
    return memory;
}

static int64_t number(const char *flag, const char *text, int64_t least, int64_t most) {
    char *end;
    long long value = strtoll(text, &end, 10);
    if (end == text || *end || value < least || value > most)
        fail("%s %s: write a number from %jd to %jd", flag, text, (intmax_t)least, (intmax_t)most);
    return value;
}

/* `8`, `64k`, `64KB` or `64 KiB`. Every prefix is a power of 1024. */
static uint64_t size(const char *text) {
    static const char PREFIXES[] = "kmg";
    char *unit;
    uint64_t value = strtoull(text, &unit, 10);
    bool has_digits = unit != text;
    unit += *unit == ' ';
    const char *prefix = *unit ? strchr(PREFIXES, tolower((unsigned char)*unit)) : NULL;
    if (prefix) unit += 1 + (tolower((unsigned char)unit[1]) == 'i');
    int shift = prefix ? 10 * (int)(prefix - PREFIXES + 1) : 0;
    if (!has_digits || (*unit && strcasecmp(unit, "b") != 0) || value > UINT64_C(1) << (40 - shift))
        fail("\"%s\" is not a size; write a number of bytes, such as 8, 64K or 16MiB", text);
    return value << shift;
}

static void read_sizes(struct request *request, char *list) {
    request->size_count = 0;
    for (char *rest, *item = strtok_r(list, ",", &rest); item; item = strtok_r(NULL, ",", &rest)) {
        const char *first = strsep(&item, ":");
        uint64_t least = size(first), most = item ? size(item) : least;
        if (least > most) fail("the range %s:%s is empty; write the smaller size first", first, item);
        for (uint64_t bytes = least;; bytes = bytes ? 2 * bytes : 1) {
            if (request->size_count == MAX_SIZES) fail("there are more than %d sizes", MAX_SIZES);
            request->sizes[request->size_count++] = bytes < most ? bytes : most;
            if (bytes >= most) break;
        }
    }
    if (request->size_count == 0) fail("there is no size; write MIN:MAX or A,B,C, such as 8,64K,16M");
}

static void read_collectives(struct request *request, char *list) {
    for (char *name; (name = strsep(&list, ","));) {
        bool known = false;
        for (int c = 0; c < COLLECTIVES; c++)
            if (!strcasecmp(name, NAMES[c]) || !strcasecmp(name, "all")) known = request->collectives[c] = true;
        if (!known) fail("MPI has no collective \"%s\"; use a name such as allreduce or reduce-scatter", name);
    }
}

/* Whether `text` is the second of two words. */
static bool choice(const char *flag, const char *text, const char *first, const char *second) {
    if (strcasecmp(text, first) && strcasecmp(text, second)) fail("%s %s: use %s or %s", flag, text, first, second);
    return !strcasecmp(text, second);
}

static struct request parse(int count, char **words) {
    static const struct option FLAGS[] = {
        {"sizes", 1, NULL, 's'}, {"call", 1, NULL, 'c'}, {"buffers", 1, NULL, 'b'},   {"iters", 1, NULL, 'i'},
        {"work", 1, NULL, 'w'},  {"late", 0, NULL, 'l'}, {"time-only", 0, NULL, 't'}, {"pin", 0, NULL, 'p'},
        {"bypass", 0, NULL, 'y'}, {"budget-ms", 1, NULL, 'm'}, {NULL, 0, NULL, 0},
    };
    struct request request = {.size_count = 0};
    char sizes[] = "8,1K,64K,1M,4M,16M,64M";
    read_sizes(&request, sizes);
    options = (struct options){.sweeps = -1, .budget_ms = 80};
    optind = 0;
    for (int flag; (flag = getopt_long(count, words, "", FLAGS, NULL)) != -1;) {
        switch (flag) {
        case 's': read_sizes(&request, optarg); break;
        case 'c': options.blocking = choice("--call", optarg, "nonblocking", "blocking"); break;
        case 'b': options.alloc_mem = choice("--buffers", optarg, "malloc", "alloc-mem"); break;
        case 'i': options.iterations = (int)number("--iters", optarg, 1, 1000000); break;
        case 'm': options.budget_ms = (int)number("--budget-ms", optarg, 1, 1000000); break;
        case 'w': options.sweeps = number("--work", optarg, 0, INT64_C(1) << 40); break;
        case 'l': options.late = true; break;
        case 't': options.time_only = true; break;
        case 'p': options.pin = true; break;
        case 'y': options.bypass = true; break;
        default: fail("%s", USAGE);
        }
    }
    request.collectives[ALLREDUCE] = optind == count;
    while (optind < count) read_collectives(&request, words[optind++]);
    return request;
}

/* The first line of the library's own description, made safe for a JSON string. */
static const char *library(void) {
    static char text[MPI_MAX_LIBRARY_VERSION_STRING];
    int length;
    MPI_Get_library_version(text, &length);
    text[strcspn(text, ",\n")] = 0;
    for (char *at = text; *at; at++)
        if (*at < ' ' || *at > '~' || *at == '"' || *at == '\\') *at = ' ';
    return text;
}

static void print_figure(FILE *to, const char *name, double value, int decimals, bool taken) {
    if (taken) fprintf(to, ",\"%s\":%.*f", name, decimals, value);
    else fprintf(to, ",\"%s\":null", name);
}

static void print_row(FILE *to, const struct operation *o, const struct figures *f) {
    double bytes = (double)o->longest * sizeof(float), time = f->time > 1 ? f->time : 1;
    double overlap = 100 - 100 * f->exposed / time;
    bool all = !options.time_only;
    fprintf(to, "{\"collective\":\"%s\",\"bytes\":%.0f,\"dtype\":\"f32\",\"ranks\":%d,\"progress\":\"mpi\"",
            NAMES[o->collective], bytes, ranks);
    fprintf(to, ",\"library\":\"%s\",\"call\":\"%s\",\"buffers\":\"%s\",\"iters\":%d", library(),
            options.blocking ? "blocking" : "nonblocking", options.alloc_mem ? "alloc-mem" : "malloc", f->iterations);
    print_figure(to, "time_us", f->time / 1000, 3, true);
    print_figure(to, "time_p99_us", f->time_p99 / 1000, 3, true);
    print_figure(to, "busbw_gb_per_s", bytes / time * operation_bus_factor(o), 9, true);
    print_figure(to, "overlap_pct", overlap > 0 ? overlap : 0, 1, all);
    print_figure(to, "away_us", f->away / 1000, 3, all);
    print_figure(to, "host_cpu_us", f->host_cpu / 1000, 3, all);
    print_figure(to, "step_us", f->step / 1000, 3, all);
    print_figure(to, "late_step_us", f->late_step / 1000, 3, f->late_step >= 0);
    print_figure(to, "work_us", f->work / 1000, 3, all);
    print_figure(to, "work_sweeps", (double)f->sweeps, 0, all);
    fprintf(to, ",\"pinned\":%s,\"verified\":%s}\n", f->pinned ? "true" : "false", f->verified ? "true" : "false");
    fflush(to);
}

/* Measures what the words ask for, and says whether every result was right. `to` may be null. */
static bool run(int count, char **words, FILE *to) {
    struct request request = parse(count, words);
    method_start();
    bool verified = true;
    for (enum collective c = 0; c < COLLECTIVES; c++) {
        for (int i = 0; request.collectives[c] && i < (c == BARRIER ? 1 : request.size_count); i++) {
            struct operation operation = operation_new(c, request.sizes[i]);
            struct figures figures = method_measure(&operation);
            if (to) print_row(to, &operation, &figures);
            verified &= figures.verified;
            operation_free(&operation);
        }
    }
    return verified;
}

/* Each rank calls the same rank of `outboard compare` at the abstract socket NAME-RANK, says the size of the job
 * and the library, and then answers command lines. Between them it takes no CPU from the other configurations. */
static void serve(const char *name) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    int length = snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "%.80s-%d", name, rank);
    int stream = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    socklen_t address_bytes = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)length);
    if (connect(stream, (struct sockaddr *)&address, address_bytes) != 0)
        fail("rank %d of %d is not beside that rank of outboard compare: %s", rank, ranks, strerror(errno));
    FILE *from = fdopen(stream, "r"), *to = fdopen(stream, "w");
    if (!from || !to) fail("cannot open a stream: %s", strerror(errno));
    fprintf(to, "%d %s\n", ranks, library());
    fflush(to);
    for (char line[1024]; fgets(line, sizeof line, from);) {
        char *words[MAX_WORDS + 1] = {"outboard-mpi-bench"}, *rest;
        int count = 1;
        for (char *word = strtok_r(line, " \n", &rest); word && count < MAX_WORDS; word = strtok_r(NULL, " \n", &rest))
            words[count++] = word;
        run(count, words, to);
    }
}

int main(int count, char **words) {
    MPI_Init(&count, &words);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    bool verified = true;
    if (count == 3 && !strcmp(words[1], "--serve")) serve(words[2]);
    else verified = run(count, words, rank == 0 ? stdout : NULL);
    MPI_Finalize();
    return !verified;
}
