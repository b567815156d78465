"""The host path, the device path and a plain Python oracle agree."""

import itertools
import random

import numpy as np
import pytest

import cudadbg
from cudadbg import _core
from cudadbg._arrays import adapt
from support import oracle, producers

pytestmark = [pytest.mark.sanitized, pytest.mark.every_processor, pytest.mark.shipped_ptx]

CASES = 150


def cases(dtype, **options):
    rng = random.Random(f"{dtype} {options}")
    verdicts = set()
    for _ in range(CASES):
        base, view, check, arguments = oracle.case(rng, dtype, **options)
        expected = oracle.expected(oracle.values_of(view, dtype), view.shape, check, arguments)
        verdicts.add(expected is None)
        yield base, view, check, arguments, expected
    assert verdicts == {True, False}


def offset_of(view, base):
    return (view.ctypes.data - base.ctypes.data) if view.size else 0


def as_dlpack(view, dtype, gpu_address=None):
    """Describes the same memory, or its like on the GPU, by hand: NumPy has no bfloat16."""
    strides = [stride // view.itemsize for stride in view.strides]
    code = {"bfloat16": 4, "bool": 6}.get(dtype, "iuf".find(dtype[0]))
    fields = {"code": code, "bits": 8 * view.itemsize, "device_type": 2 if gpu_address else 1}
    x = producers.Handmade(gpu_address or view.ctypes.data, view.shape, strides, **fields)
    x.shape = view.shape
    return x


@pytest.fixture(params=["portable", "avx2", "avx512"])
def simd(request):
    if not _core.choose_simd(request.param):
        pytest.skip(f"this processor has no {request.param}")
    yield
    _core.choose_simd(None)


@pytest.mark.parametrize("dtype", oracle.DTYPES)
def test_host(dtype, simd):
    for _, view, check, arguments, expected in cases(dtype, negative_strides=True):
        assert oracle.outcome(as_dlpack(view, dtype), check, arguments) == expected
        if dtype != "bfloat16":
            swapped = view.astype(view.dtype.newbyteorder())
            assert oracle.outcome(view, check, arguments) == expected
            assert oracle.outcome(swapped, check, arguments) == expected


@pytest.mark.parametrize("dtype", oracle.DTYPES)
def test_one_bad_value_is_found_at_every_place_and_alignment(dtype, simd):
    stored = np.dtype(oracle.storage_dtype(dtype))
    count = 5 * 64 // stored.itemsize + 3
    memory = np.zeros(count * stored.itemsize + 64, "uint8")
    for misalignment in (0, 1, 8, 40):
        x = memory[misalignment:][: count * stored.itemsize].view(stored)
        for i in range(count):
            x[i] = 1
            assert oracle.outcome(as_dlpack(x, dtype), "check_range", {"max": 0})[1:] == ((i,), 1)
            x[i] = 0


@pytest.mark.parametrize("dtype", ["int64", "float32"])
def test_nothing_is_missed_where_the_parts_of_a_long_array_meet(dtype, simd):
    """From 8 MiB, an array is read as four parts that end on a KiB, and a short remainder."""
    memory = np.zeros((8 << 20) + 192, "uint8")
    x = memory[-memory.ctypes.data % 64 :][: (8 << 20) + 104].view(dtype)
    ends = [2048 * quarter - back for quarter in range(1, 5) for back in range(6)]
    places = [1024 * end // x.itemsize + side for end in ends for side in (-1, 0)]
    assert oracle.outcome(x, "check_range", {"max": 0}) is None
    for i in [0, *places, x.size - 1]:
        x[i] = 1
        assert oracle.outcome(x, "check_range", {"max": 0})[1:] == ((i,), 1)
        x[i] = 0


def upload(base, dtype):
    import torch

    raw = torch.from_numpy(np.concatenate([base.view("uint8"), np.zeros(8, "uint8")]))
    return [memory.view(getattr(torch, dtype)) for memory in (raw, raw.cuda())]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", oracle.DTYPES)
def test_tensors(dtype):
    for base, view, check, arguments, expected in cases(dtype, negative_strides=False):
        strides = [stride // view.itemsize for stride in view.strides]
        for memory in upload(base, dtype):
            x = memory.as_strided(view.shape, strides, offset_of(view, base) // view.itemsize)
            assert oracle.outcome(x, check, arguments) == expected, x.device


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["int8", "uint16", "float32", "int64"])
def test_negative_strides_on_the_device(dtype):
    for base, view, check, arguments, expected in cases(dtype, negative_strides=True):
        _, memory = upload(base, "uint8")
        data = (memory.data_ptr() + offset_of(view, base), False)
        x = producers.CudaInterface(
            memory, data=data, shape=view.shape, strides=view.strides, typestr=view.dtype.str
        )
        x.shape = view.shape
        assert oracle.outcome(x, check, arguments) == expected


VECTOR_BYTES = 16
WARP = 32
# One warp takes this many vectors, vector v going to thread v % 32. Its first 16 threads take one
# step of four vectors, and the others three steps of one.
VECTORS = 3 * WARP + 16
# A vector from each part of the long step, and one from a short step.
SAMPLED_VECTORS = [0, WARP, 2 * WARP, 3 * WARP, 2 * WARP + 20]
# For each loop, the bytes by which the array and its copy are past an aligned address.
LOOPS = {"check": (0, None), "copy": (0, 0), "shifted copy": (8, 0)}
WIDTHS = ["int8", "int16", "int32", "int64"]
KINDS = _core.KIND_SIGNED | _core.KIND_UNSIGNED | _core.KIND_BOOL | _core.KIND_FLOAT
SUBSTITUTE = 1
MARGIN = 32


def lanes_of(dtype):
    return VECTOR_BYTES // np.dtype(oracle.storage_dtype(dtype)).itemsize


def with_margins(array, offset):
    filler = np.full(MARGIN + offset, 0x7F, "uint8")
    return np.concatenate([filler, array.ravel().view("uint8"), filler[:MARGIN]])


def run_on_device(base, dtype, rule, offset, copy_offset, view=None):
    """The facts of the failure, and the copy's bytes with their margins, if there is a copy."""
    import torch

    view = base if view is None else view
    memory = torch.from_numpy(with_margins(base, offset)).cuda()
    x = as_dlpack(view, dtype, memory.data_ptr() + MARGIN + offset + offset_of(view, base))
    if copy_offset is None:
        return oracle.facts_of(_core.check(adapt.adapt(x), _core.CheckSpec(KINDS, *rule))), None
    blank = np.full(view.nbytes, 0xEE, "uint8").view(view.dtype).reshape(view.shape)
    target = torch.from_numpy(with_margins(blank, copy_offset)).cuda()
    copy = as_dlpack(blank, dtype, target.data_ptr() + MARGIN + copy_offset)
    found = _core.check(
        adapt.adapt(x), _core.CheckSpec(KINDS, *rule), False, adapt.adapt(copy), SUBSTITUTE
    )
    return oracle.facts_of(found), target.cpu().numpy()


def compare_on_device(base, dtype, rule, offset, copy_offset, view=None):
    """Holds one launch to the oracle, and returns the facts. `rule` is (low, high, exempt)."""
    facts, copied = run_on_device(base, dtype, rule, offset, copy_offset, view)
    elements = np.ravel(base if view is None else view)
    values = oracle.values_of(elements, dtype)
    assert facts == oracle.finding(values, *rule)
    if copied is not None:
        safe = elements.copy()
        safe[oracle.rejected(values, *rule)] = oracle.array_of(SUBSTITUTE, dtype)
        assert np.array_equal(copied, with_margins(safe, copy_offset))
    return facts


def good_values(count, dtype):
    """Values from 40 to 60, in no order, so that a copy shows one that has moved."""
    return oracle.array_of(np.random.default_rng(count).integers(40, 61, count), dtype)


def lane_places(dtype, loop):
    """Every lane of the sampled vectors. A shifted copy's first vector starts 16 bytes in."""
    lanes = lanes_of(dtype)
    head = lanes if loop == "shifted copy" else 0
    return [head + vector * lanes + lane for vector in SAMPLED_VECTORS for lane in range(lanes)]


@pytest.mark.gpu
@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("dtype", WIDTHS)
def test_one_bad_value_is_found_in_every_lane_on_the_device(dtype, loop):
    for place, bad in itertools.product(lane_places(dtype, loop), (0, 61)):
        x = good_values(VECTORS * lanes_of(dtype), dtype)
        x[place] = bad
        assert compare_on_device(x, dtype, (40, 60, None), *LOOPS[loop])[0] == place


@pytest.mark.gpu
@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("dtype", [*WIDTHS, "uint8", "uint16"])
def test_the_good_range_leaves_out_the_exempt_value_in_every_lane(dtype, loop):
    """The exempt value is inside the bounds, or a thread that counted it would merely look again.
    It, the extremes and the bad value each go to a thread of their own."""
    lanes = lanes_of(dtype)
    for place in lane_places(dtype, loop):
        exempt = 3 if (place + place // (WARP * lanes)) % 2 else 99
        x = good_values(VECTORS * lanes, dtype)
        x[[place, place + lanes, place + 2 * lanes, 30 * lanes]] = exempt, 10, 90, 101
        assert compare_on_device(x, dtype, (2, 100, exempt), *LOOPS[loop])[-1] == (10, 90)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", oracle.INTEGERS)
def test_a_value_one_bit_from_the_exempt_one_is_bad(dtype):
    lanes = lanes_of(dtype)
    exempt = np.array(-100).astype(dtype)
    rule = (0, 5, int(exempt))
    for bit, loop in zip(range(8 * exempt.itemsize), itertools.cycle(LOOPS)):
        x = np.full(VECTORS * lanes, exempt)
        # One for each thread, since a thread that finds any looks at all of its own again.
        places = [(i + i % 3 * WARP) * lanes + (i + bit) % lanes for i in range(WARP)]
        x[places] ^= np.array(1 << bit, "uint64").astype(dtype)
        assert compare_on_device(x, dtype, rule, *LOOPS[loop])[2:] == (
            WARP,
            0,
            (x[places[0]],) * 2,
            None,
        )


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", WIDTHS)
def test_heads_and_tails_at_every_alignment_on_the_device(dtype):
    lanes = lanes_of(dtype)
    size = VECTOR_BYTES // lanes
    rng = random.Random(dtype)
    offsets = range(0, VECTOR_BYTES, size)
    for offset, copy_offset in itertools.product(offsets, [None, *offsets]):
        short = rng.randint(1, 3 * lanes)
        for count in (short, short + 4 * lanes):
            x = good_values(count, dtype)
            assert compare_on_device(x, dtype, (40, 60, None), offset, copy_offset) is None
            x[rng.randrange(count)] = 61
            assert compare_on_device(x, dtype, (40, 60, None), offset, copy_offset)
    for offset, copy_offset in itertools.product(offsets, [None, 0]):
        for place in range(4 * lanes):
            x = good_values(4 * lanes, dtype)
            x[place] = 39
            assert compare_on_device(x, dtype, (40, 60, None), offset, copy_offset)[0] == place


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", oracle.DTYPES)
def test_all_that_a_failure_reports_on_the_device(dtype):
    """Values from the whole dtype. Most arrays fill a few warps, and every tenth three blocks."""
    rng = random.Random(dtype)
    lanes = lanes_of(dtype)
    failures = 0
    for trial in range(30):
        pool = oracle.edge_values(rng, dtype)
        numbers = oracle.values_of(pool, dtype)
        low, high = sorted(rng.choices([v for v in numbers if v == v], k=2))
        rule = (low, high, rng.choice([None, *numbers]) if dtype in oracle.INTEGERS else None)
        is_bad = np.array(oracle.rejected(numbers, *rule))
        good, bad = pool[~is_bad], pool[is_bad]
        count = rng.randrange(lanes) + lanes * (rng.randint(90, 300) if trial % 10 else 2700)
        # Each other value is there once, so that a thread which loses it changes the result.
        x = np.full(count, rng.choice(good))
        others = [*good, *rng.sample(list(bad), min(len(bad), rng.choice([0, 1, 1, 3, 9])))]
        x[rng.sample(range(count), len(others))] = others
        offset = rng.randrange(lanes) * x.itemsize
        facts = compare_on_device(x, dtype, rule, offset, [None, offset, 0][trial % 3])
        failures += facts is not None
    assert 0 < failures < 30


@pytest.mark.gpu
@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("dtype", WIDTHS)
def test_an_array_that_takes_the_whole_gpu_more_than_two_steps(dtype, loop):
    import torch

    threads = torch.cuda.get_device_properties(0).multi_processor_count * 4 * 256
    lanes = lanes_of(dtype)
    x = good_values((9 * threads + 5) * lanes + 1, dtype)
    # In the second step of four vectors, and in the step of one that follows it.
    bad = [(4 * threads + 7) * lanes, (9 * threads - 300) * lanes + 1]
    x[[*bad, (7 * threads + 600) * lanes, (8 * threads + 900) * lanes]] = 101, -1, 10, 90
    facts, copied = run_on_device(x, dtype, (2, 100, None), *LOOPS[loop])
    assert facts == (bad[0], "101", 2, 0, (-1, 101), (10, 90))
    x[bad] = SUBSTITUTE
    assert loop == "check" or np.array_equal(copied, with_margins(x, 0))


@pytest.mark.simulator
@pytest.mark.parametrize("dtype", WIDTHS)
def test_a_shifted_copy_reads_nothing_past_the_end_of_the_array(dtype):
    """The simulator faults on the first byte past an allocation, and this one ends mid-vector."""
    import torch
    from cudasim import raw

    target = torch.empty(104, dtype=torch.uint8, device="cuda")
    memory = raw.upload([0] * 13)
    size = np.dtype(dtype).itemsize
    for offset in range(size, VECTOR_BYTES, size):
        like = np.zeros((104 - offset) // size, dtype)
        x = adapt.adapt(as_dlpack(like, dtype, memory + offset))
        copy = adapt.adapt(as_dlpack(like, dtype, target.data_ptr()))
        assert _core.check(x, _core.CheckSpec(KINDS, 0, 0, None), False, copy, SUBSTITUTE) is None
    raw.call("cuMemFree_v2", memory)


ARRANGEMENTS = {
    "transposed": lambda x: x.T,
    "permuted": lambda x: x.transpose(1, 0, 2),
    "reversed": np.flip,
    "flipped inside": lambda x: x[..., ::-1],
    "flipped outside": lambda x: x[::-1],
    "with gaps": lambda x: x[..., 1:],
    "broadcast": lambda x: np.broadcast_to(x[0], x.shape),
}


@pytest.mark.gpu
@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
@pytest.mark.parametrize("dtype", WIDTHS)
def test_a_safe_copy_is_row_major_whatever_the_layout(dtype, arrangement):
    x = good_values(3 * 5 * 37, dtype).reshape(3, 5, 37)
    view = ARRANGEMENTS[arrangement](x)
    for offset in (0, 8):
        assert compare_on_device(x, dtype, (40, 60, -100), offset, 0, view) is None
    x[0, 1, 2], x[0, 4, 36], x[2, 3, 20] = 61, -100, -99
    for offset in (0, 8):
        assert compare_on_device(x, dtype, (40, 60, -100), offset, 0, view)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", WIDTHS)
def test_safe_targets_of_a_slice(dtype):
    import torch

    labels = good_values(1000, dtype)
    labels[[0, 500, 501]] = 99, 61, -100
    copy = cudadbg.safe_targets(torch.from_numpy(labels).cuda()[1:], 61)
    with pytest.raises(cudadbg.CheckError, match="from 40 to 61") as caught:
        cudadbg.flush()
    assert (caught.value.index, caught.value.count) == ((499,), 1)
    labels[500] = -100
    assert copy.cpu().tolist() == labels[1:].tolist()


@pytest.mark.gpu
def test_a_copy_that_is_not_aligned_to_its_elements_is_refused():
    with pytest.raises(_core.Refusal, match="misaligned"):
        run_on_device(good_values(100, "int32"), "int32", (40, 60, None), 0, 2)
