#include "checks/check.h"
#include "arrays/download.h"
#include "python/exit_status.h"
#include "reports/signals.h"
#include "gpu/queries.h"
#include "arrays/from_dlpack.h"
#include "recorder/recorder.h"
#include "checks/simd.h"
#include "os/system.h"
#include "arrays/array.h"
#include "checks/slots.h"

static void after_fork(void)
{
    driver_after_fork();
    device_after_fork();
    slots_after_fork();
    recorder_after_fork();
    signals_after_fork();
}

static int add_functions(PyObject *module)
{
    PyMethodDef *tables[] = {check_methods,   download_methods,   queries_methods, simd_methods,
                             stacks_methods,  array_methods,      slots_methods,   recorder_methods,
                             signals_methods, exit_status_methods};
    for (size_t i = 0; i < sizeof tables / sizeof(PyMethodDef *); i++) {
        if (PyModule_AddFunctions(module, tables[i]) < 0)
            return -1;
    }
    return 0;
}

static int add_constants(PyObject *module)
{
    if (PyModule_AddIntMacro(module, KIND_BOOL) < 0 ||
        PyModule_AddIntMacro(module, KIND_SIGNED) < 0 ||
        PyModule_AddIntMacro(module, KIND_UNSIGNED) < 0 ||
        PyModule_AddIntMacro(module, KIND_FLOAT) < 0 || PyModule_AddIntMacro(module, ON_HOST) < 0 ||
        PyModule_AddIntMacro(module, QUEUED) < 0 || PyModule_AddIntMacro(module, CAPTURED) < 0)
        return -1;
    return 0;
}

static PyObject *ptx(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    return Py_BuildValue("(ss)", kernels_ptx, small_kernels_ptx);
}

PyMODINIT_FUNC PyInit__core(void)
{
    /* The state is the process's, as the GPU's is, so there is one module for one interpreter. */
    static PyMethodDef methods[] = {{"ptx", ptx, METH_NOARGS, NULL}, {0}};
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "cudadbg._core", .m_size = -1,
                                     .m_methods = methods};
    if (!system_on_fork(NULL, NULL, after_fork))
        return PyErr_NoMemory();
    simd_init();
    PyObject *module = PyModule_Create(&definition);
    if (module &&
        (add_functions(module) < 0 || add_constants(module) < 0 || errors_init(module) < 0 ||
         stacks_init() < 0 || from_dlpack_init() < 0 || array_init(module) < 0 ||
         bad_value_init(module) < 0 || slots_init(module) < 0 || recorder_init(module) < 0))
        Py_CLEAR(module);
    return module;
}
