#include "libraries_elf.h"
#include "library_data.h"

#include <fcntl.h>
#include <unistd.h>

enum { WORD_BYTES = sizeof(uintptr_t), BLOCK_WORDS = 32, COPIED_WORDS = 2048, READ_IN_PLACE = -1 };

/* The loader's own three entries, then one for each lazily bound function. */
static Span import_table(const Library *library)
{
    uintptr_t start = (uintptr_t)library_table(library, DT_PLTGOT);
    size_t count = 3 + library_value(library, DT_PLTRELSZ) / sizeof(Elf64_Rela);
    return (Span){start, start ? start + count * WORD_BYTES : 0};
}

static Span all_of(const PointerSearch *search)
{
    Span all = search->span_count ? search->spans[0] : (Span){0};
    for (size_t i = 1; i < search->span_count; i++) {
        all.start = search->spans[i].start < all.start ? search->spans[i].start : all.start;
        all.end = search->spans[i].end > all.end ? search->spans[i].end : all.end;
    }
    return all;
}

/* `words` is `span` or a copy of it. The search crosses the gaps between variables, and others may
 * be writing those. */
__attribute__((no_sanitize("address", "thread"))) static void
search_words(const Library *library, Span span, const uintptr_t *words, const PointerSearch *search)
{
    const Span all = all_of(search);
    const Span imports = import_table(library);
    const size_t count = (span.end - span.start) / WORD_BYTES;
    for (size_t block = 0; block < count; block += BLOCK_WORDS) {
        size_t end = block + BLOCK_WORDS < count ? block + BLOCK_WORDS : count;
        /* PyTorch has 20 MB of variables, and most are zero. */
        uintptr_t any = end - block < BLOCK_WORDS;
        if (!any) {
            for (size_t i = 0; i < BLOCK_WORDS; i++)
                any |= words[block + i];
        }
        for (size_t i = block; any && i < end; i++) {
            uintptr_t value = words[i];
            uintptr_t address = span.start + i * WORD_BYTES;
            if (value - all.start >= all.end - all.start || span_holds(imports, address))
                continue;
            for (size_t j = 0; j < search->span_count; j++) {
                if (span_holds(search->spans[j], value))
                    search->found((void **)address, (void *)value, search->subject);
            }
        }
    }
}

static void search_copy(const Library *library, Span span, int memory, const PointerSearch *search)
{
    uintptr_t words[COPIED_WORDS];
    for (uintptr_t start = span.start; start < span.end; start += sizeof words) {
        size_t wanted = span.end - start < sizeof words ? span.end - start : sizeof words;
        ssize_t bytes = pread(memory, words, wanted, (off_t)start);
        if (bytes > 0)
            search_words(library, (Span){start, start + (size_t)bytes}, words, search);
    }
}

/* The whole words of a segment that stay writable. */
static Span variables_in(const Library *library, const Elf64_Phdr *segment)
{
    if (segment->p_type != PT_LOAD || !(segment->p_flags & PF_W))
        return (Span){0};
    uintptr_t start = library->base + segment->p_vaddr;
    uintptr_t end = (start + segment->p_memsz) / WORD_BYTES * WORD_BYTES;
    start = span_holds(library->read_only, start) ? library->read_only.end : start;
    start = (start + WORD_BYTES - 1) / WORD_BYTES * WORD_BYTES;
    return start < end ? (Span){start, end} : (Span){0};
}

static void search_segments(const Library *library, int memory, const PointerSearch *search)
{
    for (int i = 0; i < library->segment_count; i++) {
        Span span = variables_in(library, &library->segments[i]);
        if (memory == READ_IN_PLACE)
            search_words(library, span, (const uintptr_t *)span.start, search);
        else
            search_copy(library, span, memory, search);
    }
}

size_t library_data_bytes(const Library *library)
{
    size_t bytes = 0;
    for (int i = 0; i < library->segment_count; i++) {
        Span span = variables_in(library, &library->segments[i]);
        bytes += span.end - span.start;
    }
    return bytes;
}

void library_data_search(const Library *library, const PointerSearch *search)
{
    search_segments(library, READ_IN_PLACE, search);
}

void library_data_search_safely(const Library *library, const PointerSearch *search)
{
    int memory = open("/proc/self/mem", O_RDONLY | O_CLOEXEC);
    if (memory < 0)
        return;
    search_segments(library, memory, search);
    close(memory);
}

__attribute__((no_sanitize("address", "thread"))) void
library_data_replace(void **variable, void *value, void *replacement)
{
    __atomic_compare_exchange_n(variable, &value, replacement, false, __ATOMIC_RELEASE,
                                __ATOMIC_RELAXED);
}
