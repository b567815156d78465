#include "libraries_elf.h"

#include <dlfcn.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

uintptr_t page_of(uintptr_t address)
{
    return address & ~((uintptr_t)sysconf(_SC_PAGESIZE) - 1);
}

static Library describe(const struct dl_phdr_info *info)
{
    Library library = {.base = info->dlpi_addr,
                       .span = {UINTPTR_MAX, 0},
                       .segments = info->dlpi_phdr,
                       .segment_count = info->dlpi_phnum};
    for (int i = 0; i < info->dlpi_phnum; i++) {
        const Elf64_Phdr *segment = &info->dlpi_phdr[i];
        uintptr_t start = library.base + segment->p_vaddr;
        uintptr_t end = start + segment->p_memsz;
        if (segment->p_type == PT_LOAD) {
            library.span.start = start < library.span.start ? start : library.span.start;
            library.span.end = end > library.span.end ? end : library.span.end;
        } else if (segment->p_type == PT_GNU_RELRO) {
            /* The loader rounds both ends down. */
            library.read_only = (Span){page_of(start), page_of(end)};
        } else if (segment->p_type == PT_DYNAMIC) {
            library.dynamic = (const Elf64_Dyn *)start;
        }
    }
    return library;
}

typedef struct {
    Listing *listing;
    const Listing *earlier;
} ListingJob;

/* Only copies: the loader's lock is held, and the library may not be relocated yet. */
static int list_library(struct dl_phdr_info *info, size_t size, void *subject)
{
    (void)size;
    const ListingJob *job = subject;
    Listing *listing = job->listing;
    listing->loads = info->dlpi_adds;
    if (job->earlier && job->earlier->count && listing->loads == job->earlier->loads)
        return 1;
    Library *items = realloc(listing->items, (listing->count + 1) * sizeof *items);
    if (!items)
        return 1;
    listing->items = items;
    items[listing->count] = describe(info);
    items[listing->count].path = strdup(info->dlpi_name);
    if (!items[listing->count].path)
        return 1;
    listing->count++;
    return 0;
}

bool listing_make(Listing *listing, const Listing *earlier)
{
    *listing = (Listing){0};
    bool complete = dl_iterate_phdr(list_library, &(ListingJob){listing, earlier}) == 0;
    if (!complete)
        listing_free(listing);
    return complete;
}

void listing_free(Listing *listing)
{
    for (size_t i = 0; i < listing->count; i++)
        free(listing->items[i].path);
    free(listing->items);
    *listing = (Listing){0};
}

bool library_open(Library *library)
{
    library->handle = dlopen(*library->path ? library->path : NULL, RTLD_LAZY | RTLD_NOLOAD);
    if (!library->handle)
        return false;
    struct link_map *map = NULL;
    bool same = dlinfo(library->handle, RTLD_DI_LINKMAP, (void *)&map) == 0 && library->dynamic &&
                map->l_ld == library->dynamic;
    if (!same)
        library_close(library);
    return same;
}

void library_close(const Library *library)
{
    dlclose(library->handle);
}

uintptr_t library_value(const Library *library, Elf64_Sxword tag)
{
    for (const Elf64_Dyn *entry = library->dynamic; entry->d_tag != DT_NULL; entry++) {
        if (entry->d_tag == tag)
            return entry->d_un.d_val;
    }
    return 0;
}

/* glibc relocates these addresses in place, except where the section is read-only. */
const void *library_table(const Library *library, Elf64_Sxword tag)
{
    uintptr_t address = library_value(library, tag);
    return (const void *)(address && address < library->base ? address + library->base : address);
}

const char *library_path(const Library *library)
{
    return library->path;
}

bool path_ends_with(const char *path, const char *pattern)
{
    /* The end that has as many parts as the pattern. */
    const char *slash = strrchr(path, '/');
    for (const char *more = strchr(pattern, '/'); more && slash; more = strchr(more + 1, '/'))
        slash = memrchr(path, '/', (size_t)(slash - path));
    const char *end = slash ? slash + 1 : path;
    return strncmp(pattern, end, strcspn(pattern, "*?[")) == 0 && fnmatch(pattern, end, 0) == 0;
}

void libraries_visit(bool (*wants)(const char *path),
                     void (*visit)(const Library *library, void *subject), void *subject)
{
    Listing listing;
    listing_make(&listing, NULL);
    for (size_t i = 0; i < listing.count; i++) {
        Library *library = &listing.items[i];
        if (wants(library->path) && library_open(library)) {
            visit(library, subject);
            library_close(library);
        }
    }
    listing_free(&listing);
    libraries_clear_error();
}

size_t libraries_locate(bool (*wants)(const char *path), void *const *addresses, Span *spans,
                        size_t most)
{
    Listing listing;
    listing_make(&listing, NULL);
    size_t count = 0;
    for (size_t i = 0; i < listing.count && count < most; i++) {
        const Library *library = &listing.items[i];
        bool is_wanted = wants && wants(library->path);
        for (void *const *address = addresses; *address; address++)
            is_wanted |= library_holds(library, *address);
        if (is_wanted)
            spans[count++] = library->span;
    }
    listing_free(&listing);
    return count;
}

bool library_holds(const Library *library, const void *address)
{
    return span_holds(library->span, (uintptr_t)address);
}

const char *library_path_at(const void *address)
{
    Dl_info info;
    return dladdr(address, &info) ? info.dli_fname : NULL;
}

bool library_defines(const Library *library, const char *name)
{
    return library_holds(library, dlsym(library->handle, name));
}

const char *library_name_at(const void *address)
{
    Dl_info info;
    return dladdr(address, &info) && info.dli_saddr == address ? info.dli_sname : NULL;
}

void *library_symbol_beside(const void *address, const char *name)
{
    const char *path = library_path_at(address);
    void *handle = path ? dlopen(path, RTLD_LAZY | RTLD_NOLOAD) : NULL;
    return handle ? dlsym(handle, name) : NULL;
}

void libraries_clear_error(void)
{
    (void)dlerror();
}
