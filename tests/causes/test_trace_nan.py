"""trace_nan=True names the op that made a NaN, and is silent about those that do no harm."""

import contextlib
import gc
import io
import math
import sys
import threading

import pytest

import cudadbg
from cudadbg._process import lifecycle
from support import children, next_line, versions
from support.errors import failure

pytest.importorskip("torch")
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from support import planted_nans

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:std..:UserWarning")]


def gpu(*values, **options):
    return torch.tensor(values, device="cuda", **options)


def traced(function, *args, **settings):
    with cudadbg.watch(trace_nan=True, **settings):
        return function(*args)


def caught(function, *args, **settings):
    error = failure(cudadbg.CheckError, traced, function, *args, **settings)
    cudadbg.flush()  # nothing is left to fail a second time
    return error


def headline(error):
    return str(error).splitlines()[0]


def dirty_memory():
    """Leaves NaN in the blocks that the allocator will give out next."""
    gc.disable()  # a collection would free other blocks, which may be given out first
    blocks = [torch.full((128,), math.nan, device="cuda") for _ in range(64)]
    del blocks


@pytest.fixture(autouse=True)
def _collector_on_again():
    yield
    gc.enable()


@pytest.mark.sanitized
def test_the_error_names_the_op_its_line_and_its_inputs():
    x = gpu([4.0, 1.0, 0.0], [9.0, -2.5, 1.0]).t()
    line = next_line()
    error = caught(lambda: x.sqrt() + 1)
    assert headline(error) == "`sqrt` made a NaN"
    assert (error.born_at.lineno, error.born_in, error.op) == (line, None, "sqrt")
    assert (error.index, error.count, error.shape) == ((1, 1), 1, (3, 2))
    assert "input 1: float32, shape (3, 2): 1 zero, -2.5 to 9.0" in str(error)
    assert "sqrt is not defined below 0" in str(error)
    assert error.to_dict()["born_at"]["lineno"] == line


@pytest.mark.shipped_ptx
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.sanitized
def test_a_large_array_with_gaps_is_counted_exactly(dtype):
    x = torch.ones(300, 130, dtype=getattr(torch, dtype))
    x[299, 128], x[17, 4], x[5, 3], x[200, 2] = -2, -3, -7, 8
    error = caught(torch.sqrt, x.cuda()[:, ::2])
    assert (error.count, error.index) == (2, (17, 2))
    assert f"{dtype}, shape (300, 65): -3.0 to 8.0" in str(error)


@pytest.mark.slow
@pytest.mark.parametrize("is_training", [True, False])
def test_each_planted_nan_is_traced_to_its_one_line(is_training):
    def run(step):
        with contextlib.nullcontext() if is_training else torch.inference_mode():
            loss = step.loss()
        if is_training:
            loss.backward()
            step.optimizer.step()

    for seed in range(planted_nans.COUNT):
        step = planted_nans.make(seed)
        before = [each.detach().cpu() for each in step.model.parameters()]
        error = caught(run, step)
        found = error.born_at and error.born_at.lineno, error.born_in
        assert found == (step.line, step.module), f"{step}\n{error}"
        assert ("input data" in headline(error)) == (step.kind == "input")
        assert ("already held" in headline(error)) == (step.kind == "weight")
        assert ("float16 overflow" in headline(error)) == (step.kind == "float16 overflow")
        after = [each.detach().cpu() for each in step.model.parameters()]
        torch.testing.assert_close(after, before, rtol=0, atol=0, equal_nan=True)


class Distance(nn.Module):
    LINE = next_line() + 2

    def forward(self, x):
        return (x * x).sum().sqrt()


@pytest.mark.parametrize("record", [True, False])
@pytest.mark.parametrize("wrap", [None, False, True], ids=["plain", "checkpoint", "reentrant"])
def test_a_nan_in_backward_gets_its_forward_line_and_module(record, wrap):
    model, x = nn.Sequential(nn.Identity(), Distance()), gpu(0.0, 0.0, requires_grad=True)

    def run():
        (model(x) if wrap is None else checkpoint(model, x, use_reentrant=wrap)).backward()

    error = caught(run, record=record)
    assert headline(error) == "`div` in backward (SqrtBackward0) made an infinity, in 1"
    assert (error.born_at.lineno, error.born_in) == (Distance.LINE, "1")
    assert "It divides by zero." in str(error)


@pytest.mark.sanitized
def test_a_custom_backward_gets_both_lines():
    class Broken(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())
        line = next_line()
        backward = staticmethod(lambda _, gradient: (-gradient).log())

    x = gpu(1.0, requires_grad=True)
    line = next_line()
    error = caught(lambda: Broken.apply(x).sum().backward())
    assert error.born_at.lineno == Broken.line
    assert "backward pass of this line:\n    File" in str(error)
    assert f"line {line}," in str(error)


def test_the_nan_that_where_hides_in_forward_is_found_in_backward():
    x = gpu(-1.0, 4.0, requires_grad=True)
    assert traced(lambda: torch.where(x > 0, x.sqrt(), 0).sum().item()) == 2
    error = caught(lambda: torch.where(x > 0, x.sqrt(), 0).sum().backward())
    assert headline(error) == "`sqrt` made a NaN"


@pytest.mark.parametrize("options", [{"foreach": False}, {"foreach": True}, {"fused": True}])
@pytest.mark.sanitized
def test_the_optimizers_own_op_is_named_with_the_parameter(options):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)).cuda()
    optimizer = torch.optim.Adam(model.parameters(), eps=0, **options)
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    model[1].weight.grad.zero_()
    error = caught(optimizer.step)
    assert "made a NaN, in the optimizer's step for 1.weight" in headline(error)
    assert error.born_in == "1.weight"
    assert "already changed the weights" in str(error)
    assert "stopped before" not in str(error)


def test_a_bad_gradient_stops_every_step_until_it_is_cleared():
    model = nn.Linear(1, 1, bias=False).cuda()
    optimizer, weight = torch.optim.Adam(model.parameters()), model.weight.item()
    model.weight.grad = gpu([math.inf])
    with cudadbg.watch(trace_nan=True):
        for _ in range(2):
            error = failure(cudadbg.CheckError, optimizer.step)
            assert headline(error).startswith("the gradient of weight holds an infinity")
        assert model.weight.item() == weight
        optimizer.zero_grad()
        model(gpu(1.0)).sum().backward()
        optimizer.step()
    assert model.weight.item() != weight


def test_a_nan_from_the_host_is_the_datas():
    model = nn.Linear(2, 2).cuda()
    error = caught(lambda: model(torch.tensor([[1, math.nan]]).cuda().clone()))
    assert headline(error) == "a NaN came in with the data, from the host"
    assert (error.born_at, error.born_in, error.index) == (None, None, (0, 1))


@pytest.mark.parametrize("keeps_the_copy", [True, False])
def test_a_nan_in_a_batch_gets_its_sample(keeps_the_copy):
    data, model = torch.ones(12, 3), nn.Linear(3, 2).cuda()
    data[7, 1] = math.nan
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def run():
        for x in torch.utils.data.DataLoader(data, batch_size=4, shuffle=True):
            x = x.cuda() if keeps_the_copy else x
            model(x.cuda()).sum().backward()
            optimizer.step()

    assert caught(run).samples == (7,)


def test_a_weight_that_was_bad_before_is_named_at_every_use():
    model = nn.Sequential(nn.Linear(2, 2))
    model[0].weight.data[1, 0] = math.nan
    with cudadbg.watch(trace_nan=True):
        model.cuda()
        for _ in range(2):
            model(gpu(1.0, 2.0))
            error = failure(cudadbg.CheckError, cudadbg.flush)
            assert headline(error) == "the parameter 0.weight already held a NaN"
            assert (error.born_in, error.born_at) == ("0.weight", None)


@pytest.mark.sanitized
def test_an_out_argument_is_read_where_it_lies_after_its_resize():
    x, out = gpu(*[-1.0] * 300), gpu(1.0)[:0]
    assert caught(lambda: torch.log(x, out=out)).count == 300


@pytest.mark.simulator
@pytest.mark.child(unless_simulated=True)
def test_a_fault_that_the_nan_caused_carries_it():
    import cudasim

    x = gpu(-1.0, 1.0)
    try:
        fault = failure(
            cudadbg.DeviceFault, traced, lambda: torch.multinomial(x.log(), 1).item(), checks=False
        )
    finally:
        cudasim.revive()
        lifecycle.reset()
    assert headline(fault.check) == "`log` made a NaN"


@versions.needs_guards
@pytest.mark.parametrize("defer", [False, True])
def test_a_guard_that_fails_first_carries_the_answer(defer):
    x, target = gpu(-1.0, 2.0, requires_grad=True), gpu(1.0, 0.0)
    optimizer = torch.optim.SGD([x], lr=1)

    def run():
        F.binary_cross_entropy(x.log().sigmoid(), target).backward()
        optimizer.step()

    error = caught(run, defer=defer)
    assert "`log` made a NaN" in str(error).partition("failed too")[0], str(error)
    assert error.born_at.frame.source.startswith("F.binary_cross_entropy("), str(error)
    assert str(error).count("`log` made a NaN") == 1


def test_a_check_that_fails_on_an_infinity_carries_the_answer():
    x = gpu(300.0, dtype=torch.float16)
    error = caught(lambda: cudadbg.check_finite((x * x).float() + 1))
    assert "`mul` made an infinity by float16 overflow" in str(error)
    assert error.born_at is not None


def test_a_fully_masked_row_is_the_softmaxs_doing():
    error = caught(lambda: (gpu(1.0, 2.0) + torch.full((2,), -math.inf).cuda()).softmax(0))
    assert headline(error) == "`softmax` made a NaN"
    assert "every value is -inf" in str(error)


@pytest.mark.parametrize("value", [math.inf, -math.inf])
@pytest.mark.parametrize(
    "layer",
    [
        lambda x: F.layer_norm(x, (8,)),
        lambda x: F.linear(x, x.new_ones(8, 8).tril() * 2 - 1).sum(),
        lambda x: F.scaled_dot_product_attention(x, x, x),
    ],
    ids=["norm", "linear", "attention"],
)
def test_an_infinity_that_is_no_mask_is_traced_to_where_it_was_written(layer, value):
    x = torch.ones(1, 1, 2, 8, device="cuda")
    line = next_line()
    error = caught(lambda: layer(x.index_fill(3, gpu(3), value)))
    assert headline(error) == "the program itself wrote an infinity, with `index_fill`"
    assert error.born_at.lineno == line


def test_a_mask_times_zero_is_the_products_doing():
    x = gpu(1.0, 2.0)
    error = caught(lambda: x.masked_fill(x > 1, -math.inf) * (x <= 1))
    assert headline(error) == "`mul` made a NaN"
    assert "An infinity times 0 is NaN" in str(error)


def test_a_nan_that_a_backward_wrote_gets_the_forward_module():
    class Broken(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())
        backward = staticmethod(lambda _, gradient: torch.full_like(gradient, math.nan))

    model, x = nn.Sequential(nn.Tanh(), nn.Identity()), gpu(1.0, requires_grad=True)
    model[1].forward = Broken.apply
    assert caught(lambda: model(x).sum().backward()).born_in == "1"


def test_a_nan_that_the_program_wrote_fails_only_when_it_is_computed_with():
    x = gpu(1.0, 2.0)
    error = caught(lambda: x.masked_fill(x > 1, math.nan).sum())
    assert headline(error) == "the program itself wrote a NaN, with `masked_fill`"


def test_a_nan_that_is_removed_from_only_one_of_its_uses_fails():
    def run(x):
        y = x.log()
        return y * 2, y.nan_to_num()

    assert caught(run, gpu(-1.0)).op == "log"


def test_printing_neither_removes_a_nan_nor_makes_it_too_late_to():
    def print_and_remove(x):
        y = x.log()
        return str(y), str(y), str(y), y.nan_to_num().sum().item()

    assert caught(lambda: str(gpu(-1.0, 2.0).log())).op == "log"
    assert traced(print_and_remove, gpu(-1.0, 1.0))[-1] == 0


def test_unset_memory_fails_only_if_it_reaches_a_gradient():
    weight = gpu(1.0, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=1)

    def run():
        dirty_memory()
        (weight * torch.empty(128, device="cuda")).sum().backward()
        cudadbg.flush()
        optimizer.step()

    assert "memory that `empty` left unset" in headline(caught(run))


def test_what_an_unseen_kernel_wrote_is_not_blamed_on_the_next_op():
    def run():
        x = torch.zeros(4, device="cuda")
        with torch.autograd.profiler.record_function("unseen"):
            torch.autograd._enable_record_function(False)
            x[2] = math.nan
            torch.autograd._enable_record_function(True)
        return x.exp()

    error = caught(run)
    assert "No traced op made it" in str(error)
    assert error.born_at is None


def _unset():
    dirty_memory()
    x = torch.empty(128, device="cuda")
    assert x.isnan().any()
    x[:64] = 1
    y = torch.cat([x.view(2, 64).t().contiguous().flatten(), x.new_empty(128)]).half()
    torch.add(x[:64], 1, out=torch.empty_like(x)[:64])
    return (x * 2)[:64].sum(), y.resize_(300).normal_().sum()


def _fix_in_place():
    x = gpu(0.0, 1.0) / gpu(0.0, 2.0)
    x[x != x] = 0
    return x.sum()


def _attention():
    dirty_memory()
    q = torch.randn(1, 2, 5, 8, device="cuda", requires_grad=True)
    mask = torch.full((5, 5), -math.inf, device="cuda").triu(1)
    F.scaled_dot_product_attention(q, q, q, mask).sum().backward()
    return q.grad


def _norm_of_zeros():
    x = torch.zeros(2, 3, device="cuda", requires_grad=True)
    (x.norm(dim=1).sum() + x.std(1).sum() + F.normalize(x).sum() + x.pow(0).sum()).backward()
    return x.grad


def _other_kinds():
    class Tagged(torch.Tensor):
        pass

    x = gpu([1.0, 0.0], [0.0, 2.0])
    with torch._subclasses.FakeTensorMode():
        torch.ones(2, device="cuda").log()
    torch.ones(2, device="meta").log()
    freed = x.clone()
    freed.untyped_storage().resize_(0)
    sparse = x.cpu().to_sparse().cuda()
    others = (sparse + sparse).to_dense(), x.to(torch.complex64).conj().abs(), x[:0].sum()
    return (
        *others,
        torch.zeros_like(freed),
        x.as_subclass(Tagged).exp().tolist(),
        torch.vmap(torch.exp)(x),
    )


HARMLESS = {
    "unset memory": _unset,
    "nan_to_num": lambda: (gpu(-1.0, 1.0).log() * 2).nan_to_num().sum(),
    "fixed in place": _fix_in_place,
    "missing values": lambda: (gpu(math.nan, 1.0) * 2).nanmean(),
    "a placeholder": lambda: torch.full((2,), math.nan, device="cuda").clone().cpu().isnan(),
    "an infinity": lambda: gpu(0.0, 1.0).log().exp(),
    "attention": _attention,
    "backward's own": _norm_of_zeros,
    "other kinds": _other_kinds,
}


@pytest.mark.parametrize("name", HARMLESS)
@pytest.mark.sanitized
def test_harmless_code_raises_nothing_and_gives_the_same_results(name):
    torch.manual_seed(0)
    expected = HARMLESS[name]()
    torch.manual_seed(0)
    torch.testing.assert_close(traced(HARMLESS[name]), expected, rtol=0, atol=0)


@pytest.mark.sanitized
def test_the_ops_under_a_wrapper_are_traced():
    from torch.testing._internal.two_tensor import TwoTensor

    x = gpu(-1.0, 1.0)
    assert caught(lambda: TwoTensor(x.abs(), x).log()).op == "log"
    assert caught(torch.vmap(torch.log), x).op == "log"
    assert caught(torch.func.grad(lambda y: y.square().sum().sqrt()), x * 0).op == "div"


def _scaled_steps(loss_of, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 2)).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    scaler = torch.amp.GradScaler(init_scale=2.0**40, backoff_factor=2**-10)
    for _ in range(5):
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            loss = loss_of(model(torch.randn(3, 4).cuda()))
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        scaler.step(optimizer)
        scaler.update()
    return scaler.get_scale()


@pytest.mark.parametrize("fused", [False, True])
def test_the_overflows_that_a_scaler_expects_are_no_failure(fused):
    scale = traced(lambda: _scaled_steps(lambda y: y.square().mean(), fused=fused))
    assert 2.0**-10 < scale <= 2.0**20  # some steps were skipped, and some were not


def test_a_scaler_does_not_excuse_a_division_by_zero():
    error = caught(_scaled_steps, lambda y: (y.float() * 0).sum().sqrt())
    assert "SqrtBackward0" in headline(error)


def test_a_scaler_does_not_excuse_a_nan_that_the_program_supplies():
    x, scaler = gpu(1.0, requires_grad=True), torch.amp.GradScaler()
    x.register_hook(lambda gradient: gradient * math.nan)
    assert caught(lambda: scaler.scale(x.sum()).backward()).op == "mul"


def _overflowing_loss(weight):
    return (weight.half() * 100).float().sum()


def test_one_scalers_update_does_not_end_anothers_step():
    weights = [gpu(1.0, requires_grad=True) for _ in range(2)]
    scalers = [torch.amp.GradScaler() for _ in weights]
    with cudadbg.watch(trace_nan=True):
        losses = [
            s.scale(_overflowing_loss(w - w / 2)) for s, w in zip(scalers, weights, strict=True)
        ]
        for scaler, loss, weight in zip(scalers, losses, weights, strict=True):
            loss.backward()
            scaler.step(torch.optim.SGD([weight], lr=1))
            scaler.update()
    assert [scaler.get_scale() for scaler in scalers] == [2**15, 2**15]


@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_scalers_overflow_may_pass_through_the_host(is_sharded):
    from torch import distributed
    from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

    a, b = gpu(1.0, requires_grad=True), gpu(1.0, requires_grad=True)
    optimizer = torch.optim.SGD([a, b], lr=1)
    with contextlib.ExitStack() as stack:
        if is_sharded:
            distributed.init_process_group(
                "nccl", store=distributed.HashStore(), rank=0, world_size=1
            )
            stack.callback(distributed.destroy_process_group)
        scaler = ShardedGradScaler() if is_sharded else torch.amp.GradScaler()
        with cudadbg.watch(trace_nan=True):
            scaler.scale(_overflowing_loss(a - a / 2) + b.sum()).backward()
            scaler.unscale_(optimizer)
            b.grad.div_(a.grad.norm().item())
            scaler.step(optimizer)
            scaler.update()
    assert (scaler.get_scale(), b.item()) == (2**15, 1)


def test_an_endless_inference_loop_is_stopped():
    x, model = gpu(-1.0), nn.Tanh()
    with cudadbg.watch(trace_nan=True, checks=False):
        with pytest.raises(cudadbg.CheckError, match="`log` made a NaN") as raised:
            x.log()
            for _ in range(30):
                model(x).item()
        assert not any("cudadbg/" in str(entry.path) for entry in raised.traceback)
        assert sys.getprofile() is None


@pytest.mark.simulator
def test_no_op_waits():
    import cudasim

    x = gpu(1.0)
    with cudadbg.watch(trace_nan=True):
        x.exp()
        before = cudasim.counts()["syncs"]
        for _ in range(20):
            x = x.tanh()
        assert cudasim.counts()["syncs"] == before


@pytest.mark.sanitized
def test_other_threads_and_streams_are_traced():
    def run(x):
        thread = threading.Thread(target=lambda: on_a_stream(x))
        thread.start()
        thread.join()

    def on_a_stream(x):
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            x.log()

    assert caught(run, gpu(-1.0)).born_at.function == "on_a_stream"


@pytest.mark.sanitized
def test_unwatch_stops_the_trace_and_loses_no_failure():
    cudadbg.watch(trace_nan=True)
    gpu(-1.0).log()
    cudadbg.unwatch()
    gpu(-1.0).sqrt()
    error = failure(cudadbg.CheckError, cudadbg.flush)
    assert error.op == "log"
    assert "sqrt" not in str(error)
    assert not hasattr(torch.amp.GradScaler.scale, "__wrapped__")


@pytest.mark.child
def test_a_cell_shows_the_nan_that_it_displays():
    shell = pytest.importorskip("IPython").InteractiveShell.instance()
    shell.user_ns.update(cudadbg=cudadbg, x=gpu(-1.0, 1.0))
    shell.run_cell("cudadbg.watch(trace_nan=True);")
    shown = []
    for source in ("x.log()", "x.log().nan_to_num()"):
        with contextlib.redirect_stderr(io.StringIO()) as printed:
            assert shell.run_cell(source).success
        shown.append(printed.getvalue())
    assert "`log` made a NaN" in shown[0] and shown[1] == ""


def test_an_inner_block_leaves_its_ops_out():
    with cudadbg.watch(trace_nan=True):
        with cudadbg.watch(trace_nan=False):
            gpu(-1.0).log()
        gpu(-1.0).sqrt()
        assert failure(cudadbg.CheckError, cudadbg.flush).op == "sqrt"


@pytest.mark.sanitized
def test_a_graph_is_captured_untouched_and_its_nan_is_noticed_later():
    x, graph = gpu(1.0), torch.cuda.CUDAGraph()

    def run():
        with torch.cuda.graph(graph):
            y = x.log()
        graph.replay()
        assert y.item() == 0
        x.fill_(-1)
        graph.replay()
        y.cpu()

    assert "CUDA graphs are not traced" in str(caught(run))


@pytest.mark.slow
@pytest.mark.child
@versions.needs_guards
def test_compiled_code_stays_compiled_and_its_nan_is_noticed_later():
    from support import compiling

    function = torch.compile(lambda x: x.log() * 2, fullgraph=True)
    with compiling.watching(trace_nan=True):
        result, _ = compiling.triton_launches(function, gpu(1.0, 1.0))
        assert result.tolist() == [0, 0]
        cudadbg.flush()
        function(gpu(1.0, -1.0)).sum()
        error = failure(cudadbg.CheckError, cudadbg.flush)
    assert "TORCH_COMPILE_DISABLE=1" in str(error)
    assert error.born_at is None


@pytest.mark.slow
def test_a_failure_that_nothing_raised_fails_the_process(tmp_path):
    source = """
        import torch
        workers = torch.utils.data.DataLoader([1.0, -1.0], num_workers=1)
        results = [x.cuda().log() for x in workers]
    """
    (tmp_path / "script.py").write_text(source.replace("\n        ", "\n").strip())
    done = children.python("-m", "cudadbg", "run", "--trace-nan", "script.py", cwd=tmp_path)
    assert done.returncode == 1
    assert done.stderr.count("`log` made a NaN") == 1
    assert "line 3" in done.stderr
