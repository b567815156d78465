#include "driver.h"
#include "os/system.h"

Driver driver;
atomic_int sticky_error_seen;
_Thread_local bool driver_is_muted;

static atomic_bool opened;
static Lock opening = LOCK_INITIALIZER;

bool driver_open(bool may_load)
{
    if (atomic_load_explicit(&opened, memory_order_acquire))
        return true;
    /* The loader is called outside the lock: a launch from a library's constructor comes here
     * with the loader's own lock held. */
    void *library = system_library("libcuda.so.1", may_load);
    if (!library)
        return false;
    Driver found;
#define FIND(name) found.name = (__typeof__(found.name))system_symbol(library, #name);
    DRIVER_FUNCTIONS(FIND)
#undef FIND
    lock_acquire(&opening);
    if (!atomic_load(&opened)) {
        driver = found;
        atomic_store(&opened, true);
    }
    lock_release(&opening);
    return true;
}

bool is_sticky(int code)
{
    /* By number, since older headers lack some. _catalog/error_codes.py words each. */
    return (code >= 714 && code <= 719) || code == 700 || code == 702 || code == 710 ||
           code == 721 || code == 214 || code == 220 || code == 226 || code == 810 || code == 911;
}

void driver_after_fork(void)
{
    lock_reset(&opening);
    sticky_error_seen = 0;
}
