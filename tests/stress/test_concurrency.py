"""Threads, DataLoader workers, Ctrl-C, and exit with work in flight."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import cudadbg
from support import children, faults, producers, versions

gpu, simulator, child = pytest.mark.gpu, pytest.mark.simulator, pytest.mark.child


@gpu
@child
@versions.needs_guards
def test_eight_threads_with_their_own_streams():
    def work(number):
        with torch.cuda.stream(torch.cuda.Stream()):
            table = torch.ones(10, 2, device="cuda")
            good = torch.arange(10, device="cuda")
            bad = good + 100 * number
            actions = [
                lambda y: cudadbg.check_indices(y, 10),
                lambda y: F.embedding(y, table),
            ]
            found = []
            for action in actions * 15:
                action(good)
                cudadbg.check_indices(good, 10, defer=True)
                assert cudadbg.to_numpy(good).sum() == 45
                with pytest.raises(cudadbg.CheckError) as caught:
                    action(bad)
                found.append(caught.value.value)
            return set(found)

    with cudadbg.watch(), ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(1, 9))) == [{100 * number} for number in range(1, 9)]


class Checked(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, label):
        return cudadbg.check_targets(label, 3), cudadbg.health(timeout=60).status


@gpu
@child
@pytest.mark.parametrize(("method", "status"), [("fork", "forked"), ("spawn", "unused")])
def test_dataloader_workers(method, status):
    y = torch.tensor([9], device="cuda")
    with cudadbg.watch(defer=True):
        cudadbg.check_targets(y, 10, defer=True)
        loader = torch.utils.data.DataLoader(
            Checked(), num_workers=1, multiprocessing_context=method, pin_memory=True
        )
        seen = []
        with pytest.raises(cudadbg.CheckError, match="label = 3"):
            for label, statuses in loader:
                seen.append((cudadbg.to_device(label).item(), *statuses))
    assert seen == [(label, status) for label in range(3)]


def _leave_block(y):
    with cudadbg.watch():
        pass


def _guard(y):
    cudadbg.watch()
    y.gather(0, y)


def _gate(y):
    cudadbg.check_targets(y, 5, defer=True)
    torch.optim.SGD([torch.nn.Parameter(torch.ones(1))]).step()


def _fill_every_slot(y):
    for _ in range(9000):
        cudadbg.check_targets(y, 5, defer=True)


WAITS = {
    "check": lambda y: cudadbg.check_targets(y, 5),
    "flush": lambda y: (cudadbg.check_targets(y, 5, defer=True), cudadbg.flush()),
    "gate": _gate,
    "slots": _fill_every_slot,
    "guard": _guard,
    "block": _leave_block,
    "ensure_healthy": lambda y: cudadbg.ensure_healthy(),
    "health": lambda y: cudadbg.health(timeout=200),
    "to_numpy": lambda y: cudadbg.to_numpy(producers.CudaInterface(y)),
    "to_host": cudadbg.to_host,
    "to_device": lambda y: cudadbg.to_device(torch.ones(2)),
}


@simulator
@child
@pytest.mark.parametrize(
    "wait", [pytest.param(w, marks=[versions.needs_guards] * (w == "guard")) for w in WAITS]
)
def test_ctrl_c_ends_each_wait(wait):
    import cudasim

    y = torch.tensor([0, 1], device="cuda")
    WAITS[wait](y)  # so that the signal meets the wait, and not an import
    signal.signal(signal.SIGINT, signal.default_int_handler)
    gave_up = threading.Timer(30, cudasim.release)
    gave_up.start()
    with cudasim.hang_stream(), pytest.raises(KeyboardInterrupt):
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        WAITS[wait](y)
    assert gave_up.is_alive()
    gave_up.cancel()
    WAITS[wait](y)
    cudadbg.flush()


@gpu
@versions.needs_guards
def test_exit_with_work_in_flight(tmp_path):
    faults.extension_path()
    result = children.script(
        tmp_path,
        """
        import threading, time, torch, cudadbg
        from support import faults

        cudadbg.watch(defer=True)
        y, extension = torch.tensor([0, 1], device="cuda"), faults.extension()

        def forever(action):
            while True:
                action()

        for action in [
            lambda: extension.launch(b"harmless", None),
            lambda: cudadbg.check_targets(y, 5),
            lambda: cudadbg.check_targets(y, 5, defer=True),
            cudadbg.ensure_healthy,
        ]:
            action()
            threading.Thread(target=forever, args=[action], daemon=True).start()
        time.sleep(0.3)
        y.gather(0, y)
        """,
    )
    assert (result.returncode, result.stderr) == (0, "")


def test_a_check_at_exit_still_sees_the_negative_bit():
    code = """
import atexit, torch, cudadbg
plain = torch.tensor([1 + 2j]).imag
negated = torch.tensor([1 + 2j]).conj().imag

@atexit.register  # before cudadbg's own handler, so it runs after it
def check():
    print(cudadbg.check_range(plain, min=0).item(), cudadbg.check_range(negated, max=0).item())

check()
"""
    result = children.python("-c", code)
    assert (result.stdout, result.stderr) == ("2.0 -2.0\n" * 2, "")
