#include "exit_status.h"

#include <unistd.h>

/* A forked child inherits this and the exit handler, but not the failure. */
static pid_t failing_process;

/* Runs after Python has finished its own handlers and closed its files. */
static void replace_success(int status, void *Py_UNUSED(unused))
{
    if ((unsigned char)status != 0 || getpid() != failing_process)
        return;
    (void)fflush(NULL);
    _exit(EXIT_FAILURE);
}

/* fail_at_exit(): an exit status of 0 becomes 1. Any other is kept. */
static PyObject *fail_at_exit(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    if (!failing_process && on_exit(replace_success, NULL) != 0)
        return PyErr_NoMemory();
    failing_process = getpid();
    Py_RETURN_NONE;
}

static PyObject *fails_at_exit(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    return PyBool_FromLong(getpid() == failing_process);
}

PyMethodDef exit_status_methods[] = {
    {"fail_at_exit", fail_at_exit, METH_NOARGS, NULL},
    {"fails_at_exit", fails_at_exit, METH_NOARGS, NULL},
    {0},
};
