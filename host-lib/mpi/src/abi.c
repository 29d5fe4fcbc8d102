/* What only mpi.h knows: the values of its constants, and which calls take large counts. See abi.rs. */

#include <limits.h>
#include <mpi.h>
#include <stddef.h>

#if defined(OPEN_MPI) && OMPI_MAJOR_VERSION >= 4 && OMPI_MAJOR_VERSION <= 5
_Static_assert(sizeof(MPI_Comm) == 8 && sizeof(MPI_Status) == 24 && offsetof(MPI_Status, MPI_ERROR) == 8,
               "abi.rs has another layout");
#elif defined(MPICH_NUMVERSION) && MPICH_NUMVERSION >= 40000000
_Static_assert(sizeof(MPI_Comm) == 4 && sizeof(MPI_Status) == 20 && offsetof(MPI_Status, MPI_ERROR) == 16,
               "abi.rs has another layout");
#else
#error "the MPI layer needs Open MPI 4 or 5, or MPICH 4 or later"
#endif
_Static_assert(sizeof(MPI_Count) == 8 && sizeof(MPI_Aint) == 8, "abi.rs has another layout");

#ifdef OUTBOARD_PROBE /* build.rs looks for these names. */
#ifdef OPEN_MPI
int outboard_has_open_mpi;
#if OMPI_MAJOR_VERSION == 4
int outboard_has_mpix_persistent;
#endif
#endif
#if MPI_VERSION >= 4
int outboard_has_large_counts;
#endif
#if MPI_VERSION * 10 + MPI_SUBVERSION >= 41
int outboard_has_status_of_many;
#endif
#endif

const struct {
    void *in_place;
    MPI_Status *no_status;
    MPI_Status *no_statuses;
    MPI_Comm world, self, no_comm;
    MPI_Request no_request;
    MPI_Info no_info;
    MPI_Errhandler errors_return;
    MPI_Datatype no_datatype, byte, int64;
    MPI_Op sum, prod, min, max, land, lor, lxor, band, bor, bxor, minloc, maxloc;
    int undefined, any_source, any_tag, err_other, err_request, err_in_status;
} outboard_mpi_constants = {
    MPI_IN_PLACE,      MPI_STATUS_IGNORE, MPI_STATUSES_IGNORE, MPI_COMM_WORLD,    MPI_COMM_SELF,
    MPI_COMM_NULL,     MPI_REQUEST_NULL,  MPI_INFO_NULL,       MPI_ERRORS_RETURN, MPI_DATATYPE_NULL,
    MPI_BYTE,          MPI_INT64_T,       MPI_SUM,             MPI_PROD,          MPI_MIN,
    MPI_MAX,           MPI_LAND,          MPI_LOR,             MPI_LXOR,          MPI_BAND,
    MPI_BOR,           MPI_BXOR,          MPI_MINLOC,          MPI_MAXLOC,        MPI_UNDEFINED,
    MPI_ANY_SOURCE,    MPI_ANY_TAG,       MPI_ERR_OTHER,       MPI_ERR_REQUEST,   MPI_ERR_IN_STATUS,
};

/* The standard's groups of types, for "Predefined Reduction Operations". */
enum group { OTHER, SIGNED, UNSIGNED, FORTRAN_INTEGER, FLOAT, COMPLEX, LOGICAL, BYTE, INT_PAIR, FLOAT_PAIR };

static const struct {
    MPI_Datatype type;
    enum group group;
} groups[] = {
    {MPI_DOUBLE, FLOAT},
    {MPI_FLOAT, FLOAT},
    {MPI_INT, SIGNED},
    {MPI_LONG, SIGNED},
    {MPI_LONG_LONG, SIGNED},
    {MPI_SHORT, SIGNED},
    {MPI_SIGNED_CHAR, SIGNED},
    {MPI_CHAR, CHAR_MIN < 0 ? SIGNED : UNSIGNED},
    {MPI_INT8_T, SIGNED},
    {MPI_INT16_T, SIGNED},
    {MPI_INT32_T, SIGNED},
    {MPI_INT64_T, SIGNED},
    {MPI_UNSIGNED, UNSIGNED},
    {MPI_UNSIGNED_LONG, UNSIGNED},
    {MPI_UNSIGNED_LONG_LONG, UNSIGNED},
    {MPI_UNSIGNED_SHORT, UNSIGNED},
    {MPI_UNSIGNED_CHAR, UNSIGNED},
    {MPI_UINT8_T, UNSIGNED},
    {MPI_UINT16_T, UNSIGNED},
    {MPI_UINT32_T, UNSIGNED},
    {MPI_UINT64_T, UNSIGNED},
    {MPI_AINT, FORTRAN_INTEGER},
    {MPI_OFFSET, FORTRAN_INTEGER},
    {MPI_COUNT, FORTRAN_INTEGER},
    {MPI_C_FLOAT_COMPLEX, COMPLEX},
    {MPI_C_DOUBLE_COMPLEX, COMPLEX},
    {MPI_CXX_FLOAT_COMPLEX, COMPLEX},
    {MPI_CXX_DOUBLE_COMPLEX, COMPLEX},
    {MPI_C_BOOL, LOGICAL},
    {MPI_CXX_BOOL, LOGICAL},
    {MPI_BYTE, BYTE},
    {MPI_2INT, INT_PAIR},
    {MPI_LONG_INT, INT_PAIR},
    {MPI_FLOAT_INT, FLOAT_PAIR},
    {MPI_DOUBLE_INT, FLOAT_PAIR},
    {MPI_INTEGER, FORTRAN_INTEGER},
    {MPI_REAL, FLOAT},
    {MPI_DOUBLE_PRECISION, FLOAT},
    {MPI_COMPLEX, COMPLEX},
    {MPI_DOUBLE_COMPLEX, COMPLEX},
    {MPI_LOGICAL, LOGICAL},
    {MPI_2INTEGER, INT_PAIR},
#ifdef MPI_INTEGER8 /* Open MPI has the sized types only if it was built with Fortran. */
    {MPI_INTEGER1, FORTRAN_INTEGER},
    {MPI_INTEGER2, FORTRAN_INTEGER},
    {MPI_INTEGER4, FORTRAN_INTEGER},
    {MPI_INTEGER8, FORTRAN_INTEGER},
    {MPI_REAL4, FLOAT},
    {MPI_REAL8, FLOAT},
    {MPI_COMPLEX8, COMPLEX},
    {MPI_COMPLEX16, COMPLEX},
#endif
};

int outboard_mpi_group(MPI_Datatype type) {
    for (size_t i = 0; i < sizeof groups / sizeof *groups && type != MPI_DATATYPE_NULL; i++)
        if (groups[i].type == type) return groups[i].group;
    return OTHER;
}

static int combiner_of(MPI_Datatype type) {
    int combiner = MPI_COMBINER_STRUCT;
#if MPI_VERSION >= 4
    MPI_Count n[4];
    PMPI_Type_get_envelope_c(type, n, n + 1, n + 2, n + 3, &combiner);
#else
    int n[3];
    PMPI_Type_get_envelope(type, n, n + 1, n + 2, &combiner);
#endif
    return combiner;
}

static int is_predefined(int combiner) {
    return combiner == MPI_COMBINER_NAMED || combiner == MPI_COMBINER_F90_REAL ||
           combiner == MPI_COMBINER_F90_COMPLEX || combiner == MPI_COMBINER_F90_INTEGER;
}

/* Whether an array of the type is its own packed form. Having no gap is not enough: a type may list its parts in
   any order. */
int outboard_mpi_is_dense(MPI_Datatype type) {
    int combiner = combiner_of(type), integer;
    MPI_Count size, lower, extent;
    MPI_Aint address;
    MPI_Datatype inner;
    if (is_predefined(combiner)) {
        PMPI_Type_size_x(type, &size);
        PMPI_Type_get_extent_x(type, &lower, &extent);
        return size == extent;
    }
    if (combiner != MPI_COMBINER_DUP && combiner != MPI_COMBINER_CONTIGUOUS) return 0;
    int counts = combiner == MPI_COMBINER_CONTIGUOUS;
#if MPI_VERSION >= 4
    int failed = PMPI_Type_get_contents_c(type, counts, 0, counts, 1, &integer, &address, &size, &inner);
#else
    int failed = PMPI_Type_get_contents(type, counts, 0, 1, &integer, &address, &inner);
#endif
    if (failed) return 0;
    int dense = outboard_mpi_is_dense(inner);
    if (!is_predefined(combiner_of(inner))) PMPI_Type_free(&inner);
    return dense;
}

#if MPI_VERSION >= 4
int outboard_mpi_copy(const void *from, MPI_Count from_count, MPI_Datatype from_type, void *to,
                      MPI_Count to_count, MPI_Datatype to_type, int tag, MPI_Comm self) {
    return PMPI_Sendrecv_c(from, from_count, from_type, 0, tag, to, to_count, to_type, 0, tag, self,
                           MPI_STATUS_IGNORE);
}
#else
/* Turns a count that does not fit an int into one element of a new type. */
static int narrow(MPI_Count *count, MPI_Datatype *type) {
    enum { GIB = 1 << 30 };
    if (*count <= INT_MAX) return 0;
    MPI_Datatype parts[2] = {MPI_DATATYPE_NULL, *type};
    int lengths[2] = {(int)(*count / GIB), (int)(*count % GIB)};
    MPI_Aint lower, extent;
    PMPI_Type_get_extent(*type, &lower, &extent);
    MPI_Aint offsets[2] = {0, (*count - lengths[1]) * extent};
    PMPI_Type_contiguous(GIB, *type, parts);
    PMPI_Type_create_struct(2, lengths, offsets, parts, type);
    PMPI_Type_commit(type);
    PMPI_Type_free(parts);
    *count = 1;
    return 1;
}

int outboard_mpi_copy(const void *from, MPI_Count from_count, MPI_Datatype from_type, void *to,
                      MPI_Count to_count, MPI_Datatype to_type, int tag, MPI_Comm self) {
    int made_from = narrow(&from_count, &from_type), made_to = narrow(&to_count, &to_type);
    int code = PMPI_Sendrecv(from, (int)from_count, from_type, 0, tag, to, (int)to_count, to_type, 0, tag, self,
                             MPI_STATUS_IGNORE);
    if (made_from) PMPI_Type_free(&from_type);
    if (made_to) PMPI_Type_free(&to_type);
    return code;
}
#endif
