/* A program that takes every MPI call from a dlopen handle, as Julia does. The argument is the library's path. */
#include <dlfcn.h>
#include <stdio.h>

int main(int count, char **words) {
    void *library = count == 2 ? dlopen(words[1], RTLD_NOW | RTLD_GLOBAL) : NULL;
    if (!library) return fprintf(stderr, "cannot load the MPI library: %s\n", dlerror()), 2;
    int (*init)(int *, char ***) = dlsym(library, "MPI_Init"), (*finalize)(void) = dlsym(library, "MPI_Finalize");
    return init(&count, &words) || finalize();
}
