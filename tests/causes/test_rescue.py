"""rescue=True: what is saved when a CheckError ends a run, and that it brings the error back."""

import contextlib
import errno
import io
import json
import multiprocessing
import resource
import signal
import sys
import textwrap

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import cudadbg
from cudadbg._cli.main import main
from support import bad_samples, children, versions

pytestmark = [pytest.mark.gpu, versions.needs_guards]
child = pytest.mark.child


def build():
    net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 10)).cuda()
    adam = torch.optim.Adam(net.parameters())
    return net, adam, torch.optim.lr_scheduler.MultiStepLR(adam, [1])


def train(wrap=lambda net: net, **options):
    net, adam, schedule = build()
    net = wrap(net)
    labels = torch.arange(40) % 10
    labels[21] = 10
    for x, y in DataLoader(TensorDataset(torch.randn(40, 4), labels), 8, **options):
        x, y = x.cuda() / 2, y.cuda()
        adam.zero_grad()
        F.cross_entropy(net(x), y).backward()
        adam.step()
        schedule.step()


def uncaught(run, folder, **settings):
    """Ends `run` as Python would, and gives the error and what was printed."""
    cudadbg.watch(rescue=True, report_dir=folder, **settings)
    with pytest.raises(cudadbg.CheckError) as caught:
        run()
    with contextlib.redirect_stderr(io.StringIO()) as said:
        sys.excepthook(caught.type, caught.value, caught.tb)
    return caught.value, said.getvalue()


def saved(folder):
    files = (path for path in folder.iterdir() if path.suffix != ".json")
    return {p.name.rpartition("-")[2]: torch.load(p, weights_only=True) for p in files}


def advice_in(text):
    lines = text.partition("and then:\n")[2].splitlines()
    return textwrap.dedent("\n".join(line for line in lines if line.startswith("    ")))


def _fail_and_save(folder, defer):
    error, said = uncaught(lambda: train(num_workers=1), folder, defer=defer)
    assert str(error) in said and str(error) == error.to_dict()["message"]
    return str(error)


def _follow_the_advice(message):
    names = dict(zip(("net", "adam", "schedule"), build(), strict=True), torch=torch)
    exec(advice_in(message), names)
    x, y = names["batch"]
    with cudadbg.watch(), pytest.raises(cudadbg.CheckError) as caught:
        F.cross_entropy(names["net"](x.cuda() / 2), y.cuda())
    steps = {int(state["step"]) for state in names["adam"].state.values()}
    return str(caught.value), steps, names["schedule"].last_epoch


@pytest.mark.slow
@pytest.mark.parametrize("defer", [False, True])
def test_a_rescued_run_gives_the_same_error_in_a_new_process(tmp_path, defer, capsys):
    folder = tmp_path / "it's {here}"
    message = children.call(_fail_and_save, folder, defer)
    again, steps, epoch = children.call(_follow_the_advice, message)
    assert again.splitlines()[:3] == message.splitlines()[:3]
    assert (steps, epoch) == ({2}, 2)
    assert sorted(saved(folder)) == ["batch.pt", "model.pt", "optimizer.pt", "scheduler.pt"]

    [report] = folder.glob("*.json")
    stored = json.loads(report.read_text())
    assert (stored["samples"], stored["batch"]) == ([21], [*range(16, 24)])
    assert main(["report", str(folder)]) == 0
    shown = capsys.readouterr().out
    assert "It came from sample 21" in shown and 'saved("model.pt")' in shown


@child
def test_a_wrapped_model_is_saved_under_its_own_names(tmp_path):
    error, _ = uncaught(
        lambda: train(lambda net: torch.compile(nn.DataParallel(net, [0]), backend="eager")),
        tmp_path,
    )
    build()[0].load_state_dict(saved(tmp_path)["model.pt"])
    assert "before you compile or wrap it" in str(error)


@child
def test_the_run_that_failed_comes_first_and_a_doubtful_batch_has_the_variables_too(tmp_path):
    def fit(net, other):
        for (x,) in DataLoader(TensorDataset(torch.rand(8, 4)), 4):
            F.cross_entropy(net(x.cuda()), other)

    def folds():
        runs = [build() for _ in range(3)]
        runs[1][0][0].bias.data.fill_(7)
        runs[1][1].param_groups[0]["lr"] = 7
        fit(runs[1][0], torch.tensor([1, 2, 3, 10]).cuda())

    error, _ = uncaught(folds, tmp_path)
    files = saved(tmp_path)
    assert files["model.pt"]["0.bias"][0] == files["optimizer.pt"]["param_groups"][0]["lr"] == 7
    assert "probably the one" in str(error) and files["variables.pt"]["other"][3] == 10


@pytest.mark.slow
@pytest.mark.parametrize("way", ["Trainer", "Lightning"])
@child
def test_a_frameworks_run_is_saved(tmp_path, way):
    for package in {"Trainer": ["accelerate", "transformers"], "Lightning": ["lightning"]}[way]:
        pytest.importorskip(package)
    records = bad_samples.Records(24, bad=9)
    error, _ = uncaught(lambda: bad_samples.WAYS[way](bad_samples.Net(), records, 4), tmp_path)
    files = saved(tmp_path)
    assert "Not saved" not in str(error) and "optimizer2.pt" not in files
    assert ("scheduler.pt" in files) == (way == "Trainer")
    assert files["optimizer.pt"]["param_groups"] and "model2.pt" not in files
    assert torch.equal(files["batch.pt"]["x"], records.features[list(error.batch)])
    assert [key.rpartition("head.")[2] for key in files["model.pt"]] == ["weight", "bias"]


@child
def test_without_a_loader_the_steps_variables_are_the_batch(tmp_path):
    def step():
        table = nn.Embedding(5, 2).cuda()
        inputs = {"ids": torch.arange(10**5).cuda()[3:6]}
        table(inputs["ids"])

    uncaught(step, tmp_path)
    ids = saved(tmp_path)["batch.pt"]["inputs['ids']"]
    assert ids.tolist() == [3, 4, 5] and ids.untyped_storage().nbytes() == 24


@child
def test_a_field_too_large_to_copy_is_taken_from_the_program_or_named(tmp_path):
    images = torch.rand(2, 2**20)
    records = [(image, image + 1, 10 * n, "name") for n, image in enumerate(images)]

    def step():
        for kept, changed, y, _ in DataLoader(records, 2):
            kept, changed = kept.cuda(), changed.cuda()
            changed[0, 1] = 7
            F.cross_entropy(kept[:, :10], y.cuda())

    error, _ = uncaught(step, tmp_path)
    files = saved(tmp_path)
    assert torch.equal(files["batch.pt"][0], images) and files["batch.pt"][3] == ["name"] * 2
    assert "In the batch, None stands for what could not be saved: [1]." in str(error)
    assert files["variables.pt"]["changed"][0, 1] == 7
    assert "Not saved: the model, because" in str(error)


@child
def test_what_weights_only_would_refuse_is_converted_or_named(tmp_path):
    class Extra(nn.Linear):
        def get_extra_state(self):
            return {"rate": numpy.float32(0.5), "table": numpy.arange(2), "function": print}

    error, _ = uncaught(lambda: train(lambda net: nn.Sequential(Extra(4, 4).cuda(), net)), tmp_path)
    extra = saved(tmp_path)["model.pt"]["0._extra_state"]
    assert (extra["rate"], extra["table"].tolist(), extra["function"]) == (0.5, [0, 1], None)
    assert "could not be saved: ['0._extra_state']['function']." in str(error)


@child
def test_a_file_that_the_disk_refuses_is_absent_and_named(tmp_path):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, 2**16))
    large = lambda net: nn.Sequential(nn.Linear(4, 2**14), nn.Linear(2**14, 4), net).cuda()  # noqa: E731
    error, said = uncaught(lambda: train(large), tmp_path)
    assert sorted(saved(tmp_path)) == ["batch.pt", "optimizer.pt", "scheduler.pt"]
    assert "Not saved: the model (Sequential), because File too large." in said
    assert error.value == 10 and "model.pt" not in said


@pytest.mark.parametrize(
    "trouble", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space"), MemoryError()]
)
@child
def test_no_trouble_hides_the_error(tmp_path, trouble):
    def refuse(*_):
        raise trouble

    torch.save = refuse
    _, said = uncaught(train, tmp_path)
    assert "cudadbg.CheckError: target[5] = 10" in said and said.count("Not saved") == 4
    assert "The run was saved" not in said and saved(tmp_path) == {}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sharded", "zero", "hook"])
@child
def test_no_other_rank_is_called(tmp_path, kind):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.optim import ZeroRedundancyOptimizer
    from torch.distributed.tensor import DTensor, Shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    called = []

    def step():
        model = nn.Linear(4, 4)
        if kind == "sharded":
            part = DTensor.from_local(torch.ones(2, 4), init_device_mesh("cpu", (2,)), [Shard(0)])
            model.weight = nn.Parameter(part)
        model.register_state_dict_pre_hook(lambda *_: called.append("a hook"))
        if kind == "zero":
            optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=1)
        else:
            optimizer = torch.optim.SGD(model.parameters())
        cudadbg.check_targets(torch.tensor([optimizer is None, 3]), 2)

    error, _ = uncaught(step, tmp_path)
    expected = {"sharded": [], "zero": ["model.pt"], "hook": ["model.pt", "optimizer.pt"]}[kind]
    assert sorted(saved(tmp_path)) == expected and not called
    assert str(error).count("because it is sharded") == 2 - len(expected)


@child
def test_nothing_is_saved_for_an_error_that_is_caught_or_without_the_switch(tmp_path):
    with cudadbg.watch(rescue=True, report_dir=tmp_path), pytest.raises(cudadbg.CheckError):
        train()
    cudadbg.watch(report_dir=tmp_path)
    with pytest.raises(cudadbg.CheckError) as caught:
        train()
    sys.excepthook(caught.type, caught.value, caught.tb)
    assert saved(tmp_path) == {}


def _exit_as_hydra_does():
    try:
        train()
    except Exception:
        sys.exit(1)


@pytest.mark.parametrize("target", [train, _exit_as_hydra_does])
@child
def test_a_child_process_and_a_framework_that_exits_are_rescued(tmp_path, target):
    cudadbg.watch(rescue=True, report_dir=tmp_path)
    process = multiprocessing.get_context("fork").Process(target=target)
    process.start()
    process.join()
    assert process.exitcode == 1 and "model.pt" in saved(tmp_path)


@pytest.mark.slow
def test_a_with_block_is_rescued_at_exit_into_the_default_folder(tmp_path):
    source = """
        import cudadbg, torch
        table = torch.nn.Embedding(5, 2).cuda()
        ids = torch.tensor([5]).cuda()
        with cudadbg.watch(rescue=True):
            table(ids)
    """
    result = children.script(tmp_path, source)
    assert result.returncode == 1
    assert result.stderr.count('table.load_state_dict(saved("model.pt"))') == 1
    assert saved(tmp_path / "cudadbg-reports")["batch.pt"]["ids"].tolist() == [5]


def test_the_command_needs_a_folder(capsys):
    assert main(["run", "--rescue", "--no-reports", __file__]) == 2
    assert "Leave out --no-reports" in capsys.readouterr().err


@pytest.mark.slow
@child
def test_a_notebook_saves_for_each_cell_that_fails_under_the_cells_own_names(tmp_path):
    shell = pytest.importorskip("IPython").InteractiveShell.instance()
    shell.user_ns |= {"torch": torch, "cudadbg": cudadbg, "folder": tmp_path}
    with (
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()) as said,
    ):
        shell.run_cell("cudadbg.watch(rescue=True, report_dir=folder)", store_history=True)
        shell.run_cell("table = torch.nn.Embedding(5, 2)\ntable.cuda()", store_history=True)
        for bad in (5, 6):
            shell.run_cell(f"ids = torch.tensor([{bad}]).cuda()\ntable(ids)", store_history=True)
    assert said.getvalue().count('table.load_state_dict(saved("model.pt"))') == 2
    assert saved(tmp_path)["batch.pt"]["ids"].tolist() == [6]
