/* The ops that have run, in a queue until their surveys are done. Python sees only those that met a
 * NaN or an infinity, or wrote where one was. Only what says so needs the GIL. */
#ifndef CUDADBG_OPS_H
#define CUDADBG_OPS_H

#include "sites.h"

enum { NAME_BYTES = 96 };

typedef struct Op {
    Operands before, after;
    Site site;
    Site forward;         /* of the node of backward that it ran for */
    bool is_in_backward;  /* `node` is then that node's name */
    bool is_from_python;  /* in backward: a hook, a custom Function or a checkpoint called it */
    bool is_scaled;       /* a GradScaler had scaled a loss, and was not yet updated */
    bool is_note;         /* it has no operands, and only shows Python a point in time */
    unsigned long thread; /* as threading.get_ident() gives it */
    u64 checks_made;
    char name[NAME_BYTES], node[NAME_BYTES];
    struct Op *next;
} Op;

int ops_init(PyObject *module);

/* Gives an op with no operands, or NULL if memory is short. */
Op *op_new(void);
void op_free(Op *op);

/* Takes the op over. */
void ops_add(Op *op);

/* Drops the finished ops that Python need not see. Returns whether one that it must see is next. */
bool ops_have_news(void);

/* Whether Python is reading every op, as it does while it waits for a NaN to be removed. */
bool ops_are_all_wanted(void);

/* These are _core.next_traced_op and _core.trace_storage. */
PyObject *ops_next(PyObject *module, PyObject *wants_all);
PyObject *ops_trace_storage(PyObject *module, PyObject *args);
PyObject *ops_stack(PyObject *module, PyObject *capsule);

void ops_after_fork(void);

#endif
