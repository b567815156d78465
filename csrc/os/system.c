#include "system.h"

#include <dlfcn.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { NS_PER_SECOND = 1000000000 };

void *system_library(const char *name, bool may_load)
{
    return dlopen(name, RTLD_LAZY | RTLD_LOCAL | (may_load ? 0 : RTLD_NOLOAD));
}

void *system_symbol(void *library, const char *name)
{
    return dlsym(library, name);
}

int64_t system_now_ns(void)
{
    struct timespec now = {0};
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * NS_PER_SECOND + now.tv_nsec;
}

void system_sleep_ns(int64_t duration)
{
    struct timespec span = {duration / NS_PER_SECOND, duration % NS_PER_SECOND};
    nanosleep(&span, NULL);
}

void *system_map(size_t bytes)
{
    void *pages = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED)
        return NULL;
    /* Copy-on-write after a fork could move the parent off the pages that the GPU writes to.
     * Kernels that refuse the advice (some sandboxes) copy pinned pages for the child instead. */
    (void)madvise(pages, bytes, MADV_DONTFORK);
    return pages;
}

void system_unmap(void *pages, size_t bytes)
{
    munmap(pages, bytes);
}

bool system_thread_is_named(const char *prefix)
{
    char name[17] = {0};
    return prctl(PR_GET_NAME, name) == 0 && strncmp(name, prefix, strlen(prefix)) == 0;
}

bool system_may_be_a_fork(void)
{
    enum { FIELDS_BEFORE_FLAGS = 7, FORKED_WITHOUT_EXEC = 0x40 };
    char status[1024] = {0};
    FILE *file = fopen("/proc/self/stat", "re");
    if (!file)
        return true;
    size_t length = fread(status, 1, sizeof status - 1, file);
    (void)fclose(file);
    const char *field = memrchr(status, ')', length); /* the end of the process's name */
    for (int i = 0; field && i < FIELDS_BEFORE_FLAGS; i++)
        field = strchr(field + 1, ' ');
    unsigned long flags = field ? strtoul(field, NULL, 10) : 0;
    return !flags || flags & FORKED_WITHOUT_EXEC; /* some sandboxes show no flags at all */
}

int system_ask_a_copy(bool (*test)(void), int64_t deadline_ns)
{
    pid_t copy = fork();
    if (copy == 0)
        _exit(test());
    int status = 0;
    while (copy > 0 && waitpid(copy, &status, WNOHANG) == 0) {
        if (system_now_ns() >= deadline_ns) {
            kill(copy, SIGKILL);
            waitpid(copy, NULL, 0);
            return -1;
        }
        system_sleep_ns(NS_PER_MS);
    }
    return WIFEXITED(status) && WEXITSTATUS(status) == 1;
}

void lock_acquire(Lock *lock)
{
    pthread_mutex_lock(lock);
}

bool lock_try(Lock *lock)
{
    return pthread_mutex_trylock(lock) == 0;
}

void lock_release(Lock *lock)
{
    pthread_mutex_unlock(lock);
}

void lock_reset(Lock *lock)
{
    pthread_mutex_init(lock, NULL);
}

bool system_on_fork(void (*before)(void), void (*in_parent)(void), void (*in_child)(void))
{
    return pthread_atfork(before, in_parent, in_child) == 0;
}
