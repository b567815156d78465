/* Reading what a check's kernel wrote, and the list of failures. Call these with the GIL. */
#ifndef CUDADBG_VERDICTS_H
#define CUDADBG_VERDICTS_H

#include "bad_value.h"
#include "gpu/contexts.h"

int verdicts_init(PyObject *module);

static inline bool verdict_has_failed(const Verdict *verdict)
{
    return __atomic_load_n(&verdict->failed, __ATOMIC_ACQUIRE) != 0;
}

/* Whether the check has failed, unreported, and let its bad values through. */
static inline bool verdict_exposes_bad_values(const Verdict *verdict, const Subject *subject)
{
    return subject->spec && !subject->replaced && verdict_has_failed(verdict);
}

/* Clears a failure and gives its BadValue, or else None. */
PyObject *verdict_take(Verdict *verdict, const Subject *subject);

/* Moves a failure, if there is one, to _core.failed. It runs no Python code. */
int verdict_report(Verdict *verdict, const Subject *subject);

/* Whether _core.failed holds any. */
bool verdicts_have_failures(void);

/* The GPUs whose kernels may meet a value in _core.failed. */
DeviceSet verdicts_exposed_devices(void);

#endif
