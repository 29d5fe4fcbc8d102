/* One large non-blocking sum. With an argument it runs on a session's communicator, and ends after MPI_Finalize. */
#include <mpi.h>

enum { COUNT = 16384 };

int main(int count, char **words) {
    static int input[COUNT], output[COUNT];
    int size;
    MPI_Comm comm = MPI_COMM_WORLD;
    MPI_Request request;
    MPI_Init(&count, &words);
#if MPI_VERSION >= 4 || OMPI_MAJOR_VERSION >= 5
    MPI_Session session;
    if (count > 1) {
        MPI_Group group;
        MPI_Comm first;
        MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &session);
        MPI_Group_from_session_pset(session, "mpi://WORLD", &group);
        MPI_Comm_create_from_group(group, "sum", MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &first);
        MPI_Comm_dup(first, &comm);
        MPI_Comm_free(&first), MPI_Group_free(&group);
        MPI_Barrier(comm);
    }
#endif
    MPI_Comm_size(comm, &size);
    for (int i = 0; i < COUNT; i++) input[i] = i;
    MPI_Iallreduce(input, output, COUNT, MPI_INT, MPI_SUM, comm, &request);
    if (count > 1) MPI_Finalize();
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    for (int i = 0; i < COUNT; i++)
        if (output[i] != i * size) return 2;
#if MPI_VERSION >= 4 || OMPI_MAJOR_VERSION >= 5
    if (count > 1) return MPI_Comm_free(&comm) || MPI_Session_finalize(&session);
#endif
    return MPI_Finalize();
}
