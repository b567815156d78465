/* This process's own address space. */
#ifndef CUDADBG_OS_MEMORY_H
#define CUDADBG_OS_MEMORY_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Whether the host could read there. False also if the system will not say. */
bool memory_is_readable(uintptr_t address);

/* Zeroes that much of this thread's stack, beyond the part that is in use. Returns whether there
 * was room. */
bool memory_clear_stack(size_t bytes);

#endif
