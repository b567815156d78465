#include "memory.h"

#include <alloca.h>
#include <errno.h>
#include <pthread.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

/* The kernel copies a signal mask in before it refuses the action, so the error tells whether it
 * could. mincore() would not do: the driver reserves GPU addresses as pages with no access. */
static int try_to_read(uintptr_t address)
{
    enum { NO_SUCH_ACTION = -1, MASK_BYTES = 8 };
    int saved = errno;
    long result = syscall(SYS_rt_sigprocmask, NO_SUCH_ACTION, address - address % MASK_BYTES, NULL,
                          (size_t)MASK_BYTES);
    int error = result ? errno : 0;
    errno = saved;
    return error;
}

bool memory_is_readable(uintptr_t address)
{
    /* An emulator may look at the action first, and the null page shows that. */
    enum { IN_NULL_PAGE = 8 };
    return address >= IN_NULL_PAGE && try_to_read(address) == EINVAL &&
           try_to_read(IN_NULL_PAGE) == EFAULT;
}

__attribute__((noinline)) bool memory_clear_stack(size_t bytes)
{
    enum { SPARE_BYTES = 65536 };
    /* Kept, since for the main thread the answer is read from /proc. */
    static _Thread_local void *lowest;
    static _Thread_local size_t size;
    pthread_attr_t attributes;
    if (!size && pthread_getattr_np(pthread_self(), &attributes) == 0) {
        if (pthread_attr_getstack(&attributes, &lowest, &size) != 0)
            size = 0;
        pthread_attr_destroy(&attributes);
    }
    /* A coroutine runs on a stack of its own, whose end is not known. */
    size_t room = (uintptr_t)__builtin_frame_address(0) - (uintptr_t)lowest;
    if (room > size || room < bytes + SPARE_BYTES)
        return false;
    explicit_bzero(alloca(bytes), bytes);
    return true;
}
