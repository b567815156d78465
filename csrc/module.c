#include "arrays/array.h"
#include "arrays/download.h"
#include "arrays/sketch.h"
#include "checks/batch_log.h"
#include "checks/check.h"
#include "checks/simd.h"
#include "checks/slots.h"
#include "gpu/queries.h"
#include "guards/guard.h"
#include "guards/kernel.h"
#include "os/system.h"
#include "python/builtins.h"
#include "python/exit_status.h"
#include "python/heap.h"
#include "recorder/graph_operands.h"
#include "recorder/recorder.h"
#include "reports/monitor.h"
#include "reports/signals.h"
#include "trace/trace.h"

/* Every fork passes through these three. A library's constructor can launch while a scan waits for
 * it, so the recorder's locks are taken before those that a launch needs. */
static void before_fork(void)
{
    recorder_before_fork();
    stacks_before_fork();
}

static void after_fork_in_parent(void)
{
    stacks_after_fork();
    recorder_after_fork(false);
}

static void after_fork_in_child(void)
{
    stacks_after_fork();
    recorder_after_fork(true);
    driver_after_fork();
    device_after_fork();
    slots_after_fork();
    signals_after_fork();
    monitor_after_fork();
    trace_after_fork();
}

static int add_functions(PyObject *module)
{
    PyMethodDef *tables[] = {
        check_methods,   download_methods, queries_methods,  simd_methods,    stacks_methods,
        array_methods,   slots_methods,    recorder_methods, signals_methods, exit_status_methods,
        monitor_methods, builtins_methods, heap_methods,     sketch_methods,  guard_methods};
    for (size_t i = 0; i < sizeof tables / sizeof(PyMethodDef *); i++) {
        if (PyModule_AddFunctions(module, tables[i]) < 0)
            return -1;
    }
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
    if (!system_on_fork(before_fork, after_fork_in_parent, after_fork_in_child))
        return PyErr_NoMemory();
    simd_init();
    PyObject *module = PyModule_Create(&definition);
    if (module &&
        (add_functions(module) < 0 || errors_init(module) < 0 || stacks_init(module) < 0 ||
         queries_init(module) < 0 || array_init(module) < 0 || sketch_init(module) < 0 ||
         recorder_init(module) < 0 || graph_operands_init(module) < 0 || check_init(module) < 0 ||
         batch_log_init(module) < 0 || guard_kernel_init(module) < 0 || trace_init(module) < 0))
        Py_CLEAR(module);
    return module;
}
