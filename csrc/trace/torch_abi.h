/* The only part that knows PyTorch's C++ objects. It uses exported functions where there are any,
 * and finds the other fields by running one op on known values. Only abi_set_up needs the GIL. */
#ifndef CUDADBG_TORCH_ABI_H
#define CUDADBG_TORCH_ABI_H

#include "operand.h"

typedef struct Record Record; /* at::RecordFunction: one call of an op, or one node of backward */

/* c10::IValue */
typedef struct {
    union {
        const void *pointer;
        double number;
    };
    uint32_t tag;
} Value;

typedef struct {
    const Value *items;
    size_t count;
} Values;

typedef struct {
    u64 thread; /* in PyTorch's own count */
    u64 number;
} NodeId;

typedef struct {
    void (*op_starts)(const Record *record);
    void (*op_ends)(const Record *record);
    void (*node_starts)(NodeId node);
} Observer;

/* Takes the arguments of _core.set_up_trace. Gives None, or what did not work, as text. */
PyObject *abi_set_up(PyObject *module, PyObject *args);

/* Has PyTorch call these from every thread, with or without the GIL. NULL stops that, but an op
 * that has started still ends. Returns whether abi_set_up has succeeded. */
bool abi_observe(const Observer *observer);

const char *record_name(const Record *record);
/* NULL if it is no op of the dispatcher's, but a custom Function or another named span. */
const char *record_overload(const Record *record);
/* Only while the op is starting. */
Values record_arguments(const Record *record);
/* Only while it is ending. Returns false if it threw. */
bool record_results(const Record *record, Values *results);

/* The node that this thread's autograd will make next. */
NodeId abi_next_node(void);

/* The kinds of tensor among some values. A wrapper only stands for others, as the tensors of
 * subclasses and of vmap do. */
enum { HOLDS_GPU = 1, HOLDS_WRAPPER = 2 };
typedef unsigned Holding;
Holding values_holding(Values values);

/* Adds the tensors and floats of one argument or result. */
void operands_add_value(Operands *operands, const Value *value, int place);
/* The same for a c10::TensorImpl. */
void operands_add_tensor(Operands *operands, const void *tensor, int place, int item);
/* Adds the others from `first` on, which must not have been surveyed yet. */
void operands_copy_from(Operands *operands, const Operands *others, int first);

bool abi_current_stream(int device, CUstream *stream);

#endif
