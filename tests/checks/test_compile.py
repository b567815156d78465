"""The checks under torch.compile. Each test has a process to itself."""

import inspect

import pytest

import cudadbg
from cudadbg import CheckError
from support import launch_log

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.gpu, pytest.mark.child]


def cuda(*values):
    return torch.tensor(values, device="cuda")


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, backend=backend, fullgraph=True, **options)


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(number for number, line in enumerate(lines) if text in line)


def four_checks(y, ids, p, x):
    cudadbg.check_targets(y, 3)
    cudadbg.check_indices(ids, 3, allow_negative=True)
    cudadbg.check_range(p, 0, 1.0, name="probs")
    cudadbg.check_finite(x)
    return x * 2


def test_unused_checks_survive():
    function = compiled(four_checks, "inductor")
    good = [cuda(0, -100), cuda(-3, 2), cuda(0.0, 1.0), cuda(1.0, 2.0).requires_grad_()]
    function(*good)
    cases = [
        ("y[1] = 3", "check_targets", cuda(0, 3)),
        ("ids[0] = -4", "check_indices", cuda(-4, 2)),
        ("probs[1] = 1.5", "check_range", cuda(0.0, 1.5)),
        ("x[0] = inf", "check_finite", cuda(torch.inf, 2.0).requires_grad_()),
    ]
    for place, (headline, call, bad) in enumerate(cases):
        with pytest.raises(CheckError) as caught:
            function(*good[:place], bad, *good[place + 1 :])
        origin = caught.value.origin
        assert str(caught.value).startswith(headline)
        assert (origin.function, origin.lineno) == ("four_checks", line_of(four_checks, call))


def loss_of(logits, y):
    return torch.nn.functional.cross_entropy(logits, cudadbg.safe_targets(y, logits.shape[1]))


def model(table, ids, y):
    return loss_of(table[cudadbg.safe_indices(ids, len(table))], y)


def test_safe_copies_give_the_eager_values_and_name_the_inlined_line():
    function = compiled(model)
    for classes in (3, 5):  # the second time, the bound is symbolic
        table = torch.randn(4, classes, device="cuda", requires_grad=True)
        ids = cuda(3, 1)
        loss = function(table, ids, cuda(2, classes))
        with pytest.raises(CheckError) as caught:
            cudadbg.flush()
        expected = model(table, ids, cuda(2, -100))
        torch.testing.assert_close(loss, expected)
        torch.testing.assert_close(*(torch.autograd.grad(each, table) for each in (loss, expected)))
        assert str(caught.value).startswith(f"y[1] = {classes}")
        assert caught.value.origin.lineno == line_of(loss_of, "safe_targets")
        assert [frame.function for frame in caught.value.origin.stack[-2:]] == ["model", "loss_of"]


def unused(ids, y):
    cudadbg.safe_indices(ids, 3)
    cudadbg.check_targets(y, 3, defer=True)


def test_deferred_checks_survive():
    function = compiled(unused, "inductor")
    for ids, y in ((9, 0), (0, 9)):
        function(cuda(ids), cuda(y))
        with pytest.raises(CheckError, match=r"ids\[0\]" if ids else r"y\[0\]"):
            cudadbg.flush()


def lookup(table, ids):
    return torch.nn.functional.embedding(cudadbg.check_indices(ids, len(table)), table) + 1


def test_the_check_comes_first():
    function, table, bad = compiled(lookup, "inductor"), torch.ones(3, 2, device="cuda"), cuda(0, 9)
    function(table, cuda(0, 1))
    with launch_log() as log, pytest.raises(CheckError):
        function(table, bad)
    assert [launch.kind for launch in log if launch.kind != "own"] == []
    cudadbg.ensure_healthy()


def test_a_check_still_returns_its_very_argument():
    x = cuda(1.0)
    compiled(lambda x: cudadbg.check_finite(x).add_(1))(x)
    assert x.item() == 2


def test_host_inputs_raise_at_once():
    with pytest.raises(CheckError, match="= 9"):
        compiled(lambda ids: cudadbg.safe_indices(ids, 3))(torch.tensor([9]))
    with pytest.raises(CheckError, match="= 9"):
        torch.compile(lambda: cudadbg.check_indices([9], 3), backend="eager")()


def test_checkpointing_works():
    from torch.utils.checkpoint import checkpoint

    function = compiled(lambda *arguments: checkpoint(lookup, *arguments, use_reentrant=False))
    table = torch.ones(3, 2, device="cuda", requires_grad=True)
    function(table, cuda(0, 0)).sum().backward()
    assert table.grad[:, 0].tolist() == [2, 0, 0]
    with pytest.raises(CheckError):
        function(table, cuda(0, 9))


def test_a_compiled_optimizer_step_is_gated():
    weight = torch.ones(3, device="cuda", requires_grad=True)
    weight.grad = torch.ones_like(weight)
    optimizer = torch.optim.SGD([weight], lr=0.25)
    step = torch.compile(lambda: optimizer.step(), backend="aot_eager")
    step()  # compiled before there is a gate
    cudadbg.safe_indices(cuda(9), 3)
    with pytest.raises(CheckError):
        step()
    step()
    assert weight.tolist() == [0.5] * 3


def test_the_compilers_cuda_graphs_report():
    function = compiled(lambda y: cudadbg.safe_targets(y, 3), "cudagraphs")
    for _ in range(9):
        assert function(cuda(0, 1)).tolist() == [0, 1]
    cudadbg.flush()
    assert function(cuda(0, 9)).tolist() == [0, -100]
    with pytest.raises(CheckError, match="= 9"):
        cudadbg.flush()
