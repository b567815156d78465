/* The pointers that a library keeps in its variables. Nothing here needs the GIL. */
#ifndef CUDADBG_LIBRARY_DATA_H
#define CUDADBG_LIBRARY_DATA_H

#include "libraries.h"

typedef struct {
    const Span *spans; /* only a pointer into one of these is found */
    size_t span_count;
    void (*found)(void **variable, void *value, void *subject);
    void *subject;
} PointerSearch;

/* How much a search has to read. */
size_t library_data_bytes(const Library *library);

/* Searches the library's writable data, but not its import table. */
void library_data_search(const Library *library, const PointerSearch *search);

/* The same, more slowly, for a library that may have made some of its pages unreadable. */
void library_data_search_safely(const Library *library, const PointerSearch *search);

/* Does nothing if the library has changed the variable since. */
void library_data_replace(void **variable, void *value, void *replacement);

#endif
