/* Checking one operand, and deciding whether the op waits for the verdict. */
#ifndef CUDADBG_OPERANDS_H
#define CUDADBG_OPERANDS_H

#include "call.h"

int operands_init(PyObject *module);

/* Gives what core.check would, and sets `*spec`, NULL until then, if a check was made. If the op is
 * to run on a safe copy, that goes into the call's replacements. `may_defer` is watch()'s setting.
 */
PyObject *operand_check(Call *call, const Demand *demand, bool may_defer, PyObject **spec);

#endif
