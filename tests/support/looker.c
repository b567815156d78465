/* A launcher that finds the driver's functions at run time, and keeps one. The recorder treats it
 * according to the file name that it is built under. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <dlfcn.h>
#include <pthread.h>
#include <stddef.h>

typedef int (*Launch)(void *kernel, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                      unsigned, void *stream, void **parameters, void **extra);

enum { VERSION = 12000 };

Launch kept;

/* Its result is stored, so that dlsym is called from this library, and is not jumped to. */
void find_in(void *library, const char *name, void **found)
{
    *found = dlsym(library, name);
}

/* Returns whether the look-up left an error behind. */
int by_dlsym(const char *name)
{
    kept = (Launch)dlsym(dlopen("libcuda.so.1", RTLD_LAZY), name);
    return dlerror() != NULL;
}

/* `getter` is cuGetProcAddress, which takes four arguments, or its later form. */
int by_driver(const char *getter, unsigned long flags)
{
    int (*get)(const char *, Launch *, int, unsigned long, void *) =
        dlsym(dlopen("libcuda.so.1", RTLD_LAZY), getter);
    int status = -1;
    /* The first form must not be taken to have a fifth argument. */
    void *fifth = getter[sizeof "cuGetProcAddress" - 1] ? &status : (void *)8;
    return get("cuLaunchKernel", &kept, VERSION, flags, fifth);
}

int launch(void *kernel, unsigned long argument)
{
    void *parameters[] = {&argument};
    return kept(kernel, 1, 1, 1, 1, 1, 1, 0, NULL, parameters, NULL);
}

static void *run(void *subject)
{
    void **job = subject;
    int (*set_context)(void *) = dlsym(dlopen("libcuda.so.1", RTLD_LAZY), "cuCtxSetCurrent");
    return (void *)(long)(set_context(job[0]) || launch(job[1], (unsigned long)job[2]));
}

int launch_from_a_thread(void *context, void *kernel, void *argument)
{
    void *job[] = {context, kernel, argument};
    void *failed = NULL;
    pthread_t thread;
    return pthread_create(&thread, NULL, run, job) || pthread_join(thread, &failed) || failed;
}
