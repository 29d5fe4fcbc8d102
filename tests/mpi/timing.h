/* For programs that time a call through the layer and past it. */
#ifndef TIMING_H
#define TIMING_H

#include "native.h"

/* The layer's function or the library's own, as the variable `through` says. */
#define CALL(name) (through ? MPI_##name : NATIVE(name))

static inline int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static inline double median(double *samples, size_t count) {
    qsort(samples, count, sizeof *samples, ascending);
    return samples[count / 2];
}

#endif
