"""The checks in plain Python, and seeded cases to compare them on."""

import itertools
import math

import numpy as np

import cudadbg

INTEGERS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
FLOATS = ["float16", "bfloat16", "float32", "float64"]
DTYPES = [*INTEGERS, "bool", *FLOATS]

ACCEPTS = {
    "check_targets": lambda v, n_classes, ignore_index: 0 <= v < n_classes or v == ignore_index,
    "check_indices": lambda v, size, allow_negative: -size * allow_negative <= v < size,
    "check_range": lambda v, min, max: (
        v == v and (min is None or v >= min) and (max is None or v <= max)
    ),
    "check_finite": lambda v: math.isfinite(v),
}


def expected(values, shape, check, arguments):
    """None, or (value, index, count). `values` are Python numbers in row-major order."""
    indices = itertools.product(*map(range, shape))
    accepts = ACCEPTS[check]
    bad = [(v, i) for v, i in zip(values, indices, strict=True) if not accepts(v, **arguments)]
    return (repr(bad[0][0]), bad[0][1], len(bad)) if bad else None


def outcome(x, check, arguments):
    try:
        assert getattr(cudadbg, check)(x, **arguments) is x
    except cudadbg.CheckError as error:
        assert error.shape == tuple(x.shape)
        return repr(error.value), error.index, error.count
    return None


def rejected(values, low, high, exempt):
    return [not (low <= v <= high or v == exempt) for v in values]


def finding(values, low, high, exempt):
    """All that the core reports of a failure, in the order of `facts_of`, or None."""
    is_bad = rejected(values, low, high, exempt)
    if not any(is_bad):
        return None
    bad = list(itertools.compress(values, is_bad))
    numbers = [v for v in bad if v == v]
    good = [v for v in values if low <= v <= high and v != exempt]
    ranges = [(min(some), max(some)) if some else None for some in (numbers, good)]
    return is_bad.index(True), repr(bad[0]), len(bad), len(bad) - len(numbers), *ranges


def facts_of(found):
    if found is None:
        return None
    ranges = found.bad_range, found.good_range
    return found.position, repr(found.value), found.bad_count, found.nans, *ranges


def storage_dtype(dtype):
    return "uint16" if dtype == "bfloat16" else dtype


def values_of(array, dtype):
    if dtype == "bfloat16":
        array = (array.astype("uint32") << np.uint32(16)).view("float32")
    return np.ravel(array).tolist()


def array_of(values, dtype):
    if dtype == "bfloat16":
        return (np.array(values, "float32").view("uint32") >> 16).astype("uint16")
    return np.array(values, dtype)


def edge_values(rng, dtype):
    """Values at the edges of the dtype, and some anywhere in it."""
    stored = np.dtype(storage_dtype(dtype))
    if dtype == "bool":
        return np.array([False, True])
    anywhere = np.frombuffer(rng.randbytes(8 * stored.itemsize), stored)
    if dtype in INTEGERS:
        info = np.iinfo(dtype)
        edges = [
            info.min,
            info.max,
            -101,
            -100,
            -11,
            -10,
            -1,
            156,
            255,
            2**32 + 1,
            2**63,
            *range(12),
        ]
        edges = np.array([v for v in edges if info.min <= v <= info.max], dtype)
    else:
        wide = "float32" if dtype == "bfloat16" else dtype
        info = np.finfo(wide)
        edges = [0.0, -0.0, 0.1, 0.5, 1.0, -1.0, 1 + info.eps, info.max, info.min, math.inf]
        edges += [-math.inf, math.nan, -math.nan, info.smallest_subnormal, -info.smallest_subnormal]
        edges = np.array(edges, wide)
        if dtype == "bfloat16":
            edges = (edges.view("uint32") >> 16).astype("uint16")
    return np.concatenate([edges, anywhere])


def _rule(rng, dtype, numbers):
    checks = (
        ["check_range", "check_finite"] if dtype in FLOATS else ["check_targets", "check_range"]
    )
    check = rng.choice(checks + ["check_indices"] * (dtype in INTEGERS))
    size = rng.choice([1, 2, 10, 128, 256, 2**31, 2**32, 2**63])
    if check == "check_targets":
        return check, {"n_classes": size, "ignore_index": rng.choice([-100, -1, 255, 3, None])}
    if check == "check_indices":
        return check, {"size": rng.choice([size, size, 0]), "allow_negative": rng.random() < 0.5}
    if check == "check_finite":
        return check, {}
    bounds = [0, 1, -0.0, 0.1, 2.5, -7.5, 1e-320, 1e300, 2**53 + 1, -(2**70) - 1, 10**400]
    bounds += [v for v in numbers if v == v]
    bounds += [math.nextafter(v, rng.choice([-math.inf, math.inf])) for v in bounds[11:]]
    ends = sorted(rng.choices(bounds, k=2))
    low, high = (None if rng.random() < 0.2 else end for end in ends)
    return check, {"min": low, "max": high}


def case(rng, dtype, *, negative_strides):
    """Returns (base, view of base, check, arguments). Most values pass, so each bad one counts."""
    pool = edge_values(rng, dtype)
    numbers = values_of(pool, dtype)
    check, arguments = _rule(rng, dtype, numbers)
    good = [i for i, v in enumerate(numbers) if ACCEPTS[check](v, **arguments)] or [0]
    shape = [rng.choice([1, 2, 3, 5, 8]) for _ in range(rng.choice([0, 1, 1, 2, 3, 5]))]
    if 0 < len(shape) < 4:
        shape[rng.randrange(len(shape))] = rng.choice(
            [0, 7, 33, 130, 700, 9000 // math.prod(shape)]
        )
    offset = rng.randrange(17)
    picks = rng.choices(good, k=offset + math.prod(shape))
    for _ in range(rng.choice([0, 1, 1, 2, 20]) if picks else 0):
        spot = rng.choice([-1, min(offset, len(picks) - 1), rng.randrange(len(picks))])
        picks[spot] = rng.randrange(len(pool))
    base = pool[picks]
    view = base[offset:].reshape(shape)
    if shape and rng.random() < 0.5:
        steps = [1, 1, 2, 3] + [-1, -2] * negative_strides
        view = view[tuple(slice(rng.choice([None, 1]), None, rng.choice(steps)) for _ in shape)]
    if shape and negative_strides and rng.random() < 0.2:
        view = np.flip(view, rng.randrange(len(shape)))
    if rng.random() < 0.15:
        view = np.broadcast_to(view, (3, *view.shape))
    return base, view.transpose(rng.sample(range(view.ndim), view.ndim)), check, arguments
