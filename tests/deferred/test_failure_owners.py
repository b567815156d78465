"""A guard's deferred failure reaches its own optimizer step, and no other request."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import cudadbg
from cudadbg import CheckError
from support import versions

pytestmark = [pytest.mark.gpu, pytest.mark.child, versions.needs_guards]


class Trainer:
    def __init__(self):
        cudadbg.watch(defer=True)
        self.table = torch.nn.Embedding(5, 2).cuda()
        self.optimizer = torch.optim.SGD(self.table.parameters(), lr=1)

    def forward(self, index):
        loss = self.table(torch.tensor([index], device="cuda")).sum()
        torch.cuda.synchronize()  # so that any later call could raise it
        return loss

    def assert_step_is_stopped(self):
        with pytest.raises(CheckError, match=r"(?s)= 9.*was stopped"):
            self.optimizer.step()
        self.optimizer.step()


@pytest.mark.parametrize("call", ["guard", "transfer", "check", "failing check"])
def test_a_request_between_backward_and_the_step_does_not_take_it(call):
    trainer, ids = Trainer(), torch.tensor([1], device="cuda")
    trainer.forward(9).backward()
    with torch.no_grad():
        if call == "guard":
            trainer.table(ids)
        elif call == "transfer":
            cudadbg.to_host(ids)
        elif call == "check":
            cudadbg.check_indices(ids, 5)
        else:
            with pytest.raises(CheckError, match="= 1") as caught:
                cudadbg.check_indices(ids, 1)
            assert "= 9" not in str(caught.value)
    trainer.assert_step_is_stopped()


def test_a_metric_that_fails_on_the_same_value_does_not_leave_it_for_the_next_batch():
    trainer = Trainer()
    trainer.forward(9)
    with torch.no_grad(), pytest.raises(CheckError, match="= 9"):
        cudadbg.check_indices(torch.tensor([9], device="cuda"), 5)
    trainer.optimizer.step()


def test_a_forward_pass_in_a_worker_thread_stops_the_step_among_several_optimizers():
    trainer = Trainer()
    with ThreadPoolExecutor(1) as pool:
        _another = pool.submit(Trainer).result()
        pool.submit(trainer.forward, 9).result().backward()
        trainer.assert_step_is_stopped()


def test_a_flush_in_another_thread_does_not_let_the_step_through():
    trainer = Trainer()
    trainer.forward(9).backward()
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(cudadbg.flush).exception().value == 9
    trainer.assert_step_is_stopped()


def test_the_end_of_another_threads_block_does_not_take_it():
    def request():
        with cudadbg.watch(defer=True):
            pass

    trainer = Trainer()
    trainer.forward(9).backward()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(request).result()
    trainer.assert_step_is_stopped()


def test_a_thread_that_has_stepped_keeps_its_own():
    ours, theirs = Trainer(), Trainer()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(theirs.optimizer.step).result()
        pool.submit(theirs.forward, 9).result()
        ours.optimizer.step()
        pool.submit(theirs.assert_step_is_stopped).result()


def test_a_later_op_does_not_take_it_from_the_step():
    """That op may be in a helper that catches exceptions, or belong to the next, good, batch."""
    trainer = Trainer()
    trainer.forward(9).backward()
    trainer.forward(1).backward()
    trainer.assert_step_is_stopped()


def test_raised_anywhere_else_it_says_to_zero_the_gradients():
    trainer = Trainer()
    trainer.forward(9).backward()
    with pytest.raises(CheckError, match="zero the gradients"):
        cudadbg.flush()


def test_a_thread_that_serves_requests_beside_an_optimizer_waits():
    trainer = Trainer()
    with ThreadPoolExecutor(1) as pool:
        errors = [pool.submit(trainer.forward, index).exception() for index in (1, 9, 2)]
    assert [error and error.value for error in errors] == [None, 9, None]
    trainer.optimizer.step()


def test_a_failed_replay_for_inference_leaves_the_scaler_alone():
    trainer, scaler, graph = Trainer(), torch.amp.GradScaler(init_scale=4), torch.cuda.CUDAGraph()
    ids = torch.tensor([9], device="cuda")
    with torch.no_grad(), torch.cuda.graph(graph):
        trainer.table(ids)
    scaler.scale(trainer.forward(1)).backward()
    scaler.unscale_(trainer.optimizer)
    with pytest.raises(CheckError):
        graph.replay()
    scaler.step(trainer.optimizer)
    assert trainer.table.weight.grad[1].tolist() == [1, 1]
