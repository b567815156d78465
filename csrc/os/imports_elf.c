#include "imports.h"
#include "libraries_elf.h"

#include <dlfcn.h>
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

static Listing known;

static bool was_visited(const Library *library)
{
    for (size_t i = 0; i < known.count; i++) {
        const Library *earlier = &known.items[i];
        if (earlier->base == library->base && strcmp(earlier->path, library->path) == 0)
            return earlier->visited;
    }
    return false;
}

/* `own` is where the library defines the wanted function, or 0 for all that it does not define. */
static bool visit_table(const Library *library, const Elf64_Rela *table, size_t first, size_t bytes,
                        uintptr_t own, ImportVisitor visit)
{
    const Elf64_Sym *symbols = library_table(library, DT_SYMTAB);
    const char *names = library_table(library, DT_STRTAB);
    bool kept = false;
    for (size_t i = first; table && symbols && names && i < bytes / sizeof *table; i++) {
        unsigned type = ELF64_R_TYPE(table[i].r_info);
        const Elf64_Sym *symbol = &symbols[ELF64_R_SYM(table[i].r_info)];
        if ((type != JUMP_SLOT && type != GLOB_DAT) ||
            (own ? library->base + symbol->st_value != own : symbol->st_shndx != SHN_UNDEF))
            continue;
        uintptr_t address = library->base + table[i].r_offset;
        bool read_only = span_holds(library->read_only, address);
        kept |= visit(library, names + symbol->st_name, (ImportSlot){(void **)address, read_only});
    }
    return kept;
}

static bool visit_tables(const Library *library, uintptr_t own, ImportVisitor visit)
{
    /* Relative relocations come first, and a large library has a million of them. */
    bool kept =
        visit_table(library, library_table(library, DT_RELA), library_value(library, DT_RELACOUNT),
                    library_value(library, DT_RELASZ), own, visit);
    kept |= visit_table(library, library_table(library, DT_JMPREL), 0,
                        library_value(library, DT_PLTRELSZ), own, visit);
    return kept;
}

bool imports_visit(const Library *library, ImportVisitor visit)
{
    return visit_tables(library, 0, visit);
}

bool imports_visit_own(const Library *library, const char *name, ImportVisitor visit)
{
    void *own = dlsym(library->handle, name);
    return library_holds(library, own) && visit_tables(library, (uintptr_t)own, visit);
}

void imports_scan(bool (*visit)(const Library *library))
{
    Listing listing;
    if (!listing_make(&listing, &known))
        return;
    for (size_t i = 0; i < listing.count; i++) {
        Library *library = &listing.items[i];
        library->visited = was_visited(library);
        if (!library->visited && library_open(library)) {
            library->visited = true;
            if (!visit(library))
                library_close(library);
        }
    }
    listing_free(&known);
    known = listing;
    libraries_clear_error();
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
        if (!span_holds(library->span, bound))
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
