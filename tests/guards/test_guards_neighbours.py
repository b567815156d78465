"""The guards among PyTorch's other machinery, and what they ask of the GPU."""

import contextlib
import copy
import io
import warnings

import pytest

import cudadbg
import support
from support import children, faults, versions

torch = pytest.importorskip("torch")

from torch._subclasses import FakeTensorMode  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.testing._internal.two_tensor import TwoTensor  # noqa: E402

from support.correct_programs import Tagger, batch  # noqa: E402
from support.guard_cases import F, aten, ramp, start_training, t  # noqa: E402

nn = torch.nn
pytestmark = [pytest.mark.gpu, versions.needs_guards]
child = pytest.mark.child
either_way = pytest.mark.parametrize("defer", [False, True])


@contextlib.contextmanager
def stopped():
    with pytest.raises(cudadbg.CheckError):
        yield
        cudadbg.flush()
    torch.cuda.synchronize()


def own_launches(function):
    import cudasim

    with cudasim.launch_log() as log:
        function()
    return sum(launch.kind == "own" for launch in log)


@child
@pytest.mark.simulator
@either_way
def test_an_op_is_checked_once_however_many_ops_it_calls(defer):
    x, ids = ramp(3, 4).requires_grad_(), t([0, 1, 2] * 9)
    calls = [
        lambda: F.embedding(ids, x),
        lambda: x.index_select(0, ids),
        lambda: x.index_add(0, ids, ramp(27, 4)),
        lambda: x.index_put((ids,), ramp(4)),
        lambda: x.index_fill(0, ids, ramp()),
        lambda: F.cross_entropy(x, ids[:3]),
    ]
    start_training()
    with cudadbg.watch(defer=defer):
        assert [own_launches(call) for call in calls] == [1] * len(calls)
        assert own_launches(lambda: (x + x).softmax(0).sum().backward()) == 0
        with cudadbg.watch(checks=False):
            assert own_launches(calls[0]) == 0
        assert own_launches(calls[0]) == 1
    assert own_launches(calls[0]) == 0


def train(model, optimizer, ids, labels):
    optimizer.zero_grad()
    model(ids, labels).backward()
    optimizer.step()


@child
@pytest.mark.simulator
def test_a_healthy_deferred_step_waits_only_at_the_gate():
    import cudasim

    model, data = Tagger().cuda(), batch()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def waits():
        train(model, optimizer, *data)
        start = cudasim.counts()["syncs"]
        model(*data).backward()
        syncs = cudasim.counts()["syncs"] - start
        with cudasim.call_log() as at_the_gate:
            optimizer.step()
        return syncs, at_the_gate

    unguarded, _ = waits()
    cudadbg.watch(defer=True)
    syncs, at_the_gate = waits()
    assert syncs == unguarded == 0
    assert "cuEventQuery" in at_the_gate or "cuEventSynchronize" in at_the_gate
    assert not [call for call in at_the_gate if call.startswith(("cuStreamSync", "cuCtxSync"))]
    cudadbg.watch(defer=False)
    assert waits()[0] > 0


@child
@pytest.mark.parametrize("bad", [{"last_id": 2**40}, {"last_label": 5}], ids=["id", "label"])
def test_a_bad_batch_changes_no_weight_and_can_be_skipped(bad):
    model = Tagger().cuda()
    twin = copy.deepcopy(model)
    optimizer, twins = (torch.optim.AdamW(each.parameters()) for each in (model, twin))

    def assert_like_the_twin():
        ours = model.state_dict(), optimizer.state_dict()["state"]
        torch.testing.assert_close(
            ours, (twin.state_dict(), twins.state_dict()["state"]), rtol=0, atol=0
        )

    torch.use_deterministic_algorithms(not support.SIMULATED, warn_only=True)
    train(twin, twins, *batch())
    with cudadbg.watch(defer=True):
        train(model, optimizer, *batch())
        with pytest.raises(cudadbg.CheckError) as caught:
            train(model, optimizer, *batch(**bad))
        assert caught.value.value in bad.values()
        assert_like_the_twin()
        train(model, optimizer, *batch())  # the bad batch failed several checks, yet raises once
    train(twin, twins, *batch())
    assert_like_the_twin()


@child
def test_backward_gets_the_substitute_even_once_the_guards_are_off():
    """Embedding's backward has no assert, and would write wherever the id says."""
    table = nn.Embedding(4, 2).cuda()
    start_training()
    cudadbg.watch(defer=True)
    with stopped():
        y = table(t([1, 2**40]))
        assert y.grad_fn._saved_indices.tolist() == [1, 0]
        cudadbg.watch(checks=False)
        y.sum().backward()


@child
def test_a_deferred_copy_keeps_the_layout_and_is_not_written_out():
    x, rows = ramp(64, 2**12), t([1, 0] * 32)
    turned = torch.rand(6, 5, device="cuda").t()

    def results():
        torch.manual_seed(0)
        return x[(turned * 4).long()], turned.bernoulli(), turned.multinomial(2)

    def peak():
        torch.cuda.reset_peak_memory_stats()
        x.gather(0, rows[:, None].expand(x.shape))
        return torch.cuda.max_memory_allocated()

    expected, unguarded = results(), peak()
    start_training()
    cudadbg.watch(defer=True)
    assert peak() - unguarded < x.nbytes / 100
    torch.testing.assert_close(results(), expected, rtol=0, atol=0, check_stride=True)


MALFORMED = [
    lambda: F.nll_loss(ramp(2, 4), t([9])),
    lambda: ramp(4).gather(0, t([9.0])),
    lambda: ramp(4).gather(3, t([9])),
    lambda: ramp(4).gather(0, t([9], torch.int16)),
    lambda: ramp(4).gather(0, torch.tensor([9])),
    lambda: ramp(4).index_add_(0, t([9]), ramp(2)),
    lambda: ramp(4)[t([9]), t([9])],
    lambda: ramp(4)[t(9)],
    lambda: ramp(0)[t([0])],
    lambda: torch.ones(4)[t([9])],
    lambda: F.embedding(t([9]), ramp(2, 2, 2)),
    lambda: F.embedding(t([9]), torch.ones(2, 2)),
    lambda: F.binary_cross_entropy(t([2.0]), t([1.0], torch.double)),
    lambda: ramp(4).masked_scatter_(t([True] * 3), ramp(1)),
    lambda: torch.repeat_interleave(t([2, -1])),
    lambda: F.ctc_loss(ramp(5, 1, 4), t([[1]]), [5], [2]),
]


@child
def test_host_errors_stay_pytorchs_own():
    def errors():
        for call in MALFORMED:
            with pytest.raises((RuntimeError, IndexError, ValueError)) as caught:
                call()
            yield caught.type, str(caught.value)

    unguarded = list(errors())
    cudadbg.watch()
    assert list(errors()) == unguarded
    torch.cuda.synchronize()


@child
def test_a_wrapped_number_gets_through():
    two = (torch.ones(1, requires_grad=True) * 2).grad_fn._saved_other
    cudadbg.watch()
    assert aten.index_fill.int_Tensor(ramp(3), 0, t([2]), two).tolist() == [1, 2, 2]


class Labels(torch.Tensor):
    pass


@child
@either_way
def test_subclasses_and_transforms_are_checked_where_their_values_are(defer):
    table = ramp(4, 2)

    def lookup(ids, weight=table):
        return F.embedding(ids, weight)

    ways = [
        lambda ids: lookup(ids.as_subclass(Labels)),
        lambda ids: lookup(TwoTensor(ids, ids.clone()), TwoTensor(table, table.clone())).b,
        lambda ids: torch.vmap(lookup)(ids),
        lambda ids: torch.func.grad(lambda weight: lookup(ids, weight).sum())(table),
        lambda ids: torch.func.functionalize(lookup)(ids),
        lambda ids: make_fx(lambda i, weight: lookup(i, weight))(t([0, 0]), table)(ids, table),
        lambda ids: lookup(torch.nested.nested_tensor([ids], layout=torch.jagged)).values(),
        lambda ids: torch.utils.checkpoint.checkpoint(lookup, ids, use_reentrant=False),
    ]
    warnings.simplefilter("ignore")
    expected = [way(t([1, 3])) for way in ways]
    start_training()
    cudadbg.watch(defer=defer)
    for way, result in zip(ways, expected, strict=True):
        ours = way(t([1, 3]))
        assert type(ours) is type(result) and torch.equal(ours, result)
        with stopped():
            way(t([1, 4]))


@child
def test_torchscript_passes_the_error_on_as_text():
    warnings.simplefilter("ignore")
    cudadbg.watch()
    traced = torch.jit.trace(nn.Embedding(4, 2).cuda(), t([0, 0]))
    with pytest.raises(RuntimeError, match=r"CheckError: input\[1\] = 4"):
        traced(t([1, 4]))
    assert traced(t([1, 3])).isfinite().all()


@child
def test_a_custom_function_that_saves_its_own_ids_waits():
    class Lookup(torch.autograd.Function):
        @staticmethod
        def forward(ctx, weight, ids):
            ctx.save_for_backward(ids)
            return F.embedding(ids, weight)

    start_training()
    cudadbg.watch(defer=True)
    with pytest.raises(cudadbg.CheckError):
        Lookup.apply(ramp(4, 2).requires_grad_(), t([4]))


@child
@either_way
def test_tensors_with_no_values_pass(defer):
    ids, sparse = t([1, 0]), ramp(2, 2).to_sparse()
    start_training()
    cudadbg.watch(defer=defer)
    with FakeTensorMode():
        fake = torch.zeros(5, dtype=torch.long, device="cuda")
        assert F.embedding(fake, torch.ones(4, 2, device="cuda")).shape == (5, 2)
    assert F.embedding(ids.to("meta"), torch.ones(4, 2, device="meta")).shape == (2, 2)
    assert sparse.index_select(0, ids).to_dense().tolist() == [[3, 4], [1, 2]]
    with pytest.raises(IndexError):  # the CPU's own
        F.embedding(torch.tensor([9]), torch.ones(4, 2))
    cudadbg.flush()


@child
@pytest.mark.slow
def test_torch_compile_does_not_trace_a_guard():
    graphs, table = [], nn.Embedding(4, 2).cuda()

    def backend(graph, inputs):
        graphs.append([node.name for node in graph.graph.nodes if "call" in node.op])
        return graph

    @torch.compiler.disable(recursive=False)
    def uncompiled(ids):
        return torch.embedding(table.weight, ids)

    def step(ids):
        return uncompiled(ids + 1) * table(ids)

    torch.compile(step, backend=backend)(t([1]))
    unguarded = graphs.copy()
    torch.compiler.reset()
    graphs.clear()
    with contextlib.redirect_stderr(io.StringIO()) as said:
        cudadbg.watch(defer=True)
        compiled = torch.compile(step, backend=backend)
        compiled(t([1]))
        assert graphs == unguarded
        traced = torch.compile(table, backend="aot_eager", fullgraph=True)
        assert torch.equal(traced(t([3])), table.weight[3:])
    assert not said.getvalue()  # these backends run PyTorch's own ops, which have their guards
    with stopped():
        compiled(t([3]))


@child
def test_the_program_can_override_a_guarded_op_before_or_after():
    calls, library = [], torch.library.Library("aten", "IMPL")

    def override(name, **options):
        original = torch.library.get_kernel(f"aten::{name}", "CUDA")

        def kernel(*args):
            calls.append(name)
            return original.call_boxed(*args)

        library.impl(name, kernel, "CUDA", with_keyset=True, **options)

    warnings.simplefilter("ignore")
    override("take")
    cudadbg.watch()
    override("gather", allow_override=False)
    for call in (ramp(3).take, lambda index: ramp(3).gather(0, index)):
        assert call(t([2])).item() == 3
        with stopped():
            call(t([3]))
    assert calls[0] == "take" and "gather" in calls


@child
def test_a_dead_context_is_still_pytorchs_error():
    x, ids = ramp(4, 2), t([1])
    cudadbg.watch()
    faults.launch()
    with pytest.raises(RuntimeError, match="CUDA error") as caught:
        F.embedding(ids, x).sum().item()
    assert not isinstance(caught.value, cudadbg.Error)
    assert isinstance(cudadbg.last_error(), cudadbg.DeviceFault)


@pytest.mark.slow
def test_watching_before_the_import_is_silent_and_starts_nothing(tmp_path):
    environment = None
    if support.SIMULATED:  # its arithmetic would use up PyTorch's one warning about overrides
        import cudasim

        environment = cudasim.environment(arithmetic=False)
    source = """
        import sys, warnings
        import cudadbg
        cudadbg.watch()
        assert "torch" not in sys.modules
        import torch
        assert "torch._dynamo" not in sys.modules and not torch.cuda.is_initialized()
        try:
            torch.ones(3).cuda().take(torch.tensor([3]).cuda())
        except cudadbg.CheckError as error:
            print(error.op)
    """
    result = children.script(tmp_path, source, env=environment)
    assert (result.returncode, result.stdout, result.stderr) == (0, "take\n", "")


@child
@pytest.mark.slow
def test_the_benchmark_runs_through():
    from benchmarks import guards, guards_steps

    guards.best_samples = lambda *samplers, **_: [sample() for sample in samplers]
    assert sum(figure.at_most is not None for figure in guards.measure()) == 13
    guards_steps.best_samples = guards.best_samples
    assert len(list(guards_steps.measure())) == 4


@child
def test_a_pytorch_that_has_changed_is_told_of():
    del torch._C._current_graph_task_id
    with contextlib.redirect_stderr(io.StringIO()) as said:
        cudadbg.watch()
    assert "the guards do not work with PyTorch" in said.getvalue()
    assert ramp(4).take(t([3])).item() == 4


@child
@pytest.mark.slow
def test_export_sees_the_same_graph():
    model, data = Tagger().cuda(), batch()

    def graph():
        program = torch.export.export(model, data)
        return [str(each.graph) for each in (program, program.run_decompositions({}))]

    warnings.simplefilter("ignore")
    unguarded = graph()
    start_training()
    cudadbg.watch(defer=True)
    assert graph() == unguarded


@pytest.mark.child
def test_a_malformed_call_does_not_lose_an_earlier_deferred_failure():
    x, index = torch.ones(3, device="cuda"), torch.tensor([9], device="cuda")
    cudadbg.watch()
    cudadbg.check_indices(index, 5, defer=True, name="earlier")
    with pytest.raises(RuntimeError, match="same number of dimensions"):
        x.gather(0, index[None])
    with pytest.raises(cudadbg.CheckError, match=r"earlier\[0\] = 9"):
        cudadbg.flush()


@pytest.mark.child
def test_a_bad_label_is_not_listed_again_for_its_backward():
    logits = torch.ones(1, 3, device="cuda", requires_grad=True)
    start_training()
    cudadbg.watch(defer=True)
    torch.nn.functional.cross_entropy(logits, torch.tensor([9], device="cuda")).backward()
    with pytest.raises(cudadbg.CheckError) as caught:
        cudadbg.flush()
    assert str(caught.value).count("= 9") == 1
    cudadbg.flush()
