/* Slots for verdicts, from launch to collection. The GIL guards all of this state. */
#ifndef CUDADBG_SLOTS_H
#define CUDADBG_SLOTS_H

#include "bad_value.h"
#include "gpu/contexts.h"

typedef struct Slot {
    Device *device;
    unsigned index;
    u64 ticket;
    CUevent event;   /* recorded behind the kernel; created on first use, and kept */
    Subject subject; /* no spec: nobody wants the verdict any more */
    PyObject *kept;  /* an array that must outlive the kernel */
    struct Slot *next;
} Slot;

int slots_init(PyObject *module);

/* A slot with a fresh ticket, waiting for the oldest check if none is free. NULL with an exception
 * set on failure. A captured check gets its slot from graphs.h instead. */
Slot *slot_take(Device *device);

/* Each slot taken goes to exactly one of these four. */

/* Its kernel was never launched. */
void slot_give_back(Slot *slot);
/* Its kernel was launched but cannot be waited for, so the slot is never used again. */
void slot_retire(Slot *slot);
/* Its verdict will be collected into _core.failed. */
void slot_defer(Slot *slot);
/* Waits, and gives a BadValue or None. */
PyObject *slot_await(Slot *slot);

/* Collects finished checks from the front of each queue, and failed replays, with no driver call.
 */
int slots_collect(void);

/* The GPUs where a check has failed, unreported, and let its bad values through. A signal report
 * calls this without the GIL, from a process that is allowed to crash. */
DeviceSet slots_devices_with_failed_checks(void);

/* Whether some check has failed, collected or not, and nobody has taken it. It changes nothing. */
bool slots_have_failures(void);

/* Deferred checks that use no slot. They are waited for and collected along with those that do. */
typedef struct {
    int (*wait)(int64_t deadline_ns); /* 1 when done, 0 at the deadline, or -1 */
    int (*collect)(void);
    bool (*has_news)(void);
} OtherChecks;

extern const OtherChecks *other_checks;

void slots_after_fork(void);

extern PyMethodDef slots_methods[];

#endif
