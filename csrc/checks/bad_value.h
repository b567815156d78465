/* The facts of a failed check, as Python receives them. */
#ifndef CUDADBG_BAD_VALUE_H
#define CUDADBG_BAD_VALUE_H

#include "arrays/view.h"
#include "python/stacks.h"
#include "spec.h"

/* What is known of a check before its verdict. It holds no tensor and no frame. */
typedef struct {
    CheckSpec *spec;
    PyObject *shape;
    Stack *stack;
    Stack *forward; /* of the autograd node that was running, or NULL */
    const Dtype *dtype;
    int device;
    u64 repeats;          /* how many broadcast elements each scanned one stands for */
    u64 order;            /* counts checks in the order they were made */
    unsigned long thread; /* 0 in a graph, which any thread may replay */
    PyObject *graph;      /* borrowed: the notes on the graph that holds it, or NULL */
    bool replaced;        /* a safe copy was written */
} Subject;

int bad_value_init(PyObject *module);

/* Describes the check that the calling line makes. */
int subject_fill(Subject *subject, CheckSpec *spec, const View *view, const Layout *layout);
u64 subject_latest_order(void);
void subject_clear(Subject *subject);

/* A _core.BadValue. */
PyObject *bad_value_new(const Subject *subject, const Tally *tally, i64 first_key);

/* The GPU whose kernels may meet a BadValue, or ON_HOST if a safe copy took its place. */
int bad_value_exposed_device(PyObject *bad_value);

#endif
