"""A one-rank NCCL job under watch(). It has NCCL's streams and PyTorch's watchdog, but no peers."""

import os

import pytest

import cudadbg
from support import versions

torch = pytest.importorskip("torch")

from support.recording import body_line, fault_in, lines, ones  # noqa: E402

dist, F = torch.distributed, torch.nn.functional
pytestmark = [pytest.mark.gpu, pytest.mark.child]


def join():
    os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)


def train(labels):
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 4).cuda())
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    for _ in range(3):
        loss = F.cross_entropy(model(ones(2, 8)), torch.tensor(labels, device="cuda"))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@versions.needs_guards
@pytest.mark.parametrize("mode", ["checks", "defer", "sync"])
def test_a_job_trains_alike_and_survives_a_bad_label(mode):
    join()
    plain = train([0, 3])
    with cudadbg.watch(**{mode: True}):
        assert train([0, 3]) == plain
    with pytest.raises(cudadbg.CheckError) as caught, cudadbg.watch(**{mode: True}):
        train([0, 4])
    assert caught.value.value == 4
    assert train([0, 3]) == plain


def test_a_fault_between_collectives_has_its_line_among_the_candidates():
    # Or the watchdog would abort the process when it meets the fault.
    os.environ.update(TORCH_NCCL_ASYNC_ERROR_HANDLING="0", TORCH_NCCL_RETHROW_CUDA_ERRORS="0")
    join()
    x, gathered, bad = ones(), ones(), torch.tensor([1, 4], device="cuda")
    dist.all_gather_into_tensor(gathered, x + 1)
    assert gathered.tolist() == [2] * 4

    def run():
        dist.all_reduce(x)
        x.index_fill_(0, bad, 2)
        dist.all_gather_into_tensor(gathered, x)

    fault = fault_in(run)
    report = str(fault)
    assert fault.code == 710 and body_line(run, 2) in lines(fault.candidates), report


@pytest.mark.simulator
@pytest.mark.parametrize("grouped", [False, True])
def test_a_non_blocking_collective_is_marked_only_once_it_is_queued(grouped):
    import cudasim

    os.environ.update(TORCH_NCCL_ASYNC_ERROR_HANDLING="0", TORCH_NCCL_RETHROW_CUDA_ERRORS="0")
    os.environ.update(TORCH_NCCL_USE_COMM_NONBLOCKING="1")
    join()
    x = ones()
    dist.all_reduce(x)

    def run():
        dist.all_reduce_coalesced([x]) if grouped else dist.all_reduce(x)
        x * 2

    cudasim.fault_on("nccl")
    fault = fault_in(run)
    assert fault.origin.lineno == body_line(run) and "call ncclAllReduce" in str(fault)
