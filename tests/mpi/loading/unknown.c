/* An MPI of one rank that the layer does not know, with handles of its own kind. With -DLIBRARY this is the library, and
 * otherwise a program that checks that its calls arrive unchanged. */
#include <string.h>

typedef long handle;
int MPI_Init(int *count, char ***words), MPI_Finalize(void), MPI_Wait(handle *request, void *status);
int MPI_Iallreduce(const void *in, void *out, int count, handle type, handle op, handle comm, handle *request);

#ifdef LIBRARY
#pragma weak MPI_Init = PMPI_Init
#pragma weak MPI_Finalize = PMPI_Finalize
#pragma weak MPI_Iallreduce = PMPI_Iallreduce
#pragma weak MPI_Wait = PMPI_Wait
int PMPI_Init(int *count, char ***words) { return (void)count, (void)words, 0; }
int PMPI_Finalize(void) { return 0; }
int PMPI_Comm_rank(handle comm, int *rank) { return (void)comm, *rank = 0; }
int PMPI_Get_library_version(char *text, int *length) { return *length = (int)strlen(strcpy(text, "Tiny MPI 1.0")), 0; }
int PMPI_Wait(handle *request, void *status) { return (void)status, *request = -*request, 0; }
int PMPI_Iallreduce(const void *in, void *out, int count, handle type, handle op, handle comm, handle *request) {
    memcpy(out, in, (size_t)count);
    return *request = type + op + comm, 0;
}
#else
int main(int count, char **words) {
    char output[4] = "";
    handle request;
    int failed = MPI_Init(&count, &words) || MPI_Iallreduce("sum", output, 4, 1L << 40, 1L << 41, 1L << 42, &request);
    return failed || MPI_Wait(&request, NULL) || MPI_Finalize() || strcmp(output, "sum") || request != -(7L << 40);
}
#endif
