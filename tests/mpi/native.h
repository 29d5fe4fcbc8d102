/* Reaches the MPI library's own functions, past the layer. */
#ifndef NATIVE_H
#define NATIVE_H

#define _GNU_SOURCE
#include <dlfcn.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

static inline void *native(const char *name) {
    Dl_info library;
    void *found = NULL;
    if (dladdr(dlsym(RTLD_NEXT, "PMPI_Get_library_version"), &library))
        found = dlsym(dlopen(library.dli_fname, RTLD_LAZY), name);
    if (!found) {
        fprintf(stderr, "the MPI library has no %s\n", name);
        exit(1);
    }
    return found;
}

#define NATIVE(name)                                                                  \
    ({                                                                                \
        static void *_Atomic found;                                                   \
        (__typeof__(&MPI_##name))(found ? found : (found = native("PMPI_" #name)));   \
    })

#if defined(OPEN_MPI) && OMPI_MAJOR_VERSION == 4
#include <mpi-ext.h>
#define INIT(name) MPIX_##name##_init
#else
#define INIT(name) MPI_##name##_init
#endif

#endif
