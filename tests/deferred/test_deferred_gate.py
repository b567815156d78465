"""A deferred failure stops the optimizer step."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import cudadbg
from cudadbg import CheckError
from support import versions

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.gpu, pytest.mark.child]

STYLES = [
    "plain",
    "foreach",
    "fused",
    "closure",
    "closure by keyword",
    "lbfgs",
    "scaler",
    "scaler, fused",
    "scaler, unscale first",
    "scaler, check after unscale",
]


def batch(step, bad=False):
    ids, y = torch.tensor([step % 5, 1, 2]), torch.tensor([0, step % 3, 2])
    if bad:
        ids[1], y[2] = 50, 30
    return ids.cuda(), y.cuda()


class Trainer:
    def __init__(self, style="plain"):
        torch.manual_seed(0)
        self.style = style
        self.model = torch.nn.Sequential(torch.nn.Embedding(5, 4), torch.nn.Linear(4, 3)).cuda()
        if style == "lbfgs":
            self.optimizer = torch.optim.LBFGS(self.model.parameters(), max_iter=2)
        else:
            options = {"fused": True} if "fused" in style else {"foreach": style == "foreach"}
            self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.1, **options)
        self.scaler = torch.amp.GradScaler(enabled="scaler" in style)

    def backward(self, ids, y):
        self.optimizer.zero_grad()
        logits = self.model(cudadbg.safe_indices(ids, 5))
        loss = torch.nn.functional.cross_entropy(logits, cudadbg.safe_targets(y, 3))
        self.scaler.scale(loss).backward()
        return loss

    def step(self, ids, y):
        if self.style in ("closure", "lbfgs"):
            return self.optimizer.step(lambda: self.backward(ids, y))
        if self.style == "closure by keyword":
            return self.optimizer.step(closure=lambda: self.backward(ids, y))
        if "check after" in self.style:
            self.backward(ids.clamp(max=4), y.clamp(max=2))
            self.scaler.unscale_(self.optimizer)
            cudadbg.check_indices(ids, 5, defer=True)
            cudadbg.check_targets(y, 3, defer=True)
        else:
            self.backward(ids, y)
        if "unscale first" in self.style:
            self.scaler.unscale_(self.optimizer)
        self.scaler.step(self.optimizer)
        return self.scaler.update()

    def state(self):
        return copy.deepcopy([self.model.state_dict(), self.optimizer.state_dict()["state"]])


def assert_identical(actual, expected):
    def bits(item):
        if isinstance(item, dict):
            return {key: bits(value) for key, value in item.items()}
        if isinstance(item, list):
            return list(map(bits, item))
        return item.detach().cpu().numpy().tobytes() if torch.is_tensor(item) else item

    assert bits(actual) == bits(expected)


@pytest.mark.parametrize("style", STYLES)
def test_a_bad_batch_changes_nothing_and_going_on_equals_skipping_it(style):
    trainer, skipper = Trainer(style), Trainer(style)
    for step in range(5):
        before = trainer.state()
        if step == 2:
            with pytest.raises(CheckError, match=r"(?s)ids\[1\] = 50.*y\[2\] = 30"):
                trainer.step(*batch(step, bad=True))
            assert_identical(trainer.state(), before)
        else:
            trainer.step(*batch(step))
            skipper.step(*batch(step))
            assert not torch.equal(trainer.model[1].bias, before[0]["1.bias"])
    assert_identical(trainer.state(), skipper.state())
    assert trainer.scaler.state_dict() == skipper.scaler.state_dict()
    cudadbg.flush()


@pytest.mark.parametrize("style", ["plain", "closure", "scaler"])
def test_the_very_first_batch_is_stopped_too(style):
    trainer = Trainer(style)
    before = trainer.state()
    with pytest.raises(CheckError, match=r"ids\[1\] = 50"):
        trainer.step(*batch(0, bad=True))
    assert_identical(trainer.state(), before)
    trainer.step(*batch(1))
    cudadbg.flush()


@pytest.mark.parametrize("raiser", ["deferred check", "waiting check", "flush"])
def test_what_is_left_of_a_bad_batch_does_not_stop_the_next(raiser):
    trainer = Trainer()
    ids, y = batch(0, bad=True)
    cudadbg.safe_indices(ids, 5)
    if raiser == "deferred check":
        torch.cuda.synchronize()
    with pytest.raises(CheckError) as caught:  # either line may raise
        cudadbg.check_targets(y, 3, defer=raiser != "waiting check")
        cudadbg.flush()
    assert "ids[1] = 50" in str(caught.value)
    assert "y[2] = 30" in str(caught.value)
    trainer.step(*batch(1))
    cudadbg.flush()


def test_an_error_between_unscale_and_step_leaves_the_scaler_usable():
    trainer, skipper = Trainer("scaler"), Trainer("scaler")
    trainer.backward(*batch(0))
    trainer.scaler.unscale_(trainer.optimizer)
    cudadbg.check_range(trainer.model[1].bias.grad, min=100, defer=True)
    with pytest.raises(CheckError):
        cudadbg.flush()
    for each in (trainer, skipper):
        each.step(*batch(1))
    assert_identical(trainer.state(), skipper.state())


@pytest.mark.simulator
def test_a_healthy_step_waits_only_at_the_gate_and_only_for_the_checks():
    import cudasim

    trainer, data = Trainer(), batch(0)
    trainer.step(*data)
    before = cudasim.counts()["syncs"]
    trainer.backward(*data)
    assert cudasim.counts()["syncs"] == before
    with cudasim.hang_stream(), cudasim.call_log() as calls:  # as if backward never ended
        trainer.optimizer.step()
    assert cudasim.counts()["syncs"] - before == calls.count("cuEventQuery") > 0


def test_a_check_in_backward_stops_the_step():
    trainer = Trainer()
    trainer.model[1].bias.register_hook(lambda grad: cudadbg.check_range(grad, 9, defer=True))
    before = trainer.state()
    with pytest.raises(CheckError, match="stopped before it changed a weight"):
        trainer.step(*batch(0))
    assert_identical(trainer.state(), before)


def test_a_check_in_a_replayed_graph_stops_the_step():
    trainer, (ids, _), graph = Trainer(), batch(0), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        cudadbg.check_indices(ids, 5)
    trainer.backward(*batch(0))
    ids.fill_(50)
    graph.replay()
    with pytest.raises(CheckError, match="replay"):
        trainer.optimizer.step()


def test_a_step_can_be_captured():
    weight = torch.ones(3, device="cuda", requires_grad=True)
    weight.grad = torch.ones_like(weight)
    optimizer, graph = torch.optim.SGD([weight], lr=0.25), torch.cuda.CUDAGraph()
    cudadbg.safe_indices(batch(0, bad=True)[0], 5)
    with torch.cuda.graph(graph):
        optimizer.step()
    graph.replay()
    assert weight.tolist() == [0.75] * 3
    with pytest.raises(CheckError):
        cudadbg.flush()


def test_a_check_in_the_thread_that_prepares_batches_stops_the_step():
    trainer = Trainer()
    with ThreadPoolExecutor(1) as pool:
        ids, y = batch(0, bad=True)
        ids = pool.submit(cudadbg.safe_indices, ids, 5).result()
        with pytest.raises(CheckError, match="= 50"):
            trainer.step(ids, y.clamp(max=2))


def test_one_training_thread_does_not_take_anothers_failure():
    ours, theirs = Trainer(), Trainer()
    checked, stepped = threading.Event(), threading.Event()

    def train():
        theirs.backward(batch(0)[0], batch(0, bad=True)[1])
        checked.set()
        assert stepped.wait(60)
        theirs.optimizer.step()

    with ThreadPoolExecutor(1) as pool:
        outcome = pool.submit(train)
        assert checked.wait(60)
        try:
            ours.step(*batch(0))
        finally:
            stepped.set()
        assert outcome.exception().value == 30


@pytest.mark.parametrize("style", ["plain", "closure", "scaler"])
@versions.needs_guards
def test_deferred_guards_are_gated_in_the_same_way(style):
    class Guarded(Trainer):
        def backward(self, ids, y):
            self.optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(self.model(ids), y)
            self.scaler.scale(loss).backward()
            return loss

    trainer, skipper = Guarded(style), Guarded(style)
    with cudadbg.watch(defer=True):
        for step in range(4):
            if step % 2:
                trainer.step(*batch(step))
                continue
            with pytest.raises(CheckError, match="= 50"):
                trainer.step(*batch(step, bad=True))
    for step in (1, 3):
        skipper.step(*batch(step))
    assert_identical(trainer.state(), skipper.state())
