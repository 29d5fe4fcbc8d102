/* A library that replaces only the four basic calls of the allocator, and never calls their next definitions. */
#include <stddef.h>

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
void __libc_free(void *);

void *malloc(size_t bytes) { return __libc_malloc(bytes); }
void *calloc(size_t count, size_t size) { return __libc_calloc(count, size); }
void *realloc(void *start, size_t bytes) { return __libc_realloc(start, bytes); }
void free(void *start) { __libc_free(start); }
