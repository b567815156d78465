/* Answering a launcher's run-time look-up with a hook. Nothing here needs the GIL. */
#ifndef CUDADBG_LOOKUPS_H
#define CUDADBG_LOOKUPS_H

#include "calls.h"

/* What a launcher should call in the place of `real`, its dlsym. NULL if that cannot be done. */
void *lookups_stand_in(void *real);

/* Makes a call of cuGetProcAddress, in its form with four arguments or with five. */
int lookups_get_proc_address(const Hook *hook, const Arguments *arguments);

/* Describes a function that cuGetProcAddress gives at an address that the driver does not export.
 * This calls the driver, so use it only for a library that has already done the same. */
bool lookups_describe_unexported(Hook *wanted, const void *address);

/* The driver's cuLaunchKernel, or whatever another tool has put in its place; NULL with no driver.
 */
void *lookups_launch_function(void);

#endif
