"""isolated(). Functions are nested, so that they travel by value as a cell's do."""

import contextlib
import io
import os
import pickle
import signal
import subprocess
import sys
import textwrap
import threading
import time
import traceback
from pathlib import Path

import numpy as np
import pytest

import cudadbg
from cudadbg import CheckError, DeviceFault, isolated
from cudadbg._isolate import lifetime
from support import children, faults, next_line

for needed in ("cloudpickle", "tblib", "tqdm"):
    pytest.importorskip(needed, reason=f"needs {needed}")

gpu, child = pytest.mark.gpu, pytest.mark.child


def is_running(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def test_arguments_are_copies_and_the_process_is_another():
    def grow(items, *, fn):
        items.append(fn)
        return os.getpid(), items, sys.argv

    items = [1]
    before = len(os.listdir("/proc/self/fd"))
    pid, grown, argv = isolated(grow, items, fn=2)
    assert (items, grown, argv) == ([1], [1, 2], sys.argv)
    assert pid != os.getpid() and not is_running(pid)
    assert len(os.listdir("/proc/self/fd")) <= before


def test_a_call_in_place_of_a_function_is_explained():
    with pytest.raises(TypeError, match=r"not NoneType. Write isolated\(train, data\)"):
        isolated(None)


def test_a_script_with_no_main_guard_runs_once_and_keeps_its_classes(tmp_path):
    (tmp_path / "helper.py").write_text("VALUE = 5")
    source = """
        import dataclasses, enum, functools, multiprocessing, pickle
        import cudadbg, helper

        print("started")
        SCALE = 2

        class Colour(enum.Enum):
            RED = 1

        @dataclasses.dataclass
        class Box:
            size: int
            def scaled(self):
                return self.size * SCALE

        @functools.cache
        def fibonacci(n):
            return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

        def in_worker(box, queue):
            queue.put(Box(box.scaled()))

        def work(box):
            spawn = multiprocessing.get_context("spawn")
            queue = spawn.SimpleQueue()
            worker = spawn.Process(target=in_worker, args=(pickle.loads(pickle.dumps(box)), queue))
            worker.start()
            worker.join()
            assert worker.exitcode == 0
            return queue.get(), Colour.RED, fibonacci(10) + helper.VALUE

        box, colour, number = cudadbg.isolated(work, Box(3))
        SCALE = 10
        print(box == Box(6), box.scaled(), colour is Colour.RED, number)
    """
    result = children.script(tmp_path, source)
    assert (result.stdout, result.stderr) == ("started\nTrue 60 True 60\n", "")


def test_arrays_of_every_layout_arrive_equal_and_writable():
    base = np.arange(120_000).reshape(300, 400)
    records = np.zeros(20_000, [("a", "i2"), ("b", "f8")])
    records["a"] = 7
    arrays = [base, base.T, base[::-2, 1::3], base.astype(">f4"), base.astype("M8[s]"), records]
    arrays += [base.astype("U7"), base.astype(object), base[:0], np.ma.masked_less(base, 5)]
    arrays.append(np.broadcast_to(base[0], base.shape))
    *back, again = isolated(lambda x: x, [*arrays, base])
    for sent, got in zip(arrays, back, strict=True):
        assert type(got) is type(sent) and got.dtype == sent.dtype and got.flags.writeable
        assert np.array_equal(got, sent)
    assert again is back[0] and back[1].flags.f_contiguous


def test_output_and_bars_stream_while_it_runs(tmp_path, monkeypatch):
    class Cell(io.StringIO):
        def write(self, text):
            assert threading.current_thread() is caller
            count = super().write(text)
            if "1/2" in self.getvalue():
                (tmp_path / "seen").touch()
            return count

    def talk():
        from tqdm.notebook import tqdm

        print("héllo")
        os.write(1, b"native out \xff\n")
        os.write(2, b"native err\n")
        for step in tqdm(range(2), mininterval=0):
            deadline = time.monotonic() + 60
            while step and not (tmp_path / "seen").exists():
                assert time.monotonic() < deadline, "the caller never saw the bar"
                time.sleep(0.01)
        print("x" * 300_000, end="")

    caller, out, err = threading.current_thread(), Cell(), Cell()
    monkeypatch.setattr(sys, "stdout", out)
    monkeypatch.setattr(sys, "stderr", err)
    isolated(talk)
    assert out.getvalue() == "héllo\nnative out \ufffd\n" + "x" * 300_000
    assert err.getvalue().startswith("native err\n\r") and "2/2" in err.getvalue()


def test_any_error_keeps_its_type_chain_and_traceback():
    class Odd(Exception):
        def __init__(self, first, second):
            super().__init__(f"{first} and {second}")

    def fail():
        try:
            {}["key"]
        except KeyError as error:
            raise Odd(1, 2) from error

    with pytest.raises(Odd, match="1 and 2") as caught:
        isolated(fail)
    assert isinstance(caught.value.__cause__, KeyError)
    text = "".join(traceback.format_exception(caught.value))
    assert f"in fail\n    raise Odd(1, 2) from error\n{__name__}." in text and '{}["key"]' in text
    with pytest.raises(SystemExit, match="3"):
        isolated(sys.exit, 3)


def test_an_error_that_cannot_be_pickled_keeps_its_text_and_line():
    def fail():
        raise ValueError("the real trouble", threading.Lock())

    with pytest.raises(RuntimeError, match=r"ValueError: .*the real trouble") as caught:
        isolated(fail)
    assert traceback.extract_tb(caught.tb)[-1].name == "fail"


@child
def test_a_check_error_comes_back_whole():
    def check(labels):
        cudadbg.check_targets(labels, 3)

    with pytest.raises(CheckError, match=r"labels\[1\] = 3") as caught:
        isolated(check, [0, 3])
    error = caught.value
    assert (error.value, error.index, error.origin.function) == (3, (1,), "check")
    assert error.origin.frame.source == "cudadbg.check_targets(labels, 3)"
    assert cudadbg.last_error() is error


def test_a_pickled_error_keeps_source_lines_that_the_reader_lacks(tmp_path):
    source = """
        import pickle, cudadbg
        try:
            cudadbg.check_targets([5], 3)
        except cudadbg.CheckError as error:
            print(pickle.dumps(error).hex())
    """
    data = bytes.fromhex(children.script(tmp_path, source).stdout)
    (tmp_path / "script.py").unlink()
    assert pickle.loads(data).origin.to_dict()["source"] == "cudadbg.check_targets([5], 3)"


def test_what_cannot_be_sent_is_named(tmp_path):
    class Holder:
        def __init__(self):
            self.parts = {"parent": self, "fine": np.zeros(100_000), "lock": threading.Lock()}

    def train(data, log=None):
        return data

    def captures():
        return lock

    lock = threading.Lock()
    namespace = {"__name__": "__main__", "rows": (n for n in range(3))}
    exec("def read(): return [*rows]\ndef outer(): return read()", namespace)
    with open(tmp_path / "log", "w") as log:
        cases = [
            (lambda: isolated(train, [0, Holder()]), r"argument `data\[1\].parts\['lock'\]`.*lock"),
            (lambda: isolated(train, 1, log=log), r"argument `log`.*TextIOWrapper.*not opened for"),
            (lambda: isolated(captures), r"variable `lock`, which captures\(\) uses"),
            (lambda: isolated(namespace["outer"]), r"global `rows`, which read\(\) .*generator"),
            (lambda: isolated(lambda: {"a": Holder()}), r"`result\['a'\].parts\['lock'\]` back"),
        ]
        for call, words in cases:
            with pytest.raises(TypeError, match=f"(?s)isolated cannot send .*{words}"):
                call()


def test_what_cannot_be_rebuilt_says_on_which_side():
    class Brittle:
        def __reduce__(self):
            return int, ("no number",)

    with pytest.raises(ValueError, match=r"(?s)no number.*could not rebuild the function or its"):
        isolated(print, Brittle(), np.zeros(1_000_000))
    with pytest.raises(ValueError, match=r"(?s)no number.*Brittle\(\) finished, but its result"):
        isolated(Brittle)


@pytest.mark.parametrize(
    ("number", "words"),
    [
        (signal.SIGSEGV, "killed by SIGSEGV.\n  Native code crashed"),
        (signal.SIGTERM, "killed by SIGTERM.\n  This process and its data are unaffected"),
        (signal.SIGKILL, "killed by SIGKILL.\n  Unless someone killed it, .* too much RAM"),
        (None, "exited with status 7 before it had a result"),
    ],
)
def test_a_death_is_said_plainly(number, words, capsys, monkeypatch):
    def die():
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.kill(os.getpid(), number) if number else os._exit(7)

    monkeypatch.setattr(lifetime, "_oom_kills", lambda: 0)
    with pytest.raises(RuntimeError, match=rf"running die\(\) (was )?{words}"):
        isolated(die)
    assert ("in die" in capsys.readouterr().err) == (number == signal.SIGSEGV)


def test_the_oom_killer_prefers_the_child_and_is_named(monkeypatch, capsys):
    def die():
        print(Path("/proc/self/oom_score_adj").read_text(), end="")
        os.kill(os.getpid(), signal.SIGKILL)

    # Really running out of memory would endanger the machine, so the kernel's count is played.
    monkeypatch.setattr(lifetime, "_oom_kills", iter([4, 5]).__next__)
    with pytest.raises(RuntimeError, match="killed by the system, which ran out of memory"):
        isolated(die)
    assert capsys.readouterr().out == "1000\n"


def test_exit_handlers_run_but_a_stray_thread_does_not_hold_the_result(monkeypatch, capsys):
    def tidy():
        import atexit

        atexit.register(print, "tidied")

    def untidy():
        threading.Thread(target=time.sleep, args=(600,)).start()
        return os.getpid()

    isolated(tidy)
    assert tuple(capsys.readouterr()) == ("tidied\n", "")
    monkeypatch.setattr(lifetime, "_SECONDS_TO_EXIT", 0.1)
    assert not is_running(isolated(untidy))
    assert "untidy() has ended, but a thread" in capsys.readouterr().err


LEAVES_A_MESS = """
    import os, signal, subprocess, sys, time
    from multiprocessing import resource_tracker, shared_memory
    import cudadbg

    def work(ending):
        memory = shared_memory.SharedMemory(create=True, size=4096)
        batch = f"torch_{os.getpid()}_1_0"
        open(f"/dev/shm/{batch}", "w").close()
        shell = "sleep 600 > /dev/null & echo $!"
        daemon = subprocess.check_output(shell, shell=True, start_new_session=True)
        worker = subprocess.Popen(["sleep", "600"])
        if ending == "deaf":
            signal.signal(signal.SIGINT, signal.SIG_IGN)
        pids = os.getpid(), os.getppid(), int(daemon), worker.pid
        try:
            print(memory.name, batch, *pids, resource_tracker._resource_tracker._pid)
            time.sleep(0 if ending == "return" else 600)
        finally:
            print("finally")

    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        cudadbg.isolated(work, sys.argv[1])
    except KeyboardInterrupt:
        print("interrupted")
    print("back", flush=True)
    sys.stdin.read()
"""


@pytest.mark.parametrize(
    ("ending", "said"),
    [
        ("return", ["finally"]),
        ("ctrl-c", ["finally", "interrupted"]),
        ("deaf", ["interrupted"]),
        ("caller killed", None),
    ],
)
def test_nothing_is_left_behind(ending, said):
    command = [sys.executable, "-c", textwrap.dedent(LEAVES_A_MESS), ending]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=children.environment(), **pipes) as caller:
        memory, batch, *pids = caller.stdout.readline().split()

        def left():
            files = [name for name in (memory, batch) if Path("/dev/shm", name).exists()]
            return files + list(filter(is_running, pids))

        if ending != "return":
            assert len(left()) == 7
            caller.send_signal(signal.SIGINT if said else signal.SIGKILL)
        if said:
            assert [caller.stdout.readline().strip() for _ in range(len(said) + 1)] == [
                *said,
                "back",
            ]
        else:
            eventually(lambda: not left())
        assert left() == []


@gpu
@child
def test_a_dead_parent_trains_with_workers_and_gets_the_result_on_the_host():
    import torch
    from torch.utils.data import DataLoader, Dataset

    class Samples(Dataset):
        def __init__(self):
            self.x = torch.randn(64, 4)

        def __len__(self):
            return len(self.x)

        def __getitem__(self, index):
            return self.x[index], int(self.x[index, 0] > 0), os.getpid()

    def train(model, data):
        torch.multiprocessing.set_sharing_strategy("file_system")
        loader = DataLoader(data, 16, num_workers=2, persistent_workers=True)
        sys.loader = loader  # so that its workers are still there at the end
        model.cuda()
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        losses, workers = [], set()
        for _ in range(4):
            for x, y, pids in loader:
                workers.update(pids.tolist())
                optimizer.zero_grad()
                losses.append(torch.nn.functional.cross_entropy(model(x.cuda()), y.cuda()))
                losses[-1].backward()
                optimizer.step()
        return {"model": model, "losses": losses, "workers": workers}

    model, lost = torch.nn.Linear(4, 2), torch.nn.Sequential(torch.nn.Linear(2, 2)).cuda()
    faults.launch()
    with pytest.raises(DeviceFault):
        cudadbg.ensure_healthy()
    with pytest.raises(
        TypeError, match=r"(?s)`model.0.weight`.*on cuda:0, and its values were lost"
    ):
        isolated(train, lost, Samples())
    result = isolated(train, model, Samples())
    assert result["model"].weight.is_cpu and all(loss.is_cpu for loss in result["losses"])
    assert sum(result["losses"][-4:]) < sum(result["losses"][:4])
    assert not torch.equal(result["model"].weight, model.weight)
    assert len(result["workers"]) == 2 and not any(map(is_running, result["workers"]))
    assert not [p for pid in result["workers"] for p in Path("/dev/shm").glob(f"torch_{pid}_*")]


@gpu
@child
def test_a_fault_in_the_child_is_attributed_and_leaves_this_process_alone():
    import torch

    def crash(x):
        assert x.is_cuda and x.tolist() == [1, 2]
        faults.arm("bad_store")
        print(next_line())
        faults.extension().launch(b"bad_store", torch.cuda.current_stream().cuda_stream)
        x.sum().item()

    x = torch.tensor([1, 2]).cuda()
    printed = io.StringIO()
    with pytest.raises(DeviceFault) as caught, cudadbg.watch(), contextlib.redirect_stdout(printed):
        isolated(crash, x)
    fault = caught.value
    assert (fault.origin.filename, fault.origin.lineno) == (__file__, int(printed.getvalue()))
    assert 'faults.extension().launch(b"bad_store"' in str(fault)
    assert "x.sum().item()" in "".join(traceback.format_exception(fault.__cause__))
    assert "restart" not in str(fault).lower() and "call isolated() again" in str(fault)
    assert cudadbg.last_error() is None and cudadbg.health(timeout=60).ok and x.sum().item() == 3


@child
def test_tensors_keep_their_kind_and_a_large_array_or_tensor_costs_one_copy():
    import torch

    def memory(field):
        lines = Path("/proc/self/status").read_text().splitlines()
        return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))

    def start_measuring():
        Path("/proc/self/clear_refs").write_text("5")
        return memory("VmRSS")

    class Baseline:
        """Rebuilt in the child after PyTorch is imported, and before the arrays arrive."""

        def __reduce__(self):
            return start_measuring, ()

    def echo(small, baseline, padding, large):
        small[0].resize_(100)
        return small, memory("VmHWM") - baseline, large

    size = 96 << 20
    large = [np.ones(size, "u1"), np.ones(2 * size, "u1")[::2], torch.ones(size, dtype=torch.uint8)]
    base = torch.arange(12.0)
    small = [torch.zeros(1), base, base[2::3], base.bfloat16(), base.to_sparse(), base[:0].clone()]
    small += [torch.nn.Parameter(base.clone()), base.to(torch.uint16)]
    before = start_measuring()
    padding = bytes(1 << 20)  # pushes out the pickle so far, or the arrays would overtake it
    small_back, in_child, large_back = isolated(echo, small, Baseline(), padding, large)
    in_parent = memory("VmHWM") - before
    # One copy of each there, and one of each here as the result. One more would be a third more.
    assert 2.9 * size < in_child < 3.5 * size and 2.9 * size < in_parent < 3.5 * size
    assert all(len(array) == size and array.min() == 1 for array in large_back)
    for sent, got in zip(small[1:], small_back[1:], strict=True):
        assert (type(got), got.dtype, got.layout) == (type(sent), sent.dtype, sent.layout)
        assert got.to_dense().tolist() == sent.to_dense().tolist()
    assert small_back[2].data_ptr() == small_back[1][2].data_ptr()
