"""The types that a user's type checker sees. This is a test for mypy, which tools/lint runs.

An ignored error that stops happening fails too.
"""

from typing import assert_type

import numpy
import torch
from numpy.typing import NDArray

import cudadbg


def a_check_returns_its_arguments_type(
    tensor: torch.Tensor, weight: torch.nn.Parameter, array: NDArray[numpy.int64], ids: list[int]
) -> None:
    assert_type(cudadbg.check_targets(tensor, 10), torch.Tensor)
    assert_type(cudadbg.check_targets(array, numpy.int64(10)), NDArray[numpy.int64])
    assert_type(cudadbg.check_indices(ids, 10, allow_negative=True), list[int])
    assert_type(cudadbg.check_range(0.5, 0, 1), float)
    assert_type(cudadbg.check_finite(weight, name="weight"), torch.nn.Parameter)
    assert_type(cudadbg.check_targets(tensor, 10, defer=True), torch.Tensor)
    assert_type(cudadbg.safe_targets(tensor, 10), torch.Tensor)
    assert_type(cudadbg.safe_indices(tensor, 10), torch.Tensor)


def mistakes_are_caught(tensor: torch.Tensor) -> None:
    cudadbg.check_targets(tensor, 10.0)  # type: ignore[arg-type]
    cudadbg.check_targets(tensor, 10, -1)  # type: ignore[call-arg]
    cudadbg.check_finite(tensor).no_such_method()  # type: ignore[attr-defined]
