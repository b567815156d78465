"""PyTorch's own sample inputs, for every op whose forward or backward reaches a guard.

To look for ops that are missing, which takes minutes:
python tests/sim/run.py -m tests.support.opinfo
"""

import contextlib
import functools
import sys
import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from . import SIMULATED

NAMES = """
    __getitem__ _segment_reduce _unsafe_masked_index _unsafe_masked_index_put_accumulate as_strided
    as_strided_copy bernoulli combinations cummax cummin cumprod gather index_add index_copy
    index_fill index_put index_reduce index_select isin kthvalue linalg.lu_factor
    linalg.lu_factor_ex linalg.lu_solve lu lu_unpack masked.median masked_scatter masked_select max
    median min mode msort multinomial nanmedian nanquantile nn.functional.binary_cross_entropy
    nn.functional.cross_entropy nn.functional.ctc_loss nn.functional.embedding
    nn.functional.embedding_bag nn.functional.fractional_max_pool2d
    nn.functional.fractional_max_pool3d nn.functional.linear_cross_entropy
    nn.functional.max_unpool1d nn.functional.max_unpool2d nn.functional.max_unpool3d
    nn.functional.multi_margin_loss nn.functional.multilabel_margin_loss nn.functional.nll_loss
    nn.functional.one_hot normal put quantile repeat_interleave scatter scatter_add scatter_reduce
    sort stft take take_along_dim to_sparse topk trace
""".split()  # noqa: SIM905
# The simulator has no cuSPARSE.
NAMES += [] if SIMULATED else ["sparse.sampled_addmm"]


def entries():
    from torch.testing._internal.common_methods_invocations import op_db

    return op_db


def samples_of(entry):
    dtype = torch.float32 if entry.supports_dtype(torch.float32, "cuda") else torch.int64
    needs_grad = entry.supports_autograd and dtype.is_floating_point
    return list(entry.sample_inputs("cuda", dtype, requires_grad=needs_grad))


def outputs(entry, sample):
    """The results of forward and backward."""

    def fresh(x):
        if x.layout != torch.strided or 0 in x.stride() or "as_strided" in entry.name:
            return x.detach().requires_grad_(x.requires_grad)
        return x.detach().clone().requires_grad_(x.requires_grad)

    torch.manual_seed(0)
    args, kwargs = tree_map_only(torch.Tensor, fresh, ((sample.input, *sample.args), sample.kwargs))
    results = [y for y in tree_leaves(entry.op(*args, **kwargs)) if isinstance(y, torch.Tensor)]
    leaves = [x for x in tree_leaves((args, kwargs)) if getattr(x, "requires_grad", False)]
    if leaves and (ends := [y for y in results if y.requires_grad]):
        gradients = torch.autograd.grad(
            ends[0], leaves, torch.ones_like(ends[0]), allow_unused=True
        )
        results += [each for each in gradients if each is not None]
    return results


def _names_that_reach_a_guard():
    from cudadbg._guards.table import GUARDS

    def note(beneath, *args, **kwargs):
        calls.append(beneath)
        return beneath(*args, **kwargs)

    warnings.simplefilter("ignore")
    library, calls, reached = torch.library.Library("aten", "IMPL"), [], set()
    for guard in GUARDS:
        for overload in guard.overloads.split():
            beneath = torch.library.get_kernel(f"aten::{overload}", guard.key).call_boxed
            library.m.impl(overload, guard.key, functools.partial(note, beneath), True)
    for entry in entries():
        samples = []
        with contextlib.suppress(Exception):  # some are not for CUDA, or for the simulator
            samples = samples_of(entry)
        calls.clear()  # making the samples is no part of the op
        for sample in samples:
            with contextlib.suppress(Exception):
                outputs(entry, sample)
            if calls:
                reached.add(entry.name)
                break
    return reached


if __name__ == "__main__":
    found = _names_that_reach_a_guard()
    print(len(found), "ops reach a guard.")
    if missing := sorted(found - set(NAMES)):
        sys.exit(f"Missing from NAMES: {' '.join(missing)}")
