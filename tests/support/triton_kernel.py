"""The tests' Triton kernels."""

import triton
import triton.language as tl


@triton.jit
def store_at(pointer, offset):
    tl.store(pointer + offset, 1.0)


@triton.jit
def look_up(table, ids, out, size, count: tl.constexpr):
    places = tl.arange(0, count)
    chosen = tl.load(ids + places)
    tl.device_assert(chosen < size, "id < size")
    tl.store(out + places, 2 * tl.load(table + chosen))


@triton.jit
def multiply(a, b, product, depth: tl.constexpr):
    """(32, depth) times (depth, 32)."""
    i = tl.arange(0, 32)
    total = tl.zeros((32, 32), product.dtype.element_ty)
    for k in range(0, depth, 32):
        left = tl.load(a + i[:, None] * depth + k + i[None, :])
        right = tl.load(b + (k + i[:, None]) * 32 + i[None, :])
        total = tl.dot(left, right, total, out_dtype=product.dtype.element_ty)
    tl.store(product + i[:, None] * 32 + i[None, :], total)
