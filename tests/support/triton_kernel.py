"""A Triton kernel that writes wherever it is told to."""

import triton
import triton.language as tl


@triton.jit
def store_at(pointer, offset):
    tl.store(pointer + offset, 1.0)
