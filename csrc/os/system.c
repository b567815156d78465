#include "system.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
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

bool system_means_next_library(const void *library)
{
    return library == RTLD_NEXT;
}

bool system_in_same_library(const void *one, const void *other)
{
    Dl_info first;
    Dl_info second;
    return dladdr(one, &first) && dladdr(other, &second) && first.dli_fbase == second.dli_fbase;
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

bool system_try_read(void *copy, const void *address, size_t bytes)
{
    /* Through a pipe, as some sandboxes forbid process_vm_readv. A sanitizer would check write().
     */
    int ends[2];
    if (pipe2(ends, O_CLOEXEC | O_NONBLOCK) < 0)
        return false;
    bool is_read = syscall(SYS_write, ends[1], address, bytes) == (long)bytes &&
                   read(ends[0], copy, bytes) == (ssize_t)bytes;
    close(ends[0]);
    close(ends[1]);
    return is_read;
}

bool system_thread_is_named(const char *prefix)
{
    char name[17] = {0};
    return prctl(PR_GET_NAME, name) == 0 && strncmp(name, prefix, strlen(prefix)) == 0;
}

bool system_start_thread(const char *name, void *(*run)(void *))
{
    /* The thread inherits the mask. A handler that ran on it could wait for the thread itself. */
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    if (pthread_sigmask(SIG_SETMASK, &all, &before) != 0)
        return false;
    pthread_t thread;
    bool started = pthread_create(&thread, NULL, run, NULL) == 0;
    if (started) {
        pthread_setname_np(thread, name);
        pthread_detach(thread);
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return started;
}

static pthread_key_t signal_stack_key;
static bool has_signal_stack_key;

static void free_signal_stack(void *memory)
{
    /* Turned off even if another has taken its place, whose owner may put this one back. */
    if (sigaltstack(&(stack_t){.ss_flags = SS_DISABLE}, NULL) == 0)
        free(memory);
}

static void make_signal_stack_key(void)
{
    has_signal_stack_key = pthread_key_create(&signal_stack_key, free_signal_stack) == 0;
}

bool system_add_signal_stack(void)
{
    enum { BYTES = 256 * 1024 }; /* other libraries' handlers will run on it too */
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    stack_t current;
    if (pthread_once(&once, make_signal_stack_key) != 0 || !has_signal_stack_key ||
        sigaltstack(NULL, &current) < 0)
        return false;
    if (!(current.ss_flags & SS_DISABLE))
        return true;
    void *memory = pthread_getspecific(signal_stack_key) ?: malloc(BYTES);
    if (!memory || pthread_setspecific(signal_stack_key, memory) != 0) {
        free(memory);
        return false;
    }
    return sigaltstack(&(stack_t){.ss_sp = memory, .ss_size = BYTES}, NULL) == 0;
}

/* A field of /proc/self/stat, numbered as in proc(5). It is 0 if the system will not say. */
static unsigned long long read_stat(int number)
{
    char status[1024] = {0};
    FILE *file = fopen("/proc/self/stat", "re");
    if (!file)
        return 0;
    size_t length = fread(status, 1, sizeof status - 1, file);
    (void)fclose(file);
    const char *field = memrchr(status, ')', length); /* the end of the process's name */
    for (int i = 2; field && i < number; i++)
        field = strchr(field + 1, ' ');
    return field ? strtoull(field, NULL, 10) : 0;
}

bool system_may_be_a_fork(void)
{
    enum { FLAGS = 9, FORKED_WITHOUT_EXEC = 0x40 };
    unsigned long long flags = read_stat(FLAGS);
    return !flags || flags & FORKED_WITHOUT_EXEC; /* some sandboxes show no flags at all */
}

double system_process_started(void)
{
    enum { START_TIME = 22 };
    double after_boot = (double)read_stat(START_TIME) / (double)sysconf(_SC_CLK_TCK);
    struct timespec now;
    struct timespec uptime;
    if (after_boot <= 0 || clock_gettime(CLOCK_REALTIME, &now) < 0 ||
        clock_gettime(CLOCK_BOOTTIME, &uptime) < 0)
        return 0;
    return (double)(now.tv_sec - uptime.tv_sec) +
           (double)(now.tv_nsec - uptime.tv_nsec) / NS_PER_SECOND + after_boot;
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

void brief_lock_wait(BriefLock *lock)
{
    /* It then sleeps, since a yield would never let a holder of lower priority run. */
    enum { SPINS = 2000, NAP_NS = 20000 };
    for (unsigned i = 0; atomic_load_explicit(&lock->is_held, memory_order_relaxed); i++) {
        if (i >= SPINS)
            system_sleep_ns(NAP_NS);
    }
}

bool system_on_fork(void (*before)(void), void (*in_parent)(void), void (*in_child)(void))
{
    return pthread_atfork(before, in_parent, in_child) == 0;
}
