#include "verdicts.h"

/* BadValues of deferred checks, for Python to take. */
static PyObject *failed;

int verdicts_init(PyObject *module)
{
    failed = PyList_New(0);
    return failed ? PyModule_AddObjectRef(module, "failed", failed) : -1;
}

/* The verdict is claimed before any Python code can run, so that no other thread reports it too. */
PyObject *verdict_take(Verdict *verdict, const Subject *subject)
{
    if (!verdict_has_failed(verdict))
        Py_RETURN_NONE;
    Verdict taken = *verdict;
    __atomic_store_n(&verdict->failed, 0, __ATOMIC_RELEASE);
    if (!subject->spec)
        Py_RETURN_NONE;
    return bad_value_new(subject, &taken.tally, taken.first_key);
}

int verdict_report(Verdict *verdict, const Subject *subject)
{
    if (!verdict_has_failed(verdict))
        return 0;
    /* A garbage collection could switch to a thread that finds the failure in neither place, and
     * lets its optimizer step. */
    int was_enabled = PyGC_Disable();
    PyObject *bad_value = verdict_take(verdict, subject);
    int result = bad_value ? 0 : -1;
    if (bad_value && bad_value != Py_None)
        result = PyList_Append(failed, bad_value);
    Py_XDECREF(bad_value);
    if (was_enabled)
        PyGC_Enable();
    return result;
}

bool verdicts_have_failures(void)
{
    return PyList_GET_SIZE(failed) > 0;
}

DeviceSet verdicts_exposed_devices(void)
{
    DeviceSet devices = 0;
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(failed); i++) {
        int device = bad_value_exposed_device(PyList_GET_ITEM(failed, i));
        devices |= device == ON_HOST ? 0 : device_bit(device);
    }
    return devices;
}
