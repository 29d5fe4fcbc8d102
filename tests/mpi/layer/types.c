/* Predefined types with each of their operators, and datatypes of unusual shape or size. */
#include "test.h"

#include <complex.h>
#include <stdbool.h>
#include <sys/mman.h>

#define N 40

/* Small whole numbers, so that floats are exact in any order. */
static int value(int i) { return (i * 7 + rank * (i % 5 + 1)) % 4; }

static void reduce(const char *name, void *input, size_t bytes, MPI_Datatype type, const MPI_Op *ops, int count) {
    for (int op = 0; op < count; op++) {
        _Alignas(16) char got[N * 16], expected[N * 16];
        MPI_Request request;
        snprintf(context, sizeof context, "Type %s, operator %d.", name, op);
        memset(got, 0x5a, bytes), memset(expected, 0x5a, bytes);
        NATIVE(Iallreduce)(input, expected, N, type, ops[op], MPI_COMM_WORLD, &request);
        OFFLOADED(MPI_Allreduce(input, got, N, type, ops[op], MPI_COMM_WORLD));
        native_wait(&request);
        CHECK(!memcmp(got, expected, bytes));
    }
}

#define WITH(C, type, ops, count, assign)              \
    do {                                               \
        C x[N];                                        \
        memset(x, 0x5a, sizeof x);                     \
        for (int i = 0; i < N; i++) assign;            \
        reduce(#type, x, sizeof x, type, ops, count);  \
    } while (0)
#define SIGNED(C, type, count) WITH(C, type, ops, count, x[i] = (C)(value(i) - 1))
#define UNSIGNED(C, type) WITH(C, type, ops, 10, x[i] = (C)value(i))
#define FLOAT(C, type) WITH(C, type, ops, 4, x[i] = (C)(2 * value(i) - 3))
#define COMPLEX(C, type) WITH(C, type, ops, 2, x[i] = (C)(value(i) + 1 + (value(i + 1) + 5) * I))
/* The padding of a pair is not the layer's to write. */
#define PAIR(C, type) WITH(struct { C v; int at; }, type, places, 2, (x[i].v = (C)value(i), x[i].at = size - rank))
#define FORTRAN_PAIR(C, type) \
    WITH(struct { C v; C at; }, type, places, 2, (x[i].v = (C)value(i), x[i].at = (C)(3 - 5 * ((rank + i) % size)) / 2))

void test_reductions(void) {
    const MPI_Op ops[] = {MPI_SUM, MPI_PROD, MPI_MIN, MPI_MAX, MPI_BAND, MPI_BOR, MPI_BXOR, MPI_LAND, MPI_LOR, MPI_LXOR};
    const MPI_Op places[] = {MPI_MINLOC, MPI_MAXLOC};
    SIGNED(signed char, MPI_SIGNED_CHAR, 10); SIGNED(short, MPI_SHORT, 10); SIGNED(int, MPI_INT, 10);
    SIGNED(long, MPI_LONG, 10); SIGNED(long long, MPI_LONG_LONG, 4); SIGNED(int8_t, MPI_INT8_T, 4);
    SIGNED(int16_t, MPI_INT16_T, 4); SIGNED(int32_t, MPI_INT32_T, 4); SIGNED(int64_t, MPI_INT64_T, 4);
    SIGNED(MPI_Aint, MPI_AINT, 4); SIGNED(int, MPI_INTEGER, 7); SIGNED(char, MPI_CHAR, 1);
    UNSIGNED(unsigned char, MPI_UNSIGNED_CHAR); UNSIGNED(uint16_t, MPI_UINT16_T);
    UNSIGNED(unsigned, MPI_UNSIGNED); UNSIGNED(uint64_t, MPI_UINT64_T);
    FLOAT(float, MPI_FLOAT); FLOAT(double, MPI_DOUBLE); FLOAT(float, MPI_REAL); FLOAT(double, MPI_REAL8);
    COMPLEX(float complex, MPI_C_FLOAT_COMPLEX); COMPLEX(double complex, MPI_C_DOUBLE_COMPLEX);
    PAIR(int, MPI_2INT); PAIR(long, MPI_LONG_INT); PAIR(float, MPI_FLOAT_INT); PAIR(double, MPI_DOUBLE_INT);
    FORTRAN_PAIR(int, MPI_2INTEGER); FORTRAN_PAIR(float, MPI_2REAL); FORTRAN_PAIR(double, MPI_2DOUBLE_PRECISION);
    WITH(bool, MPI_C_BOOL, ops + 7, 3, x[i] = value(i));
    WITH(unsigned char, MPI_BYTE, ops + 4, 3, x[i] = (unsigned char)value(i));

    /* Unsigned types are compared as unsigned. */
    unsigned greatest = rank == 1 ? 1u << 31 : 1;
    OFFLOADED(MPI_Allreduce(MPI_IN_PLACE, &greatest, 1, MPI_UNSIGNED, MPI_MAX, MPI_COMM_WORLD));
    CHECK(greatest == 1u << 31);
}

void test_datatypes(void) {
    MPI_Comm world = MPI_COMM_WORLD;
    MPI_Datatype type;
    MPI_Request request;

    /* Absolute addresses, in a type that is freed while the call runs. */
    static double far;
    int near = rank;
    MPI_Aint addresses[2];
    far = rank + 0.5;
    MPI_Get_address(&far, addresses), MPI_Get_address(&near, addresses + 1);
    MPI_Type_create_struct(2, (int[]){1, 1}, addresses, (MPI_Datatype[]){MPI_DOUBLE, MPI_INT}, &type);
    MPI_Type_commit(&type);
    OFFLOADED(MPI_Ibcast(MPI_BOTTOM, 1, type, 1, world, &request));
    MPI_Type_free(&type);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(far == 1.5 && near == 1);

    /* Displacements below the buffer, and an input that lies between its blocks. */
    int line[2 * MOST_RANKS + 1] = {0}, *end = line + 2 * MOST_RANKS, ones[MOST_RANKS], offsets[MOST_RANKS];
    for (int i = 0; i < size; i++) ones[i] = 1, offsets[i] = -2 * i;
    end[-1] = 100 + rank;
    OFFLOADED(MPI_Allgatherv(end - 1, 1, MPI_INT, end, ones, offsets, MPI_INT, world));
    for (int i = 0; i < size; i++) CHECK(end[-2 * i] == 100 + i && end[-2 * i - 1] == (i ? 0 : 100 + rank));

    /* The root of a scatter in place may have read-only data, and the others pass nothing at all. */
    enum { BLOCK = 1 << 16 };
    static char got[BLOCK];
    char *constant = mmap(NULL, MOST_RANKS * BLOCK, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (int i = 0; i < size; i++) memset(constant + i * BLOCK, 'a' + i, BLOCK);
    CHECK(!mprotect(constant, MOST_RANKS * BLOCK, PROT_READ));
    if (rank == 0) OFFLOADED(MPI_Scatter(constant, BLOCK, MPI_CHAR, MPI_IN_PLACE, -1, MPI_DATATYPE_NULL, 0, world));
    else MPI_Scatter(NULL, -1, MPI_DATATYPE_NULL, got, BLOCK, MPI_CHAR, 0, world);
    CHECK(rank == 0 || !memcmp(got, constant + rank * BLOCK, BLOCK));
    OFFLOADED(MPI_Bcast(rank ? got : constant, BLOCK, MPI_CHAR, 0, world));
    CHECK(rank == 0 || !memcmp(got, constant, BLOCK));

    /* Blocks with memory between them that cannot be read. */
    int *sparse = mmap(NULL, 3 * BLOCK, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(!mprotect((char *)sparse + BLOCK, BLOCK, PROT_NONE));
    for (int i = 0; i < size; i++) offsets[i] = i % 2 * BLOCK / 2 + i, sparse[offsets[i]] = rank * 10 + i;
    OFFLOADED(MPI_Alltoallv(MPI_IN_PLACE, ones, offsets, MPI_INT, sparse, ones, offsets, MPI_INT, world));
    for (int i = 0; i < size; i++) CHECK(sparse[offsets[i]] == i * 10 + rank);

    /* The same, with blocks too long to be packed. */
    int lengths[MOST_RANKS];
    char *guarded = mmap(NULL, 2 * MOST_RANKS * BLOCK, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (int i = 0; i < size; i++) {
        lengths[i] = BLOCK, offsets[i] = 2 * i * BLOCK;
        CHECK(!mprotect(guarded + offsets[i], BLOCK, PROT_READ | PROT_WRITE));
        memset(guarded + offsets[i], rank * 10 + i, BLOCK);
    }
    OFFLOADED(MPI_Alltoallv(MPI_IN_PLACE, lengths, offsets, MPI_CHAR, guarded, lengths, offsets, MPI_CHAR, world));
    for (int i = 0; i < size; i++)
        CHECK(guarded[offsets[i]] == i * 10 + rank && guarded[offsets[i] + BLOCK - 1] == i * 10 + rank);

    OFFLOADED(MPI_Bcast(NULL, 0, MPI_INT, 0, world));
    OFFLOADED(MPI_Exscan(&rank, rank ? &near : NULL, 1, MPI_INT, MPI_SUM, world));
    CHECK(rank == 0 || near == rank * (rank - 1) / 2);
}

/* More bytes, and with MPI 4 more elements, than 32 bits can count. */
void test_huge(void) {
    const size_t mib = 1 << 20, blocks = 4097;
    unsigned char *data = malloc(blocks * mib);
    MPI_Datatype block, reversed;
    MPI_Type_contiguous((int)mib, MPI_BYTE, &block);
    MPI_Type_commit(&block);
    for (size_t i = 0; i < blocks; i++) memset(data + i * mib, rank ? 0 : (int)(i % 251), mib);
#if MPI_VERSION >= 4
    OFFLOADED(MPI_Allreduce_c(MPI_IN_PLACE, data, (MPI_Count)(blocks * mib), MPI_UINT8_T, MPI_SUM, MPI_COMM_WORLD));
#else
    OFFLOADED(MPI_Bcast(data, (int)blocks, block, 0, MPI_COMM_WORLD));
#endif
    for (size_t i = 0; i < blocks * mib; i += 4093) CHECK(data[i] == i / mib % 251);

    /* One element of over 2 GiB that needs packing. */
    const int half = 2049;
    MPI_Type_vector(half, 1, -1, block, &reversed);
    MPI_Type_commit(&reversed);
    if (rank == 0) OFFLOADED(MPI_Bcast(data, half, block, 0, MPI_COMM_WORLD));
    else MPI_Bcast(data + (half - 1) * mib, 1, reversed, 0, MPI_COMM_WORLD);
    for (size_t i = 0; rank && i < half * mib; i += 4093) CHECK(data[i] == (half - 1 - i / mib) % 251);
    MPI_Type_free(&block), MPI_Type_free(&reversed);
    free(data);
}
