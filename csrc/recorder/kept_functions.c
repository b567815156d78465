#include "kept_functions.h"
#include "hooks.h"
#include "launchers.h"
#include "lookups.h"
#include "os/library_data.h"

enum { MAX_SPANS = 64 };

typedef struct {
    bool may_write;
    bool asks_the_driver;
    Span driver;
    bool has_launch;     /* a function that launches a kernel was found */
    bool has_unexported; /* a pointer into the driver was found that has no name */
} Search;

static const Hook *hook_of(void *value, Search *search)
{
    const Hook *hook = hooks_entered_at(value);
    if (hook) {
        search->has_launch |= search->may_write && hook->symbol->role == ROLE_KERNEL;
        return hook;
    }
    if (search->may_write && hooks_chosen() != HOOKS_ALL)
        return NULL;
    Hook wanted;
    const char *name = library_name_at(value);
    bool is_unexported = !name && span_holds(search->driver, (uintptr_t)value);
    search->has_unexported |= is_unexported;
    if (name ? !hook_describe(&wanted, name)
             : !(is_unexported && search->asks_the_driver &&
                 lookups_describe_unexported(&wanted, value)))
        return NULL;
    search->has_launch |= wanted.symbol->role == ROLE_KERNEL;
    wanted.target = (__typeof__(wanted.target))value;
    return search->may_write ? hooks_add(&wanted, NULL) : NULL;
}

static void on_pointer(void **variable, void *value, void *subject)
{
    Search *search = subject;
    if (!search->may_write && search->has_launch)
        return;
    const Hook *hook = hook_of(value, search);
    if (hook && search->may_write && hook_address(hook) != value)
        library_data_replace(variable, value, hook_address(hook));
}

/* A driver need not export the addresses that cuGetProcAddress gives. It is asked only if that
 * seems to be so, as watch() makes no driver call before the program has. */
static void search_library(const Library *library, const Span *spans, size_t count, Search *search)
{
    void (*run)(const Library *, const PointerSearch *) =
        search->may_write ? library_data_search : library_data_search_safely;
    const PointerSearch pointers = {spans, count, on_pointer, search};
    run(library, &pointers);
    search->asks_the_driver = search->has_unexported && !search->has_launch;
    if (search->asks_the_driver)
        run(library, &pointers);
}

static bool locate_driver(Span *span)
{
    return libraries_locate(NULL, (void *[]){lookups_launch_function(), NULL}, span, 1);
}

void kept_functions_update(const Library *library)
{
    Search search = {.may_write = true};
    locate_driver(&search.driver);
    /* Entrances are in this library. Another tool's library may stand in for the driver. */
    void *const others[] = {(void *)kept_functions_update, (void *)search.driver.start, NULL};
    Span spans[MAX_SPANS];
    size_t count = libraries_locate(library_is_recorded, others, spans, MAX_SPANS);
    search_library(library, spans, count, &search);
}

bool kept_functions_can_launch(const Library *library)
{
    Search search = {0};
    if (locate_driver(&search.driver))
        search_library(library, &search.driver, 1, &search);
    return search.has_launch;
}
