#include "exit_status.h"

#include <unistd.h>

/* Runs after Python has finished its own handlers and closed its files. */
static void replace_success(int status, void *failing_process)
{
    /* A forked child inherits this handler, but not the failure. */
    if ((unsigned char)status != 0 || getpid() != *(const pid_t *)failing_process)
        return;
    (void)fflush(NULL);
    _exit(EXIT_FAILURE);
}

/* fail_at_exit(): an exit status of 0 becomes 1. Any other is kept. */
static PyObject *fail_at_exit(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    static pid_t failing_process;
    if (!failing_process && on_exit(replace_success, &failing_process) != 0)
        return PyErr_NoMemory();
    failing_process = getpid();
    Py_RETURN_NONE;
}

PyMethodDef exit_status_methods[] = {
    {"fail_at_exit", fail_at_exit, METH_NOARGS, NULL},
    {0},
};
