#include "kept_functions.h"
#include "hooks.h"
#include "launchers.h"
#include "lookups.h"
#include "os/library_data.h"

enum { MAX_SPANS = 64 };

typedef struct {
    const Library *library;
    Span driver;
    bool asks_the_driver;
    bool has_launch;     /* a function that launches a kernel was found */
    bool has_unexported; /* a pointer into the driver was found that has no name */
} Search;

/* False unless `value` is a function to redirect. */
static bool describe(Search *search, void *value, Hook *wanted)
{
    const char *name = library_name_at(value);
    bool is_unexported = !name && span_holds(search->driver, (uintptr_t)value);
    search->has_unexported |= is_unexported;
    if (name)
        return hook_describe(wanted, name);
    return is_unexported && search->asks_the_driver && lookups_describe_unexported(wanted, value);
}

static void update_variable(void **variable, void *value, void *subject)
{
    Search *search = subject;
    const Hook *hook = hooks_entered_at(value);
    Hook wanted;
    if (!hook && hooks_chosen() == HOOKS_ALL && describe(search, value, &wanted)) {
        wanted.target = (__typeof__(wanted.target))value;
        hook = hooks_add(&wanted, NULL);
    }
    if (!hook)
        return;
    search->has_launch |= hook->symbol->role == ROLE_KERNEL;
    if (hook_address(hook) != value)
        library_data_replace(variable, value, hook_address(hook));
}

static void inspect_variable(void **variable, void *value, void *subject)
{
    Search *search = subject;
    Hook found;
    (void)variable;
    if (!search->has_launch && describe(search, value, &found))
        search->has_launch = found.symbol->role == ROLE_KERNEL;
}

/* A driver need not export the addresses that cuGetProcAddress gives. It is asked only if that
 * seems to be so, and so only if this library has asked it already. */
static void run(void (*way)(const Library *, const PointerSearch *), const PointerSearch *pointers)
{
    Search *search = pointers->subject;
    way(search->library, pointers);
    search->asks_the_driver = search->has_unexported && !search->has_launch;
    if (search->asks_the_driver)
        way(search->library, pointers);
}

bool kept_functions_locate_driver(Span *driver)
{
    return libraries_locate(NULL, (void *[]){lookups_launch_function(), NULL}, driver, 1);
}

void kept_functions_update(const Library *library)
{
    Search search = {.library = library};
    kept_functions_locate_driver(&search.driver);
    /* Entrances are in this library. Another tool's library may stand in for the driver. */
    void *const others[] = {(void *)kept_functions_update, (void *)search.driver.start, NULL};
    Span spans[MAX_SPANS];
    size_t count = libraries_locate(library_is_recorded, others, spans, MAX_SPANS);
    run(library_data_search, &(PointerSearch){spans, count, update_variable, &search});
}

bool kept_functions_can_launch(const Library *library, Span driver)
{
    Search search = {.library = library, .driver = driver};
    run(library_data_search_safely, &(PointerSearch){&driver, 1, inspect_variable, &search});
    return search.has_launch;
}
