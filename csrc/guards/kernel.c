#include "kernel.h"
#include "conditions.h"
#include "demands.h"
#include "guard.h"

#include <stddef.h>

static int read_description(GuardKernel *kernel)
{
    PyObject *rows = NULL;
    if (!PyArg_ParseTuple(kernel->description, "OUOO!O!O!OIIppp", &kernel->override, &kernel->op,
                          &kernel->keys, &PyTuple_Type, &kernel->names, &PyTuple_Type,
                          &kernel->defaults, &PyTuple_Type, &rows, &kernel->derive,
                          &kernel->tensors, &kernel->written, &kernel->is_at_autograd,
                          &kernel->substitutes_at_autograd, &kernel->reads_host))
        return -1;
    Py_ssize_t value_count = PyTuple_GET_SIZE(kernel->defaults);
    if (!links.when_idle || value_count > MOST_VALUES || PyTuple_GET_SIZE(rows) > MOST_RANGES ||
        value_count < Py_MAX(PyTuple_GET_SIZE(kernel->names), 1)) {
        PyErr_SetString(PyExc_TypeError, "the guards are not linked, or the op does not fit");
        return -1;
    }
    kernel->range_count = (int)PyTuple_GET_SIZE(rows);
    for (int i = 0; i < kernel->range_count; i++) {
        if (range_read(PyTuple_GET_ITEM(rows, i), value_count, &kernel->ranges[i]) < 0)
            return -1;
    }
    return 0;
}

/* GuardKernel(override, op, keys, names, defaults, rows, derive, tensors, written, is_at_autograd,
 * substitutes_at_autograd, reads_host). See call.h. */
static PyObject *kernel_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    GuardKernel *kernel = (GuardKernel *)type->tp_alloc(type, 0);
    if (!kernel)
        return NULL;
    kernel->vectorcall = guard_call;
    kernel->original = Py_NewRef(Py_None);
    kernel->description = Py_NewRef(args);
    if (read_description(kernel) < 0)
        Py_CLEAR(kernel);
    return (PyObject *)kernel;
}

/* It takes no part in garbage collection: PyTorch keeps a registered kernel for good. */
static void kernel_dealloc(PyObject *self)
{
    Py_DECREF(((GuardKernel *)self)->original);
    Py_DECREF(((GuardKernel *)self)->description);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *stand_on(PyObject *self, PyObject *original)
{
    Py_SETREF(((GuardKernel *)self)->original, Py_NewRef(original));
    Py_RETURN_NONE;
}

static PyTypeObject kernel_type = {
    .ob_base = PyVarObject_HEAD_INIT(NULL, 0).tp_name = "cudadbg._core.GuardKernel",
    .tp_basicsize = sizeof(GuardKernel),
    .tp_dealloc = kernel_dealloc,
    .tp_vectorcall_offset = offsetof(GuardKernel, vectorcall),
    .tp_call = PyVectorcall_Call,
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_methods = (PyMethodDef[]){{"stand_on", stand_on, METH_O, NULL}, {0}},
    .tp_new = kernel_new,
};

int guard_kernel_init(PyObject *module)
{
#define CONSTANT(name)                                                                             \
    {                                                                                              \
        #name, name                                                                                \
    }
    const struct {
        const char *name;
        int value;
    } constants[] = {CONSTANT(BOUND_BETWEEN), CONSTANT(BOUND_SIZE),    CONSTANT(BOUND_SLICES),
                     CONSTANT(BOUND_SPARSE),  CONSTANT(BOUND_PRODUCT), CONSTANT(BOUND_SUBSCRIPTS),
                     CONSTANT(CONDITION_ALL), CONSTANT(CONDITION_ANY), CONSTANT(CONDITION_NOT),
                     CONSTANT(CONDITION_IS),  CONSTANT(NOWHERE)};
    for (size_t i = 0; i < sizeof constants / sizeof *constants; i++) {
        if (PyModule_AddIntConstant(module, constants[i].name, constants[i].value) < 0)
            return -1;
    }
    return guard_init(module) < 0 ? -1 : PyModule_AddType(module, &kernel_type);
}
