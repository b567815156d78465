/* A loaded ELF file, for the files in this folder that read one. */
#ifndef CUDADBG_LIBRARIES_ELF_H
#define CUDADBG_LIBRARIES_ELF_H

#include "libraries.h"

#include <link.h>

struct Library {
    char *path;
    void *handle;
    uintptr_t base;
    Span span, read_only;
    const Elf64_Phdr *segments;
    int segment_count;
    const Elf64_Dyn *dynamic;
    bool visited;
};

typedef struct {
    Library *items;
    size_t count;
    unsigned long long loads; /* the loader's count of libraries ever loaded */
} Listing;

/* Fails if memory is short, or if nothing has been loaded since `earlier`, which may be NULL. */
bool listing_make(Listing *listing, const Listing *earlier);
void listing_free(Listing *listing);

/* Waits for a load in progress, and keeps the library mapped until it is closed. Only then may its
 * memory be read. Fails if it has gone. */
bool library_open(Library *library);
void library_close(const Library *library);

/* An entry of the dynamic section, as a number or as an address; 0 if there is none. */
uintptr_t library_value(const Library *library, Elf64_Sxword tag);
const void *library_table(const Library *library, Elf64_Sxword tag);

uintptr_t page_of(uintptr_t address);

#endif
