#include "imports.h"

#include <dlfcn.h>
#include <link.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#if defined(__x86_64__)
enum { JUMP_SLOT = R_X86_64_JUMP_SLOT, GLOB_DAT = R_X86_64_GLOB_DAT };
#elif defined(__aarch64__)
enum { JUMP_SLOT = R_AARCH64_JUMP_SLOT, GLOB_DAT = R_AARCH64_GLOB_DAT };
#else
#error "cudadbg supports x86-64 and aarch64"
#endif

struct Library {
    char *path; /* empty for the program itself */
    void *handle;
    uintptr_t base, start, end;
    uintptr_t read_only_start, read_only_end;
    const Elf64_Dyn *dynamic;
    bool visited;
};

typedef struct {
    Library *items;
    size_t count;
    unsigned long long loads; /* the loader's count of libraries ever loaded */
    bool complete;
} Listing;

static Listing known;

static uintptr_t page_of(uintptr_t address)
{
    return address & ~((uintptr_t)sysconf(_SC_PAGESIZE) - 1);
}

static Library describe(const struct dl_phdr_info *info)
{
    Library library = {.base = info->dlpi_addr, .start = UINTPTR_MAX};
    for (int i = 0; i < info->dlpi_phnum; i++) {
        const Elf64_Phdr *segment = &info->dlpi_phdr[i];
        uintptr_t start = library.base + segment->p_vaddr;
        uintptr_t end = start + segment->p_memsz;
        if (segment->p_type == PT_LOAD) {
            library.start = start < library.start ? start : library.start;
            library.end = end > library.end ? end : library.end;
        } else if (segment->p_type == PT_GNU_RELRO) {
            /* The loader rounds both ends down. */
            library.read_only_start = page_of(start);
            library.read_only_end = page_of(end);
        } else if (segment->p_type == PT_DYNAMIC) {
            library.dynamic = (const Elf64_Dyn *)start;
        }
    }
    return library;
}

/* Only copies: the loader's lock is held, and the library may not be relocated yet. */
static int list_library(struct dl_phdr_info *info, size_t size, void *subject)
{
    (void)size;
    Listing *listing = subject;
    listing->loads = info->dlpi_adds;
    if (known.complete && listing->loads == known.loads)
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

static void free_listing(Listing *listing)
{
    for (size_t i = 0; i < listing->count; i++)
        free(listing->items[i].path);
    free(listing->items);
}

static bool was_visited(const Library *library)
{
    for (size_t i = 0; i < known.count; i++) {
        const Library *earlier = &known.items[i];
        if (earlier->base == library->base && strcmp(earlier->path, library->path) == 0)
            return earlier->visited;
    }
    return false;
}

static uintptr_t dynamic_value(const Library *library, Elf64_Sxword tag)
{
    for (const Elf64_Dyn *entry = library->dynamic; entry->d_tag != DT_NULL; entry++) {
        if (entry->d_tag == tag)
            return entry->d_un.d_val;
    }
    return 0;
}

/* glibc relocates these addresses in place, except where the section is read-only. */
static const void *dynamic_table(const Library *library, Elf64_Sxword tag)
{
    uintptr_t address = dynamic_value(library, tag);
    return (const void *)(address && address < library->base ? address + library->base : address);
}

static bool visit_table(const Library *library, const Elf64_Rela *table, size_t first, size_t bytes,
                        ImportVisitor visit)
{
    const Elf64_Sym *symbols = dynamic_table(library, DT_SYMTAB);
    const char *names = dynamic_table(library, DT_STRTAB);
    bool kept = false;
    for (size_t i = first; table && symbols && names && i < bytes / sizeof *table; i++) {
        unsigned type = ELF64_R_TYPE(table[i].r_info);
        const Elf64_Sym *symbol = &symbols[ELF64_R_SYM(table[i].r_info)];
        if ((type != JUMP_SLOT && type != GLOB_DAT) || symbol->st_shndx != SHN_UNDEF)
            continue;
        uintptr_t address = library->base + table[i].r_offset;
        bool read_only = address >= library->read_only_start && address < library->read_only_end;
        kept |= visit(library, names + symbol->st_name, (ImportSlot){(void **)address, read_only});
    }
    return kept;
}

static bool visit_library(Library *library, ImportVisitor visit)
{
    /* This waits for a load in progress, and keeps the library mapped while it is read. */
    library->handle = dlopen(*library->path ? library->path : NULL, RTLD_LAZY | RTLD_NOLOAD);
    if (!library->handle)
        return false;
    struct link_map *map = NULL;
    bool same = dlinfo(library->handle, RTLD_DI_LINKMAP, (void *)&map) == 0 && library->dynamic &&
                map->l_ld == library->dynamic;
    bool kept = false;
    if (same) {
        /* Relative relocations come first, and a large library has a million of them. */
        kept |= visit_table(library, dynamic_table(library, DT_RELA),
                            dynamic_value(library, DT_RELACOUNT), dynamic_value(library, DT_RELASZ),
                            visit);
        kept |= visit_table(library, dynamic_table(library, DT_JMPREL), 0,
                            dynamic_value(library, DT_PLTRELSZ), visit);
    }
    if (!kept)
        dlclose(library->handle);
    return same;
}

void imports_scan(ImportVisitor visit)
{
    Listing listing = {0};
    listing.complete = dl_iterate_phdr(list_library, &listing) == 0;
    if (!listing.complete) {
        free_listing(&listing);
        return;
    }
    for (size_t i = 0; i < listing.count; i++) {
        Library *library = &listing.items[i];
        library->visited = was_visited(library) || visit_library(library, visit);
    }
    free_listing(&known);
    known = listing;
    dlerror(); /* a failed look-up of ours must not show in the program's own dlerror() */
}

static long major_version(const char *file)
{
    const char *suffix = strstr(file, ".so.");
    return suffix ? strtol(suffix + strlen(".so."), NULL, 10) : -1;
}

/* Whether two functions come from different versions of one library, as libcudart.so.12 and .13
 * are. The loader keeps those apart by their symbols' versions, which dlsym ignores. */
static bool are_rival_versions(void *first, void *second)
{
    Dl_info a;
    Dl_info b;
    if (!dladdr(first, &a) || !dladdr(second, &b))
        return false;
    const char *name_a = basename(a.dli_fname);
    const char *name_b = basename(b.dli_fname);
    size_t stem = strcspn(name_a, ".-");
    return stem == strcspn(name_b, ".-") && strncmp(name_a, name_b, stem) == 0 &&
           major_version(name_a) != major_version(name_b);
}

void *imports_resolve(const Library *library, const char *name, const ImportSlot *slot)
{
    if (slot) {
        uintptr_t bound = (uintptr_t)*slot->address;
        if (bound < library->start || bound >= library->end)
            return (void *)bound;
    }
    /* A lazy slot still points at the loader's stub, and a call through that would overwrite our
     * hook. So look the name up as the loader would: globally, then among the library's own. */
    void *global = dlsym(RTLD_DEFAULT, name);
    void *own = dlsym(library->handle, name);
    return !global || (own && are_rival_versions(global, own)) ? own : global;
}

bool imports_write(ImportSlot slot, void *value)
{
    void *page = (void *)page_of((uintptr_t)slot.address);
    size_t size = (size_t)sysconf(_SC_PAGESIZE);
    if (slot.read_only && mprotect(page, size, PROT_READ | PROT_WRITE) != 0)
        return false;
    __atomic_store_n(slot.address, value, __ATOMIC_RELEASE);
    return !slot.read_only || mprotect(page, size, PROT_READ) == 0;
}
