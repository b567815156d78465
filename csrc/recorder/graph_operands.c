#include "graph_operands.h"
#include "captured.h"
#include "gpu/pointers.h"
#include "graphs.h"
#include "python/records.h"
#include "snapshot.h"

static PyTypeObject *operands_type;

/* It takes over the reference, which may be NULL after a failure. */
static int append_new(PyObject *list, PyObject *item)
{
    int result = item ? PyList_Append(list, item) : -1;
    Py_XDECREF(item);
    return result;
}

static PyObject *operands_to_python(const CapturedLaunch *launch, PyObject *converted)
{
    const Addresses *addresses = launch->addresses;
    PyObject *items = PyList_New(0);
    for (size_t i = 0; items && addresses && i < addresses->count; i++) {
        const Address *each = &addresses->items[i];
        if (append_new(items, Py_BuildValue("KKO", each->address, each->allocation,
                                            each->is_sure ? Py_True : Py_False)) < 0)
            Py_CLEAR(items);
    }
    PyObject *recorded = items ? launch_to_python(&launch->entry, converted) : NULL;
    PyObject *result = NULL;
    if (recorded)
        result = record_new(operands_type, "OOK", recorded, items,
                            addresses ? addresses->free_count : 0);
    Py_XDECREF(items);
    Py_XDECREF(recorded);
    return result;
}

/* graph_operands(serial) -> a CapturedOperands for each launch, or none if they may have changed.
 */
static PyObject *graph_operands(PyObject *Py_UNUSED(module), PyObject *args)
{
    unsigned serial = 0;
    if (!PyArg_ParseTuple(args, "I", &serial))
        return NULL;
    const Lane *lanes = NULL;
    Py_BEGIN_ALLOW_THREADS
    graphs_lock();
    graphs_keep(true);
    const GraphRecord *record = graphs_with_serial(serial);
    /* The launches of a capture that is over stay where they are. */
    lanes = record && !record->capture_id && !record->was_edited ? record->lanes : NULL;
    graphs_unlock();
    Py_END_ALLOW_THREADS
    PyObject *converted = PyDict_New();
    PyObject *launches = converted ? PyList_New(0) : NULL;
    for (const Lane *lane = lanes; lane; lane = lane->next) {
        for (size_t i = 0; launches && i < lane->count; i++) {
            if (append_new(launches, operands_to_python(&lane->launches[i], converted)) < 0)
                Py_CLEAR(launches);
        }
    }
    graphs_keep(false);
    Py_XDECREF(converted);
    return launches;
}

/* freed_allocations() -> (number, start) for each of the newest frees, in order. */
static PyObject *freed_allocations(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    u64 end = pointers_free_count();
    PyObject *frees = PyList_New(0);
    for (u64 number = end < FREES_KEPT ? 0 : end - FREES_KEPT; frees && number < end; number++) {
        CUdeviceptr start = pointers_freed(number);
        if (start && append_new(frees, Py_BuildValue("KK", number, start)) < 0)
            Py_CLEAR(frees);
    }
    return frees;
}

/* take_last_capture() -> (serial, launches) of the capture that this thread has just ended. */
static PyObject *take_last_capture(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    ClosedCapture capture = captured_take_last();
    return Py_BuildValue("IK", capture.serial, capture.launch_count);
}

int graph_operands_init(PyObject *module)
{
    static PyMethodDef methods[] = {
        {"freed_allocations", freed_allocations, METH_NOARGS, NULL},
        {"graph_operands", graph_operands, METH_VARARGS, NULL},
        {"take_last_capture", take_last_capture, METH_NOARGS, NULL},
        {0},
    };
    operands_type = RECORD_TYPE(module, "CapturedOperands", "launch", "addresses", "free_count");
    return operands_type ? PyModule_AddFunctions(module, methods) : -1;
}
