"""A guard raises where CUDA would fail, and nowhere else."""

import itertools
import warnings

import pytest

import cudadbg
from support import versions

torch = pytest.importorskip("torch")

from support.guard_cases import F, aten, ramp, t  # noqa: E402

pytestmark = [pytest.mark.child, versions.needs_guards]


def along(method, *extra, like_index=False, **options):
    def call(x, index):
        source = x.new_ones(x.size(0), len(index))
        index = index.expand(source.shape) if like_index else index
        operands = [source if each == "source" else each for each in extra]
        return getattr(x, method)(1, index, *operands, **options)

    return call


def unsafe_put(x, index, accumulate):
    return aten._unsafe_index_put(x, [None, index], x.new_ones(()), accumulate)


CALLS = {
    "index": lambda x, i: x[:, i],
    "index on the host": lambda x, i: x[:, i.cpu()],
    "index beside an empty one": lambda x, i: x[i[:0], i[:1]],
    "index beside an empty mask": lambda x, i: x[x.new_zeros(len(x), dtype=torch.bool), i[:1]],
    "index beside a mask": lambda x, i: x[x.new_ones(len(x), dtype=torch.uint8), i[:1]],
    "index_put": lambda x, i: x.t().index_put((i,), x.new_ones(())),
    "index_put of several": lambda x, i: x.t().index_put((i,), x.new_ones(len(i), len(x))),
    "index_put accumulate": lambda x, i: x.t().index_put((i,), x.new_ones(()), True),
    "unsafe index": lambda x, i: aten._unsafe_index(x, [None, i]),
    "unsafe index_put": lambda x, i: unsafe_put(x, i, False),
    "unsafe index_put accumulate": lambda x, i: unsafe_put(x, i, True),
    "index_select": along("index_select"),
    "embedding": lambda x, i: F.embedding(i, x.t()),
    "embedding_renorm": lambda x, i: torch.embedding_renorm_(x.t().contiguous(), i, 1.0, 2.0),
    "embedding_bag": lambda x, i: F.embedding_bag(i[None], x.t().contiguous()),
    "bag offsets": lambda x, i: F.embedding_bag(t([0] * 3), x.t().contiguous(), i),
    "gather": along("gather", like_index=True),
    "scatter": along("scatter", "source", like_index=True),
    "scatter value": along("scatter", 2, like_index=True),
    "scatter add": along("scatter", "source", like_index=True, reduce="add"),
    "scatter multiply": along("scatter", "source", like_index=True, reduce="multiply"),
    "scatter value add": along("scatter", 2, like_index=True, reduce="add"),
    "scatter_add": along("scatter_add", "source", like_index=True),
    **{
        f"scatter_reduce {how} {keeps}": along(
            "scatter_reduce", "source", how, like_index=True, include_self=keeps
        )
        for how in ("sum", "mean", "prod", "amin")
        for keeps in (True, False)
    },
    "index_add": along("index_add", "source"),
    "index_add alpha": along("index_add", "source", alpha=2),
    "index_add rows": lambda x, i: x.t().index_add(0, i, x.new_ones(len(i), len(x))),
    "index_reduce": along("index_reduce", "source", "prod"),
    "index_reduce alone": along("index_reduce", "source", "mean", include_self=False),
    "index_copy": along("index_copy", "source"),
    "index_fill": along("index_fill", 2),
    "take": lambda x, i: x.take(i),
    "put": lambda x, i: x.put(i, x.new_ones(len(i))),
    "take_along_dim": lambda x, i: x.take_along_dim(i[None], 1),
    "0-dim": lambda x, i: x.sum().gather(0, i[0]),
    "nll_loss": lambda x, i: F.nll_loss(x, i[:1].repeat(len(x)), ignore_index=-4),
    "multi_margin_loss": lambda x, i: F.multi_margin_loss(x, i[:1].repeat(len(x))),
    "multilabel_margin_loss": lambda x, i: F.multilabel_margin_loss(x, i[:1].repeat(x.shape)),
}


def verdict(call, *operands):
    import cudasim

    try:
        call(*operands)
        cudadbg.flush()
        torch.cuda.synchronize()
    except cudadbg.CheckError:
        torch.cuda.synchronize()
        return "bad"
    except torch.AcceleratorError:
        cudasim.revive()
        return "dies"
    except Exception as error:
        cudasim.revive()
        if "setStorage" in str(error):
            return "dies"  # indexing a size of 0 fails this way or by assert, as its storage has it
        return "dies" if isinstance(error, cudadbg.DeviceFault) else type(error).__name__
    return "fine"


@pytest.mark.simulator
@pytest.mark.parametrize("is_deterministic", [False, True])
@pytest.mark.slow
def test_a_guard_raises_exactly_where_the_kernel_would_fail(is_deterministic):
    """PyTorch's own binary picks the kernel, so this tests the guards' idea of which one runs."""
    warnings.simplefilter("ignore")
    torch.use_deterministic_algorithms(is_deterministic, warn_only=True)
    tensors = [ramp(2, 4), ramp(2, 4, dtype=torch.long), ramp(0, 4), ramp(2, 0)]
    wrong, deaths = [], 0
    for (name, call), x, value in itertools.product(CALLS.items(), tensors, (-5, -4, -1, 3, 4)):
        index = t([value, value])
        cudadbg.unwatch()
        unguarded = verdict(call, x, index)
        cudadbg.watch(record=False)
        guarded = verdict(call, x, index)
        deaths += unguarded == "dies"
        if guarded != ("bad" if unguarded == "dies" else unguarded):
            wrong.append(f"{name}, {x.dtype}{list(x.shape)}, {value}: {unguarded}, but {guarded}")
    assert not wrong, "\n".join(wrong)
    assert deaths > 100
