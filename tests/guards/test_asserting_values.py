"""Which values kill the context, also where the CPU's rule differs from CUDA's.

On the simulator this holds layer 3 to the table. Only a real GPU can show the table to be wrong.
"""

import math

import pytest

from support import SIMULATED, children, versions

torch = pytest.importorskip("torch")
F, aten = torch.nn.functional, torch.ops.aten

if SIMULATED:
    import cudasim

pytestmark = [pytest.mark.gpu, pytest.mark.child(unless_simulated=True)]

WIDE = 2**32 + 1  # 1, once narrowed
FAR = 2**40


def t(*values, dtype=None):
    return torch.tensor(values, dtype=dtype, device="cuda")


def ones(*shape, dtype=None):
    return torch.ones(shape, dtype=dtype, device="cuda")


def deterministic(function):
    def call(value):
        torch._C._set_deterministic_algorithms(True)
        try:
            return function(value)
        finally:
            torch._C._set_deterministic_algorithms(False)

    return call


def scatter_add(v):
    return ones(4).scatter_add(0, t(v), ones(1))


def index_add(v):
    return ones(4).index_add(0, t(v), ones(1), alpha=2)


def index_copy(v):
    return ones(4).index_copy(0, t(v), ones(1))


def nll_loss2d(v, reduction):
    return F.nll_loss(ones(1, 4, 1, 1), t([[v]]), reduction=reduction)


def ctc_loss(v):
    return F.ctc_loss(ones(5, 1, 4), t([1, v, 99]), [5], [2], reduction="sum")


def fractional_backward(v):
    arguments = ones(1, 1, 1, 1), ones(1, 1, 2, 2), [2, 2], [1, 1], t([[[v]]])
    return aten.fractional_max_pool2d_backward(*arguments)


def segments(v):
    return torch.segment_reduce(ones(4, 2), "sum", offsets=t(0, 2, v))


# The kernel of PyTorch 2.11 does not wrap a negative id.
RENORM_WRAPS = [] if versions.torch_is_before((2, 14)) else [-4]
# The call, values that CUDA accepts, and values on which it asserts.
ASSERTS = {
    "index": (lambda v: ones(4)[t(v)], [-4, 3], [-5, 4, WIDE]),
    "index rows": (lambda v: ones(4, 64)[t(v)], [-4, 3], [-5, 4]),
    "index after mask": (lambda v: ones(2, 3, 4)[ones(2, 3).bool(), t(v)], [3], [4]),
    "index of nothing": (lambda v: ones(4, 0)[t(v)], [9], []),
    "index_put": (lambda v: ones(4).index_put((t(v),), ones(1)), [-4, 3], [-5, 4]),
    "index_put sorted": (lambda v: ones(4).index_put((t(v),), ones(1), True), [-4, 3], [-5, 4]),
    "index_select": (lambda v: ones(4).index_select(0, t(v)), [3, WIDE], [-1, 4]),
    "index_select many": (lambda v: ones(4).index_select(0, t(*[v] * 17)), [3], [-1, 4, WIDE]),
    "embedding": (lambda v: F.embedding(t(*[v] * 17), ones(4, 64), -1), [3], [-1, 4]),
    "embedding of nothing": (lambda v: F.embedding(t(v), ones(4, 0)), [9], []),
    "renorm": (
        lambda v: torch.embedding_renorm_(ones(4, 2), t(v), 1.0, 2.0),
        [3, *RENORM_WRAPS],
        [-5, 4],
    ),
    "gather": (lambda v: ones(4).gather(0, t(v)), [3], [-1, 4]),
    "scatter": (lambda v: ones(4).scatter(0, t(v), ones(1)), [3], [-1, 4]),
    "scatter value": (deterministic(lambda v: ones(4).scatter_(0, t(v), 2)), [3], [-1, 4]),
    "scatter_add": (scatter_add, [3], [-1, 4]),
    "scatter_add deterministic": (deterministic(scatter_add), [-4, 3], [-5, 4]),
    "scatter_reduce": (lambda v: ones(4).scatter_reduce(0, t(v), ones(1), "amax"), [3], [-1, 4]),
    "index_add": (index_add, [3, WIDE], [-1, 4]),
    "index_add deterministic": (deterministic(index_add), [-4, 3], [-5, 4, WIDE]),
    "index_reduce": (lambda v: ones(4).index_reduce(0, t(v), ones(1), "prod"), [WIDE], [-1, 4]),
    "index_copy": (index_copy, [3], [-1, 4]),
    "index_copy deterministic": (deterministic(index_copy), [-4], [-5, 4]),
    "index_fill": (lambda v: ones(4).index_fill(0, t(v), 2), [-4, 3], [-5, 4]),
    "take": (lambda v: ones(2, 2).take(t(v)), [-4, 3], [-5, 4]),
    "put": (lambda v: ones(2, 2).put_(t(v), ones(1)), [-4, 3], [-5, 4]),
    "take_along_dim": (lambda v: ones(4).take_along_dim(t(v), 0), [-9, 9], []),
    "one_hot": (lambda v: F.one_hot(t(v), 4), [3], [-1, 4]),
    "masked_scatter": (lambda v: ones(2, 2).masked_scatter(t(True, False), ones(v)), [2, 3], [1]),
    "sparse": (lambda v: ones(4).to_sparse().index_select(0, t(v)), [-4, 3], [-5, 4]),
    "cross_entropy": (lambda v: F.cross_entropy(ones(1, 4), t(v)), [3, -100], [-1, 4, WIDE]),
    "byte targets": (lambda v: F.nll_loss(ones(1, 4), t(v, dtype=torch.uint8)), [3], [156]),
    "nll_loss2d": (lambda v: nll_loss2d(v, "mean"), [3, -100, WIDE], [-1, 255]),
    "nll_loss2d unreduced": (lambda v: nll_loss2d(v, "none"), [3], [WIDE]),
    "bce": (lambda v: F.binary_cross_entropy(t(v), t(0.5)), [-0.0, 1.0], [1.1, math.nan]),
    "bce target": (lambda v: F.binary_cross_entropy(t(0.5), t(v)), [1.0], [-0.1]),
    "multi_margin": (lambda v: F.multi_margin_loss(ones(1, 4), t(v)), [3, WIDE], [-1, 4]),
    "bag": (lambda v: F.embedding_bag(t(0, v), ones(4, 2), t(0)), [3], [-1, 4]),
    "bag offsets": (lambda v: F.embedding_bag(t(0, 1), ones(4, 2), t(7, v)), [0, 2], [-1, 3]),
    "unpool2d": (lambda v: F.max_unpool2d(ones(1, 1, 1), t([[v]]), 2), [3, WIDE], [-1, 4]),
    "unpool3d": (lambda v: F.max_unpool3d(ones(1, 1, 1, 1), t([[[v]]]), 2), [7], [8, WIDE]),
    "repeats": (lambda v: torch.repeat_interleave(t(3, v), output_size=4), [1], [0, 2]),
    "negative repeats": (lambda v: torch.repeat_interleave(t(4 - v, v), output_size=4), [0], [-1]),
    "segments": (segments, [2, 4], [1]),
    "fractional": (fractional_backward, [3], [-1, 4]),
    "multinomial": (lambda v: t(0.0, v).multinomial(1), [5.0], [0.0, -1.0, math.inf, math.nan]),
    "replacement": (lambda v: t(v, v).half().multinomial(2, True), [3e4], [0.0, -1.0, 4e4]),
    "bernoulli": (lambda v: t(v).bernoulli(), [0.0, 1.0], [1.1, math.nan]),
    "bernoulli cast": (lambda v: ones(1).bernoulli_(t(v, dtype=torch.double)), [1 + 1e-12], [1.1]),
    "poisson": (lambda v: torch.poisson(t(v)), [0.0], [-1.0, math.nan]),
    "normal": (lambda v: torch.normal(ones(1), t(v)), [0.0], [-1.0, math.nan]),
    "assert": (lambda v: torch._assert_async(t(v), "message"), [1.0, math.nan], [0.0]),
}
# CUDA checks nothing here, and goes out of bounds.
OVERRUNS = {
    "multilabel": (lambda v: F.multilabel_margin_loss(ones(1, 2), t([v, 9 - v])), [-7], [1, 2]),
    "ctc": (ctc_loss, [0, 3], [-1, 4, FAR]),
    "embedding backward": (
        lambda v: aten.embedding_dense_backward(ones(1, 2), t(v), 4, -1, False),
        [3],
        [4, FAR],
    ),
    "segments beyond": (segments, [], [5, FAR]),
}
MARKS = {
    "normal": versions.needs_normal_assert,
    "take_along_dim": versions.needs_torch(2, 10, "take_along_dim's wrapping of any index"),
}
TABLE = ASSERTS | OVERRUNS


def case(name, values):
    """By name, since a lambda cannot be sent to a child. Each value comes with its error, or 0."""
    code, (_, _, bad) = 710 if name in ASSERTS else 700, TABLE[name]
    steps = [(value, code * (value in bad)) for value in values]
    return pytest.param(name, steps, id=f"{name} {values[-1]}", marks=MARKS.get(name, ()))


def each_value():
    return [case(name, [v]) for name, (_, good, bad) in TABLE.items() for v in (*good, *bad)]


def each_bad_value_after_the_good():
    """A real context takes long to make, and the good values leave it usable."""
    return [
        case(name, values)
        for name, (_, good, bad) in TABLE.items()
        for values in [[*good, value] for value in bad] or [good]
    ]


@pytest.fixture(autouse=True)
def revived():
    yield
    if SIMULATED:
        cudasim.revive()


def error_after_waiting():
    try:
        torch.cuda.synchronize()
    except torch.AcceleratorError as error:
        return error.error_code
    return 0


def outcome(name, value):
    """The sticky error or 0, whichever call notices it. An error of the host's is raised."""
    function, _, _ = TABLE[name]
    try:
        function(value)
    except RuntimeError:
        if not error_after_waiting():
            raise
    return error_after_waiting()


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize(("name", "steps"), each_bad_value_after_the_good())
def test_values_kill_the_context_or_not(name, steps):
    for value, code in steps:
        seen = outcome(name, value)
        # A real GPU notices an overrun only if it leaves the block that the allocator shares out.
        may_go_unnoticed = code == 700 and value != FAR and not SIMULATED
        assert seen in ((0, code) if may_go_unnoticed else (code,))


@pytest.mark.simulator
@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize(("name", "steps"), each_value())
@pytest.mark.usefixtures("late_faults")
def test_no_op_waits_for_its_own_fault(name, steps):
    (function, _, _), [(value, code)] = TABLE[name], steps
    function(value)
    assert cudasim.context_error() == 0
    assert error_after_waiting() == code


@pytest.mark.simulator
def test_a_case_runs_in_a_child_as_it_does_on_hardware():
    assert [children.call(outcome, "index", value) for value in (3, 4)] == [0, 710]


def test_a_wrapped_or_narrowed_index_reaches_cudas_element():
    assert deterministic(scatter_add)(-1).tolist() == [1, 1, 1, 2]
    assert index_add(WIDE).tolist() == [1, 3, 1, 1]


# The call, and what its message says.
HOST_ERRORS = {
    "float index": (lambda: ones(4).gather(0, ones(1)), "Expected dtype"),
    "too few targets": (lambda: F.nll_loss(ones(2, 4), t(9)), "batch_size"),
    "index of an empty tensor": (lambda: ones(0)[t(0)], "out of bounds"),
    "0-dim index": (lambda: ones(4)[torch.tensor(4, device="cuda")], "out of bounds"),
    "repeats": (lambda: torch.repeat_interleave(t(2, -1)), "negative"),
    "bincount": (lambda: t(-1).bincount(), "non-negative"),
}


@pytest.mark.parametrize("name", HOST_ERRORS)
def test_host_errors_stay_host_errors(name):
    function, message = HOST_ERRORS[name]
    with pytest.raises((RuntimeError, IndexError, ValueError), match=message):
        function()
    assert (ones(4)[t(1)].item(), error_after_waiting()) == (1, 0)
