"""A guard goes by the real operands, and never by what the calling code looks like."""

import contextlib
import ctypes
import io
import os
import threading
import traceback
import types
import warnings

import pytest

import cudadbg
from support import versions

torch = pytest.importorskip("torch")

from cudadbg._guards import demands  # noqa: E402
from support.guard_cases import F, ramp, start_training, t, without_arithmetic  # noqa: E402

pytestmark = [pytest.mark.gpu, pytest.mark.child, pytest.mark.sanitized, versions.needs_guards]
either_way = pytest.mark.parametrize("defer", [False, True])


def failure(call, *args):
    with pytest.raises(cudadbg.CheckError) as caught:
        call(*args)
        cudadbg.flush()
    return caught.value


def writers_of(out, ids):
    """Each writes into memory that the program can see, however much it looks like one_hot."""
    config = types.SimpleNamespace(one_hot=True)

    def mentions_one_hot():
        return config.one_hot and torch.scatter(out + 1, -1, ids, 1.0, out=out)

    class Writes(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            out.index_fill_(1, ids[:, 0], 1)
            return gradient

    class Keeps(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("kept", out)

        def forward(self, index):
            return self.kept.scatter_(-1, index, 7)

    def assigns_through_a_view():
        out[0, ids[:, 0]] = 1

    one_hot = torch.jit.trace(Keeps(), ids * 0, check_trace=False)
    return [
        mentions_one_hot,
        lambda: config.one_hot and out.scatter_(-1, ids, 1),
        lambda: out.view(2, 4).scatter_(-1, ids, 1),
        lambda: out.data.scatter_(-1, ids, 1),
        assigns_through_a_view,
        lambda: one_hot(ids),
        lambda: Writes.apply(ramp(1).requires_grad_()).backward(),
    ]


def test_a_substitute_never_writes_into_a_tensor_of_the_programs():
    warnings.simplefilter("ignore")
    out, ids = torch.full((2, 4), 7.0).cuda(), t([[0], [4]])
    writers = writers_of(out, ids)
    start_training()
    cudadbg.watch(defer=True)
    for write in writers:
        with pytest.raises((cudadbg.CheckError, RuntimeError), match=r"index\[1(, 0)?\] = 4"):
            write()
        assert out.tolist() == [[7] * 4] * 2


@pytest.mark.parametrize("beneath", ["the simulator's kernel", "PyTorch's kernel"])
def test_an_op_that_writes_only_a_tensor_of_pytorchs_own_need_not_wait(beneath):
    x, ids = ramp(2, 4).requires_grad_(), t([[0], [4]])
    if beneath == "PyTorch's kernel":
        without_arithmetic()
    start_training()
    cudadbg.watch(defer=True)
    encode = F.one_hot
    encode(ids, 4)
    error = failure(cudadbg.flush)
    assert (error.op, error.index, error.shape) == ("one_hot", (1, 0), (2, 1))
    x.gather(1, ids).sum().backward()
    assert failure(cudadbg.flush).op == "gather"
    with pytest.raises(cudadbg.CheckError):
        x.detach().scatter_(-1, ids, 1)


@either_way
def test_an_op_is_not_blamed_on_another_that_its_function_mentions(defer):
    logits, top = torch.zeros(3, 4).cuda(), t([[0, 1], [2, 3], [1, 4]])

    def router(chosen):
        return torch.zeros_like(logits).scatter_(-1, chosen, 1.0), F.one_hot

    def flat():
        return logits[0].gather(0, top.view(-1)), torch.take_along_dim

    start_training()
    cudadbg.watch(defer=defer)
    errors = failure(router, top), failure(router, top[:, 1:]), failure(flat)
    assert [(error.op, error.index, error.shape) for error in errors] == [
        ("scatter", (2, 1), (3, 2)),
        ("scatter", (2, 0), (3, 1)),
        ("gather", (5,), (6,)),
    ]


class Packed(torch.Tensor):
    """Has a shape of its own, as a quantised weight does."""

    shape = property(lambda self: self.logical)

    def size(self, dim=None):
        return self.logical if dim is None else self.logical[dim]

    def numel(self):
        return self.logical.numel()


@either_way
def test_sizes_are_the_real_tensors(defer):
    def packed(rows, logical):
        x = ramp(rows, 2).as_subclass(Packed)
        x.logical = torch.Size((logical, 2))
        return x

    lookups = [
        lambda x, ids: x[ids],
        lambda x, ids: x.index_select(0, ids),
        lambda x, ids: x.take(t([2 * ids.item()])),
        lambda x, ids: torch.embedding(x, ids),
        lambda x, ids: torch.embedding_bag(x, ids, t([0]))[0],
    ]
    large, small = packed(16, 4), packed(4, 8)
    without_arithmetic()
    start_training()
    cudadbg.watch(defer=defer)
    for lookup in lookups:
        lookup(large, t([9]))
        cudadbg.flush()
        assert failure(lookup, small, t([6])).max in (3, 7)


@pytest.mark.parametrize("op", ["index", "index_put", "bernoulli", "ctc_loss"])
def test_a_host_operand_is_read_once_the_stream_has_filled_it(op):
    x, log_probs = torch.ones(3, 4).cuda(), ramp(5, 1, 4).log_softmax(2)
    call, good, bad = {
        "index": (lambda i: x[i], [1, 2], [1, 30]),
        "index_put": (lambda i: x.index_put((i,), x[0, 0]), [1, 2], [1, 30]),
        "bernoulli": (lambda p: x[0, :2].bernoulli_(p), [0.5, 1.0], [0.5, 30.0]),
        "ctc_loss": (lambda y: F.ctc_loss(log_probs, y, [5], [2]), [1, 2], [1, 30]),
    }[op]
    dtype = torch.int32 if op == "ctc_loss" else None
    good, bad = t(good, dtype), t(bad, dtype)

    def filling(old, new):
        pinned = old.cpu().pin_memory()
        torch.cuda._sleep(20_000_000)
        return pinned.copy_(new, non_blocking=True)

    without_arithmetic()
    cudadbg.watch()
    call(filling(bad, good))
    assert failure(call, filling(good, bad)).value == 30


@either_way
@pytest.mark.parametrize("lookup", [F.embedding, F.embedding_bag])
def test_max_norm_rescales_nothing_before_a_negative_id_is_refused(lookup, defer):
    weight = torch.ones(3, 4).cuda()
    start_training()
    cudadbg.watch(defer=defer)
    assert failure(lambda: lookup(t([[0, -1]]), weight, max_norm=1.0)).value == -1
    assert weight.tolist() == [[1] * 4] * 3


def test_autograd_still_notices_what_it_would_of_a_substituted_operand():
    def errors():
        weight = ramp(4, 2).requires_grad_()
        for lookup in (F.embedding, F.embedding_bag):
            ids = t([[1, 2]])
            y = lookup(ids, weight).sum()
            ids.zero_()
            with pytest.raises(RuntimeError, match="modified by an inplace operation") as caught:
                y.backward()
            yield str(caught.value)
        with torch.inference_mode():
            ids = t([1])
        with pytest.raises(RuntimeError, match="Inference tensors cannot be saved"):
            F.embedding(ids, weight)

    unguarded = list(errors())
    start_training()
    cudadbg.watch(defer=True)
    assert list(errors()) == unguarded


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad, "no optimizer"])
def test_in_inference_the_bad_request_gets_the_error(mode):
    table = torch.nn.Embedding(100, 1).cuda()
    if mode == "no optimizer":
        mode = contextlib.nullcontext
    else:
        start_training()
    cudadbg.watch(defer=True)

    def status(ids):
        try:
            with mode():
                table(t(ids)).tolist()
        except cudadbg.CheckError:
            return 400
        return 200

    assert [status(ids) for ids in ([1], [500], [2])] == [200, 400, 200]


def test_no_frame_of_cudadbgs_is_in_a_traceback():
    calls = [
        lambda: ramp(3).take(t([3])),
        lambda: t([0.0]).multinomial(1),
        lambda: ramp(3).gather(0, t([[3]])),
        lambda: cudadbg.check_targets(t([3]), 3),
        lambda: cudadbg.check_indices([3], 3),
        lambda: cudadbg.check_range(t([3]), 0, 1),
        lambda: cudadbg.check_finite(t([torch.nan])),
        lambda: cudadbg.safe_targets([3], 3),
        lambda: cudadbg.safe_indices([3], 3),
        lambda: (cudadbg.safe_indices(t([3]), 3), cudadbg.flush()),
    ]
    cudadbg.watch()
    for call in calls:
        with pytest.raises((cudadbg.CheckError, RuntimeError)) as caught:
            call()
        assert {frame.filename for frame in traceback.extract_tb(caught.tb)} == {__file__}


def break_the_rules_in_python():
    def plain(value):
        raise AttributeError("a slip")

    demands._plain = plain


def test_a_bug_in_a_rule_is_announced_once_and_is_fatal_under_test():
    chances = t([0.0, 1.0])
    cudadbg.watch()
    break_the_rules_in_python()
    with pytest.raises(AssertionError, match="the guard of multinomial failed with AttributeError"):
        chances.multinomial(1)
    del os.environ["CUDADBG_BUGS_ARE_FATAL"]
    with contextlib.redirect_stderr(io.StringIO()) as said:
        with pytest.raises(RuntimeError, match="n_sample"):  # the op's own, which excuses the rule
            chances.multinomial(0)
        assert not said.getvalue()
        assert [chances.multinomial(1).item() for _ in range(2)] == [1, 1]
    assert said.getvalue().count("the guard of multinomial failed") == 1


def test_an_exception_that_is_thrown_into_a_rule_is_the_programs():
    real = demands._plain

    def throw_once(value):
        demands._plain = real
        ctypes.pythonapi.PyThreadState_SetAsyncExc(
            ctypes.c_ulong(threading.get_ident()), ctypes.py_object(RuntimeError)
        )
        return real(value)

    chances = t([0.0, 1.0])
    cudadbg.watch()
    demands._plain = throw_once
    with pytest.raises(RuntimeError, match=r"^$"):
        chances.multinomial(1)


def test_the_bags_op_itself_takes_ids_of_two_dimensions():
    weight, ids, offsets = ramp(4, 2), t([[0, 1], [99, 2]]), t([0, 2])
    without_arithmetic()
    cudadbg.watch()
    assert failure(torch.embedding_bag, weight, ids, offsets).index == (1, 0)
