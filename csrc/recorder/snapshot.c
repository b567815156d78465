#include "snapshot.h"
#include "attribution.h"
#include "gpu/queries.h"
#include "graphs.h"
#include "python/records.h"
#include "unseen.h"

static PyTypeObject *attribution_type, *launch_type, *graph_window_type;

/* Converts a stack, and returns a borrowed reference. Thousands of entries share a few stacks, so
 * `converted` keeps each. */
static PyObject *shared_stack(PyObject *converted, const Stack *stack)
{
    PyObject *key = PyLong_FromUnsignedLongLong((uintptr_t)stack);
    PyObject *frames = key ? PyDict_GetItemWithError(converted, key) : NULL;
    if (!frames && !PyErr_Occurred()) {
        PyObject *made = stack_to_python(stack);
        frames = made ? PyDict_SetDefault(converted, key, made) : NULL;
        Py_XDECREF(made);
    }
    Py_XDECREF(key);
    return frames;
}

static PyObject *strays_to_python(void *first)
{
    const Stray *strays = first;
    int count = 0;
    while (count < MOST_STRAYS && strays[count].argument)
        count++;
    PyObject *pairs = PyTuple_New(count);
    for (int i = 0; pairs && i < count; i++) {
        PyObject *pair = Py_BuildValue("Bi", strays[i].argument, (int)strays[i].device);
        if (pair)
            PyTuple_SET_ITEM(pairs, i, pair);
        else
            Py_CLEAR(pairs);
    }
    return pairs;
}

PyObject *launch_to_python(const Entry *entry, PyObject *converted)
{
    if (!entry)
        Py_RETURN_NONE;
    PyObject *stack = shared_stack(converted, entry->stack);
    PyObject *first = stack ? shared_stack(converted, entry->backward[0]) : NULL;
    PyObject *second = first ? shared_stack(converted, entry->backward[1]) : NULL;
    PyObject *forward = second ? shared_stack(converted, entry->forward) : NULL;
    /* A whole slice is the tuple itself, so it stays shared. */
    forward = forward ? PyTuple_GetSlice(forward, 0, entry_forward_depth(entry)) : NULL;
    PyObject *name = forward ? PyUnicode_FromFormat("%s", entry->name ?: "") : NULL;
    if (!name) {
        Py_XDECREF(forward);
        return NULL;
    }
    return record_new(launch_type, "NiOOOOONKIO&", name,
                      entry->markers ? markers_index(entry->markers) : -1,
                      entry->flags & LAUNCH_IS_KERNEL ? Py_True : Py_False,
                      entry->flags & LAUNCH_IN_BACKWARD ? Py_True : Py_False, stack, first, second,
                      forward, entry->number, entry->graph, strays_to_python, entry->strays);
}

static PyObject *list_to_python(const EntryList *list, PyObject *converted)
{
    PyObject *launches = PyTuple_New(list->count);
    for (int i = 0; launches && i < list->count; i++) {
        PyObject *launch = launch_to_python(list->items[i], converted);
        if (launch)
            PyTuple_SET_ITEM(launches, i, launch);
        else
            Py_CLEAR(launches);
    }
    return launches;
}

static PyObject *graph_window_to_python(const GraphWindow *window, PyObject *converted)
{
    if (!window->is_in_graph)
        Py_RETURN_NONE;
    PyObject *suspects = list_to_python(&window->suspects, converted);
    PyObject *nearby = suspects ? list_to_python(&window->nearby, converted) : NULL;
    PyObject *result = NULL;
    if (nearby)
        result = record_new(
            graph_window_type, "OOnOOOO", suspects, nearby, (Py_ssize_t)window->launch_count,
            window->can_be_narrowed ? Py_True : Py_False, window->has_gaps ? Py_True : Py_False,
            window->has_unusable_markers ? Py_True : Py_False,
            window->has_unseen_replay ? Py_True : Py_False);
    Py_XDECREF(suspects);
    Py_XDECREF(nearby);
    return result;
}

static PyObject *attribution_to_python(const Attribution *attribution)
{
    const Evidence *evidence = &attribution->evidence;
    PyObject *converted = PyDict_New();
    PyObject *suspects = converted ? list_to_python(&evidence->suspects, converted) : NULL;
    PyObject *earlier = suspects ? list_to_python(&evidence->earlier, converted) : NULL;
    PyObject *elsewhere = earlier ? list_to_python(&evidence->elsewhere, converted) : NULL;
    PyObject *refused = elsewhere ? launch_to_python(evidence->first_refused, converted) : NULL;
    PyObject *graph =
        refused ? graph_window_to_python(&attribution->graph_window, converted) : NULL;
    PyObject *result = NULL;
    if (graph)
        result =
            record_new(attribution_type, "iO&sOOOOOOOO", attribution->device, devices_to_python,
                       &attribution->other_devices, certainty_name(evidence->certainty), suspects,
                       earlier, elsewhere, refused, evidence->unmarked ? Py_True : Py_False,
                       evidence->overwritten ? Py_True : Py_False, graph,
                       attribution->has_unseen_library ? Py_True : Py_False);
    Py_XDECREF(converted);
    Py_XDECREF(suspects);
    Py_XDECREF(earlier);
    Py_XDECREF(elsewhere);
    Py_XDECREF(refused);
    Py_XDECREF(graph);
    return result;
}

PyObject *snapshot_attribute(PyObject *Py_UNUSED(module), PyObject *args)
{
    DeviceSet dead = 0;
    DeviceSet with_failed_check = 0;
    int noticed_on = 0;
    if (!PyArg_ParseTuple(args, "KKi", &dead, &with_failed_check, &noticed_on))
        return NULL;
    if (!dead)
        return PyErr_Format(PyExc_ValueError, "no GPU is dead");
    Attribution *attribution = malloc(sizeof *attribution);
    if (!attribution)
        return PyErr_NoMemory();
    int current = -1;
    Py_BEGIN_ALLOW_THREADS
    current = device_current();
    /* Copied out: building Python objects can run code that launches. */
    ring_copy(&attribution->log);
    unseen_search();
    Py_END_ALLOW_THREADS
    attribution->dead = dead;
    attribution->with_failed_check = with_failed_check;
    attribution->default_device = current >= 0 && dead & device_bit(current) ? current : noticed_on;
    attribution->launches_block = launches_block(); /* with the GIL, as it reads the environment */
    Py_BEGIN_ALLOW_THREADS
    graphs_lock();
    graphs_keep(true);
    attribute_fault(attribution);
    graphs_unlock();
    Py_END_ALLOW_THREADS
    PyObject *result = attribution_to_python(attribution);
    graphs_keep(false);
    ring_release_copy(&attribution->log);
    free(attribution);
    return result;
}

/* recorded_graphs() -> how many graphs have a record, once those that are gone have lost
 * theirs. */
static PyObject *recorded_graphs(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    size_t count = 0;
    Py_BEGIN_ALLOW_THREADS
    graphs_lock();
    graphs_free_ended();
    for (const GraphRecord *record = graphs_newest(); record; record = record->older)
        count++;
    graphs_unlock();
    Py_END_ALLOW_THREADS
    return PyLong_FromSize_t(count);
}

int snapshot_init(PyObject *module)
{
    static PyMethodDef methods[] = {{"recorded_graphs", recorded_graphs, METH_NOARGS, NULL}, {0}};
    if (PyModule_AddFunctions(module, methods) < 0)
        return -1;
    launch_type =
        RECORD_TYPE(module, "RecordedLaunch", "name", "stream", "is_kernel", "in_backward", "stack",
                    "backward_call", "other_backward_call", "forward", "number", "graph", "strays");
    if (!launch_type)
        return -1;
    graph_window_type =
        RECORD_TYPE(module, "GraphWindow", "suspects", "nearby", "launch_count", "can_be_narrowed",
                    "has_gaps", "has_unusable_markers", "has_unseen_replay");
    if (!graph_window_type)
        return -1;
    attribution_type = RECORD_TYPE(module, "Attribution", "device", "other_devices", "certainty",
                                   "suspects", "earlier", "elsewhere", "first_refused", "unmarked",
                                   "overwritten", "graph", "has_unseen_library");
    return attribution_type ? 0 : -1;
}
