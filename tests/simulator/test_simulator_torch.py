"""The real CUDA build of PyTorch gives the CPU's numbers on the simulator, and fails late."""

import sys
import threading

import pytest

from support import versions

cudasim = pytest.importorskip("cudasim")
torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

pytestmark = pytest.mark.simulator


@pytest.fixture(autouse=True)
def revived():
    yield
    cudasim.revive()


class Recurrent(nn.Module):
    def __init__(self, layer, packed=False):
        super().__init__()
        self.layer, self.packed = layer, packed

    def forward(self, x):
        if self.packed:
            x = nn.utils.rnn.pack_padded_sequence(x, [6, 6, 5, 3, 2, 1], batch_first=True)
            return nn.utils.rnn.pad_packed_sequence(self.layer(x)[0], batch_first=True)[0]
        return self.layer(x)[0]


class Attention(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.project, self.options = nn.Linear(16, 48), options

    def forward(self, x):
        heads = self.project(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(*heads, **self.options).transpose(1, 2).flatten(2)


def convolutions():
    return nn.Sequential(
        nn.Unflatten(2, (4, 4)),
        nn.Conv2d(6, 6, 3, padding=1, bias=False),
        nn.BatchNorm2d(6),
        nn.Conv2d(6, 6, 3, padding=1, groups=6),
        nn.MaxPool2d(2),
        nn.ConvTranspose2d(6, 6, 2, stride=2),
        nn.Flatten(2),
    )


# Each maps (6, 6, 16) to the same shape. With it is a launch that shows CUDA's own path was taken.
BODIES = {
    "mlp": (lambda: nn.Sequential(nn.Linear(16, 16), nn.Dropout(), nn.RMSNorm(16)), "cublas"),
    "convolutions": (convolutions, "cudnnBackendExecute"),
    "attention": (lambda: Attention(is_causal=True, dropout_p=0.2), "fmha_cutlassB"),
    "transformer": (lambda: nn.TransformerEncoderLayer(16, 2, 32, 0, batch_first=True), "fmha"),
    "lstm": (
        lambda: Recurrent(nn.LSTM(16, 12, 2, dropout=0.3, bidirectional=True, proj_size=8)),
        "cudnnRNNBackwardWeights",
    ),
    "packed gru": (lambda: Recurrent(nn.GRU(16, 16, bias=False), packed=True), "cudnnRNNForward"),
}


def train(device, make_body, make_optimizer=torch.optim.AdamW, autocast=False):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(20, 16), make_body(), nn.Linear(16, 20)).to(device)
    optimizer = make_optimizer(model.parameters(), lr=0.02)
    scaler = torch.GradScaler(device, init_scale=64.0, enabled=autocast)
    tokens = torch.randint(20, (6, 6)).to(device)
    losses = []
    for _ in range(4):
        optimizer.zero_grad()
        with torch.autocast(device, torch.float16, enabled=autocast):
            loss = F.cross_entropy(model(tokens).transpose(1, 2), tokens)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.item())
    return losses


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("name", BODIES)
def test_training_gives_the_cpus_losses(name):
    make_body, launch_name = BODIES[name]
    with cudasim.launch_log() as log:
        losses = train("cuda", make_body)
    assert losses == pytest.approx(train("cpu", make_body), rel=1e-4)
    assert any(launch_name in launch.name for launch in log)


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_fused_cells_give_the_cpus_losses(layer):
    with torch.backends.cudnn.flags(enabled=False):
        losses = [train(device, lambda: Recurrent(layer(16, 16))) for device in ("cuda", "cpu")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


@pytest.mark.parametrize("kind", ["fused", "foreach"])
def test_mixed_precision_gives_the_cpus_losses(kind):
    def make_optimizer(parameters, lr):
        return torch.optim.Adam(parameters, lr, **{kind: True})

    losses = [train(device, Attention, make_optimizer, True) for device in ("cuda", "cpu")]
    assert losses[0] == pytest.approx(losses[1], rel=5e-3)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[x > 0],
        lambda x: x.long() * 1.5 + 2,
        lambda x: (x.byte() - 300) // x.byte(),
        lambda x: 0.5**x + torch.special.i0(x.tanh()),
        lambda x: x * torch.equal(x, x + 0) + torch.equal(x, x + 1),
        lambda x: x.round().unique(),
        lambda x: x.abs().long().flatten().bincount(),
        lambda x: torch.linalg.inv(x),
        lambda x: x.t().sort(descending=True).indices,
        lambda x: torch.randn_like(x) + x.abs().multinomial(4) + x.sigmoid().bernoulli(),
        lambda x: x.to_sparse().index_select(0, x.new_tensor([-1, 1]).long()).to_dense(),
    ],
)
def test_an_op_gives_the_cpus_result(function):
    x = torch.linspace(1, 4, 16).pow(3).sin().mul(3).add(4).view(4, 4)
    x[0, 0] = 200.0
    results = []
    for device in ("cuda:1", "cpu"):
        torch.manual_seed(1)
        results.append(function(x.to(device)).cpu())
    torch.testing.assert_close(*results)


def test_a_copy_to_pinned_memory_is_seen_only_after_a_wait():
    host = torch.zeros(3).pin_memory()
    x = torch.ones(3, device="cuda")
    host.copy_(x, non_blocking=True)
    x += host.to("cuda", non_blocking=True)
    assert host.tolist() == [0, 0, 0]
    assert (x.tolist(), host.tolist()) == ([2, 2, 2], [1, 1, 1])


@pytest.mark.usefixtures("late_faults")
def test_a_fault_is_noticed_late_and_knows_its_line():
    x = torch.ones(4, 4, device="cuda")
    fault = cudasim.fault_on("softmax")
    y, line = x.softmax(0), sys._getframe().f_lineno
    y = y @ y + 1
    with pytest.raises(torch.AcceleratorError, match="illegal memory access"):
        y.sum().item()
    assert (fault.stack[-1].filename, fault.stack[-1].lineno) == (__file__, line)
    with pytest.raises(RuntimeError, match="CUBLAS_STATUS_EXECUTION_FAILED"):
        y @ y


def test_backward_launches_with_no_python_frames():
    loss = torch.ones(4, device="cuda", requires_grad=True).tanh().sum()
    fault = cudasim.fault_on("tanh_backward")
    loss.backward()
    assert fault.stack == []


def test_launches_name_their_stream():
    x, stream = torch.ones(8, 8, device="cuda"), torch.cuda.Stream()
    with torch.cuda.stream(stream), cudasim.launch_log() as log:
        (x @ x).clone().relu()
    assert [(launch.kind, launch.stream) for launch in log] == [
        (kind, stream.cuda_stream) for kind in ("library", "copy", "kernel")
    ]


def test_running_out_of_memory_is_not_sticky():
    with cudasim.configure(memory=1 << 30), pytest.raises(torch.OutOfMemoryError):
        torch.empty(1 << 30, device="cuda")
    assert torch.ones(2, device="cuda").sum().item() == 2


def test_a_graph_computes_and_asserts_at_each_replay():
    table = torch.arange(8.0, device="cuda", requires_grad=True)
    index, total = torch.tensor([1], device="cuda"), torch.zeros(8, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        total += torch.autograd.grad(table[index.clone()].pow(2).sum(), table)[0]
    assert total.sum().item() == 0
    for value in (2, 3, 3):
        index.fill_(value)
        graph.replay()
    assert total.tolist() == [0, 0, 4, 12, 0, 0, 0, 0]
    index.fill_(8)
    graph.replay()
    with pytest.raises(torch.AcceleratorError, match="device-side assert"):
        torch.cuda.synchronize()


def test_a_graph_keeps_ops_and_real_kernels_in_order():
    from cudasim import raw

    x, total = torch.tensor([1, 2], device="cuda"), torch.tensor([0], device="cuda")
    add_up = raw.load("selftest_sum")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x *= 2
        stream = torch.cuda.current_stream().cuda_stream
        raw.launch(add_up, stream, total.data_ptr(), x.data_ptr(), 2, block=32)
        x += total
    graph.replay()
    graph.replay()
    assert (x.tolist(), total.item()) == ([58, 62], 42)


@versions.needs_torch(2, 9, "torch.library.get_kernel")
def test_overrides_stack_on_top():
    seen = []
    library = torch.library.Library("aten", "IMPL")
    for key in ("CUDA", "AutogradCUDA"):
        below = torch.library.get_kernel("aten::cosh", key)

        def override(keyset, x, key=key, below=below):
            seen.append(key)
            return below.call_boxed(keyset, x)

        library.impl("cosh", override, key, with_keyset=True, allow_override=True)
    try:
        assert torch.zeros(1, device="cuda").cosh().item() == 1
    finally:
        library._destroy()
    assert seen == ["AutogradCUDA", "CUDA"]
    assert torch.zeros(2, device="cuda").cosh().tolist() == [1, 1]


def test_threads_on_their_own_streams_agree():
    totals = {}

    def count(number):
        with torch.cuda.stream(torch.cuda.Stream()):
            x = torch.zeros(4, device="cuda")
            for _ in range(50):
                x = x.clone() + number
            totals[number] = x.sum().item()

    threads = [threading.Thread(target=count, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert totals == {number: 200 * number for number in range(4)}


def test_a_one_rank_collective_is_queued_by_name():
    dist = torch.distributed
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        x, gathered = torch.ones(3, device="cuda"), torch.zeros(3, device="cuda")
        with cudasim.launch_log() as log:
            dist.all_reduce(x)
            dist.all_gather([gathered], x)
        assert gathered.tolist() == [1, 1, 1]
    finally:
        dist.destroy_process_group()
    assert [launch.name for launch in log[:2]] == ["ncclAllReduce", "ncclAllGather"]
