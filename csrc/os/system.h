/* The operating system: libraries, clock, memory, locks and fork. */
#ifndef CUDADBG_SYSTEM_H
#define CUDADBG_SYSTEM_H

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* NULL if the library is missing or, unless `may_load`, not in the process yet. */
void *system_library(const char *name, bool may_load);
void *system_symbol(void *library, const char *name);

/* Whether the handle stands for "the library after the caller's". */
bool system_means_next_library(const void *library);

/* Whether two addresses are in one library, or both in the program itself. */
bool system_in_same_library(const void *one, const void *other);

enum { NS_PER_MS = 1000000 };

int64_t system_now_ns(void);
void system_sleep_ns(int64_t duration);

/* Zeroed pages that a forked child does not inherit, or NULL. */
void *system_map(size_t bytes);
void system_unmap(void *pages, size_t bytes);

/* Copies a few bytes from what may be no address at all. Returns whether it could. */
bool system_try_read(void *copy, const void *address, size_t bytes);

bool system_thread_is_named(const char *prefix);

/* Starts a detached thread that takes no signals. Returns whether it could. */
bool system_start_thread(const char *name, void *(*run)(void *));

/* Gives this thread a stack for signal handlers, unless it has one, until it ends. Without one, no
 * handler can run once the thread's own stack has overflowed. */
bool system_add_signal_stack(void);

/* When this process started, in seconds since 1970 and never too late; 0 if that is not known. */
double system_process_started(void);

/* Whether this process was made by fork with no exec since. True also if the system will not say.
 */
bool system_may_be_a_fork(void);

/* Runs `test` in a forked copy of this process. Returns its answer, or -1 at the deadline. A copy
 * that crashes or cannot be made answers 0. */
int system_ask_a_copy(bool (*test)(void), int64_t deadline_ns);

typedef pthread_mutex_t Lock;
#define LOCK_INITIALIZER PTHREAD_MUTEX_INITIALIZER

void lock_acquire(Lock *lock);
bool lock_try(Lock *lock);
void lock_release(Lock *lock);

/* For a forked child, in which the lock's holder may not exist. */
void lock_reset(Lock *lock);

/* For what every launch takes, holds for nanoseconds and seldom has to wait for. It costs one
 * atomic instruction, where a Lock costs two and two calls. All zeros is unlocked. */
typedef struct {
    atomic_bool is_held;
} BriefLock;

void brief_lock_wait(BriefLock *lock);

static inline void brief_lock_acquire(BriefLock *lock)
{
    while (atomic_exchange_explicit(&lock->is_held, true, memory_order_acquire))
        brief_lock_wait(lock);
}

static inline void brief_lock_release(BriefLock *lock)
{
    atomic_store_explicit(&lock->is_held, false, memory_order_release);
}

/* Returns whether the three were registered. Only module.c calls this, so that they have one order.
 */
bool system_on_fork(void (*before)(void), void (*in_parent)(void), void (*in_child)(void));

#endif
