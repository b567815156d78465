/* One tensor or number that an op was given or gave back. It holds no reference. */
#ifndef CUDADBG_OPERAND_H
#define CUDADBG_OPERAND_H

#include "arrays/view.h"
#include "kernels/survey.h"

enum { OPERAND_MAX_RANK = 8 };

typedef enum {
    OPERAND_ON_GPU,
    OPERAND_ON_HOST,
    OPERAND_NUMBER, /* also a host tensor with no axes */
    OPERAND_OTHER,  /* sparse, quantised and the like: nothing is known of it */
} OperandKind;

typedef struct Operand {
    OperandKind kind;
    int place; /* among the op's arguments; result n has -1 - n */
    int item;  /* in a list, or -1 */
    double number;
    const void *tensor; /* an address to compare */
    const Dtype *dtype;
    int device, rank;
    u64 storage, data; /* addresses; 0 if there are no elements to read */
    i64 shape[OPERAND_MAX_RANK], strides[OPERAND_MAX_RANK];

    /* The rest belongs to surveys.c. */
    enum { UNSURVEYED, RESERVED, LAUNCHED, SURVEYED } stage;
    Census census;
    u64 repeats; /* how many broadcast elements each counted one stands for */
    u64 next_place, end_place;
    CUstream stream;
    struct Operand *next;
} Operand;

typedef struct {
    Operand *items;
    int count, room;
    bool is_incomplete; /* memory was short */
} Operands;

static inline bool operand_is_waiting(const Operand *operand)
{
    return operand->stage == RESERVED || operand->stage == LAUNCHED;
}

static inline bool operand_is_non_finite(const Operand *operand)
{
    return operand->stage == SURVEYED && operand->census.peaks[CENSUS_FIRST];
}

#endif
