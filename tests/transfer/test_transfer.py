"""to_device, to_host and to_numpy."""

import collections
import dataclasses
import gc
import os
import types
import warnings
import weakref
from collections.abc import Mapping, Sequence

import numpy as np
import pytest
import torch
from torch.nn.utils import prune, rnn

from cudadbg import DeviceFault, Error, _core, to_device, to_host, to_numpy
from support import children, faults, next_line, producers

gpu = pytest.mark.gpu
simulator = pytest.mark.simulator
child = pytest.mark.child
DEVICES = ["cpu", pytest.param("cuda", marks=gpu)]

Pair = collections.namedtuple("Pair", "x note")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: object


@dataclasses.dataclass
class Doubling:
    x: object
    scale: int = 1

    def __post_init__(self):
        self.scale *= 2


class AttributeDict(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Lookup(Mapping):
    def __init__(self, items):
        self.store = items

    def __getitem__(self, key):
        return self.store[key]

    def __iter__(self):
        return iter(self.store)

    def __len__(self):
        return len(self.store)


class Row(Sequence):
    def __init__(self, items):
        self.store = items

    def __getitem__(self, index):
        return self.store[index]

    def __len__(self):
        return len(self.store)


class Opaque:
    def __init__(self, x):
        self.x = x


def by_key(batch):
    return batch["x"]


def by_name(batch):
    return batch.x


def first(batch):
    return next(iter(batch))


CONTAINERS = {
    "dict": (lambda x: {"x": x, "path": "a.png", "n": None}, by_key),
    "OrderedDict": (lambda x: collections.OrderedDict(x=x), by_key),
    "defaultdict": (lambda x: collections.defaultdict(list, x=x), by_key),
    "UserDict": (lambda x: collections.UserDict(x=x), by_key),
    "ChainMap": (lambda x: collections.ChainMap({}, {"x": x}), by_key),
    "mappingproxy": (lambda x: types.MappingProxyType({"x": x}), by_key),
    "own mapping": (lambda x: Lookup({"x": x}), by_key),
    "attribute dict, by key": (lambda x: AttributeDict(x=x), by_key),
    "attribute dict, by name": (lambda x: AttributeDict(x=x), by_name),
    "list": (lambda x: [x, 1], first),
    "tuple": (lambda x: (x, b"a"), first),
    "deque": (lambda x: collections.deque([x], 3), first),
    "UserList": (lambda x: collections.UserList([x]), first),
    "own sequence": (lambda x: Row([x]), first),
    "set": (lambda x: {x}, first),
    "frozenset": (lambda x: frozenset([x]), first),
    "namedtuple": (lambda x: Pair(x, "a"), by_name),
    "return type": (lambda x: torch.return_types.max([x, x]), lambda batch: batch.values),
    "dataclass": (Doubling, by_name),
    "frozen dataclass": (Frozen, by_name),
    "namespace": (lambda x: types.SimpleNamespace(x=x), by_name),
    "nested": (lambda x: {"a": [Pair(Frozen(x), 1)]}, lambda batch: batch["a"][0].x.x),
}


def failure(kind, function, *args, **kwargs):
    with pytest.raises(kind) as caught:
        function(*args, **kwargs)
    return caught.value


@gpu
@pytest.mark.parametrize("kind", CONTAINERS)
def test_containers(kind):
    wrap, unwrap = CONTAINERS[kind]
    x = torch.arange(3)
    batch = wrap(x)
    moved = to_device(batch)
    assert type(moved) is type(batch) and unwrap(moved).is_cuda
    assert unwrap(batch) is x
    back = to_host(moved)
    assert type(back) is type(batch) and torch.equal(unwrap(back), x)
    assert unwrap(moved).is_cuda
    assert to_device(moved) is moved and to_device(moved, 0) is moved
    assert to_host(batch) is batch and to_device(batch, "cpu") is batch


@gpu
def test_a_rebuilt_container_keeps_the_rest():
    x = torch.ones(1)
    assert to_device(collections.deque([x], 3)).maxlen == 3
    assert to_device(collections.defaultdict(list, x=x)).default_factory is list
    assert to_device(Doubling(x)).scale == 2
    others = ["a", 1.5, None, range(3), np.int64(1), np.array(["a"]), len, Opaque(1), torch.int8]
    assert all(a is b for a, b in zip(to_device([x, *others])[1:], others, strict=True))


@gpu
def test_a_constructor_that_takes_something_else_gives_a_plain_container():
    class Spread(tuple):
        def __new__(cls, *parts):
            return super().__new__(cls, parts)

    moved = to_device(Spread(torch.ones(1)))
    assert type(moved) is tuple and moved[0].is_cuda


@gpu
def test_a_shared_tensor_is_moved_once_and_gradients_flow():
    x = torch.ones(2, requires_grad=True)
    moved = to_device({"a": x, "b": [x]})
    assert moved["a"] is moved["b"][0]
    (to_host(moved)["a"] * 3).sum().backward()
    assert x.grad.tolist() == [3, 3]


@gpu
def test_packed_sequence():
    packed = rnn.pack_sequence([torch.ones(1), torch.ones(3)], enforce_sorted=False)
    moved = to_device({"text": packed})["text"]
    assert moved.data.is_cuda and moved.sorted_indices.is_cuda and moved.batch_sizes.is_cpu
    assert to_device(moved) is moved
    assert rnn.pad_packed_sequence(to_host(moved))[1].tolist() == [1, 3]


@gpu
def test_transformers():
    transformers = pytest.importorskip("transformers", reason="needs transformers")
    from transformers.utils import ModelOutput

    encoding = transformers.BatchEncoding({"ids": torch.arange(3), "parts": [torch.ones(1)]})
    moved = to_device(encoding, non_blocking=True)
    assert type(moved) is type(encoding) and moved.ids.is_cuda and moved["parts"][0].is_cuda
    assert to_host(moved)["parts"][0].is_cpu

    @dataclasses.dataclass
    class Output(ModelOutput):
        loss: object = None
        logits: object = None
        hidden_states: object = None

    output = Output(logits=moved.ids.cuda(), hidden_states=(torch.ones(1, device="cuda"),))
    back = to_host(output)
    assert type(back) is Output and list(back) == ["logits", "hidden_states"] and back.loss is None
    assert back.logits is back["logits"] and back.logits.is_cpu and back.hidden_states[0].is_cpu
    assert output.logits.is_cuda and output["logits"].is_cuda


@gpu
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_graph_batch():
    data = pytest.importorskip("torch_geometric.data", reason="needs torch_geometric")
    graphs = [data.Data(torch.ones(n, 2), torch.tensor([[0], [1]])) for n in (2, 3)]
    moved = to_device([data.Batch.from_data_list(graphs)], non_blocking=True)[0]
    assert moved.x.is_cuda and moved.edge_index.is_cuda and moved.batch.is_cuda
    assert to_host(moved).get_example(1).x.numpy().shape == (3, 2)


@gpu
@pytest.mark.filterwarnings("error")
def test_modules():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    prune.identity(model[0], "weight")
    model.temperature = torch.tensor(2.0)
    assert to_device(model) is model and model[0].bias.is_cuda and model[1].running_mean.is_cuda
    assert to_host({"model": model})["model"] is model and model[0].bias.is_cpu
    model[1].table = torch.ones(3)
    with pytest.warns(UserWarning, match=r"behind: 1\.table\. .*register_buffer") as shown:
        to_device(model)
    assert shown[0].filename == __file__


@gpu
def test_an_objects_own_to_comes_first():
    class InPlace(list):
        def to(self, device):
            self[0] = self[0].to(device)

    batch = InPlace([torch.ones(1), torch.ones(1)])
    assert to_device(batch, non_blocking=True) is batch
    assert batch[0].is_cuda and batch[1].is_cpu


@gpu
@pytest.mark.parametrize("base", [dict, list, collections.UserDict])
def test_attributes_of_a_container_move_too(base):
    batch = type("Padded", (base,), {})()
    batch.mask = torch.ones(1)
    assert to_device(batch).mask.is_cuda and batch.mask.is_cpu


def _with_mask(container, x):
    container.mask = x
    return container


def _object_array(x):
    array = np.empty(1, object)
    array[0] = x
    return array


@gpu
@pytest.mark.parametrize(
    "hide",
    [
        Opaque,
        lambda x: Opaque({"deep": [Opaque(x)]}),
        lambda x: {x: 1},
        lambda x: {"a": x}.values(),
        lambda x: _with_mask(Lookup({}), x),
        lambda x: _with_mask(Row([x.clone()]), x),
        _object_array,
    ],
)
def test_nothing_is_left_behind_silently(hide):
    batch = {"extra": hide(torch.ones(1))}
    with pytest.raises(TypeError, match=r"move batch\['extra'\] to cuda.*left behind"):
        to_device(batch)
    assert to_host(batch) is batch
    with pytest.raises(TypeError, match="left behind"):
        to_host(hide(torch.ones(1, device="cuda")))


def test_an_iterator_is_refused_unread():
    batches = iter([torch.ones(1)])
    with pytest.raises(TypeError, match=r"move batches to the host\. It is an iterator"):
        to_host(batches)
    assert len(list(batches)) == 1


@pytest.mark.parametrize("function", [to_host, to_numpy, lambda batch: to_device(batch, "cpu")])
def test_cyclic_and_deep_batches(function):
    cyclic = [torch.ones(1)]
    cyclic.append([cyclic])
    assert "[1][0]" in (text := str(failure(ValueError, function, cyclic)))
    assert "contains itself" in text
    deep = []
    for _ in range(5000):
        deep = [deep]
    assert "nested more than 100 deep" in (text := str(failure(ValueError, function, deep)))
    assert len(text) < 200


@pytest.mark.parametrize("device", DEVICES)
def test_numpy_arrays_become_tensors(device):
    values = np.arange(6, dtype="int32")
    record = np.zeros(2, "u1,i4")["f1"]
    arrays = [values, values[::-1], values.astype(">i4"), np.broadcast_to(1.5, 2), record]
    arrays += [np.array(True), values[:0]]
    with warnings.catch_warnings(action="error"):
        moved = to_device(arrays, device)
    assert {x.device.type for x in moved} == {device}
    assert [x.tolist() for x in moved] == [x.tolist() for x in arrays]
    assert to_host(arrays) is arrays
    assert "mask" in str(failure(TypeError, to_device, np.ma.array([1], mask=[1]), device))


@gpu
@pytest.mark.parametrize("producer", [producers.Dlpack, producers.CudaInterface])
def test_other_libraries_arrays_in_a_batch(producer):
    batch = {"x": producer(torch.arange(3, device="cuda"))}
    assert to_device(batch) is batch
    assert isinstance(to_host(batch)["x"], np.ndarray) and to_host(batch)["x"].tolist() == [0, 1, 2]
    moved = to_device(producers.Dlpack(torch.ones(1, dtype=torch.bfloat16)))
    assert moved.is_cuda and moved.dtype == torch.bfloat16 and moved.item() == 1


@simulator
@child
def test_a_second_gpu():
    x = to_device(torch.arange(2), 1)
    assert x.device.index == 1 and to_device(x).device.index == 0
    assert to_numpy(x).tolist() == to_numpy(producers.CudaInterface(x)).tolist() == [0, 1]
    with torch.cuda.device(1):
        assert to_device(x) is x


@pytest.mark.parametrize("device", ["gpu", "cuda:x", -1, 256, "cuda:256", None, True, 1.0])
def test_a_bad_device(device):
    kind = ValueError if type(device) in (str, int) else TypeError
    assert repr(device) in str(failure(kind, to_device, torch.ones(1), device))


@gpu
def test_a_meta_tensor_cannot_be_moved():
    batch = [torch.ones(1, device="meta")]
    with pytest.raises(TypeError, match=r"move batch\[0\] to cuda\. It is a meta tensor"):
        to_device(batch)


@gpu
@child
def test_an_ordinal_that_is_not_there():
    error = failure(RuntimeError, to_device, torch.ones(1), 99)
    assert isinstance(error, Error) and "to cuda:99: no such GPU. There " in str(error)
    assert to_device(torch.ones(1)).item() == 1


@gpu
@child
def test_no_gpu():
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    error = failure(RuntimeError, to_device, {"x": torch.ones(1)})
    assert "['x'] to cuda: no GPU can be used" in str(error)
    assert "CUDA_VISIBLE_DEVICES is ''" in str(error) and error.__cause__ is not None


class Failing:
    def __init__(self, x=None):
        self.x = x

    def to(self, device):
        raise RuntimeError("my own bug")

    def __dlpack_device__(self):
        raise RuntimeError("no export")


@gpu
@child
def test_an_objects_own_error_is_not_blamed_on_the_gpu():
    batch = {"a": Failing()}
    with pytest.raises(RuntimeError) as caught:
        to_device(batch)
    assert caught.value.args == ("my own bug",)
    assert caught.value.__notes__ == ["cudadbg was trying to move batch['a'] to cuda."]


@gpu
@child
def test_a_forked_worker():
    on_gpu = torch.ones(1, device="cuda")

    def collate(samples):
        assert to_host(samples) is samples and to_numpy(samples[0]).tolist() == [1]
        calls = [(to_device, samples), (to_host, on_gpu), (to_numpy, on_gpu)]
        return [str(failure(RuntimeError, *call)) for call in calls]

    (messages,) = torch.utils.data.DataLoader(
        [torch.ones(1)], num_workers=1, collate_fn=collate, multiprocessing_context="fork"
    )
    assert all("was forked" in text and "spawn" in text for text in messages), messages


@gpu
@pytest.mark.parametrize("route", ["to_device", "to_host", "to_numpy", "interface", "module"])
@child
def test_a_fault_is_noticed_with_its_window(route):
    alive = next_line()
    x = to_device(torch.ones(2))
    function, argument = {
        "to_device": (to_device, [torch.ones(1)]),
        "to_host": (to_host, {"x": x}),
        "to_numpy": (to_numpy, x),
        "interface": (to_numpy, producers.CudaInterface(x)),
        "module": (to_device, torch.nn.Linear(1, 1)),
    }[route]
    faults.launch("bad_store")
    with pytest.raises(DeviceFault) as caught:
        noticed = next_line()
        function(argument)
    fault = caught.value
    assert (fault.code, fault.device, fault.certainty) == (700, 0, "window")
    assert fault.noticed_at.lineno == noticed
    assert "only noticed" in str(fault) and f"test_transfer.py:{alive}" in str(fault)
    assert route == "interface" or "illegal memory access" in str(fault.__cause__)
    assert to_host([torch.ones(1)])[0].item() == 1


@gpu
@child
def test_out_of_memory():
    gc.disable()
    batch = {"small": torch.ones(1000), "huge": [torch.ones(1).expand(2**38)]}
    with pytest.raises(torch.cuda.OutOfMemoryError) as caught:
        to_device(batch)
    caught.match(r"move batch\['huge'\]\[0\] to cuda\. It needs 1024\.0 GiB, and only [\d.]+ GiB ")
    caught.match("GiB is free")
    caught.match("no restart")
    assert torch.cuda.memory_allocated() == 0
    assert to_device(batch["small"]).sum().item() == 1000


@simulator
@child
def test_what_a_transfer_waits_for():
    import cudasim

    def cost(function, *args, **kwargs):
        before = cudasim.counts()
        function(*args, **kwargs)
        return [cudasim.counts()[name] - before[name] for name in ("syncs", "copies")]

    x = torch.ones(4).pin_memory()
    on_gpu = x.cuda()
    batch = {"x": x, "more": [np.ones(2), rnn.pack_sequence([x])], "model": torch.nn.Linear(1, 1)}
    own = cost(lambda: [torch.ones(4).to("cuda", non_blocking=True) for _ in range(5)])
    assert cost(to_device, batch, non_blocking=True) == own
    with cudasim.hang_stream():
        assert cost(to_device, [x], non_blocking=True) == [0, 1]
    # A blocking transfer first polls for the earlier work, once a batch, so that Ctrl-C is heard.
    assert cost(x.cuda) == [1, 1]
    polls = cost(_core.wait_stream, 0, 0, 1.0)[0]
    assert cost(to_device, x) == [polls + 1, 1]
    assert cost(to_host, on_gpu) == cost(to_numpy, on_gpu) == [polls + cost(on_gpu.cpu)[0], 1]
    assert cost(to_device, [x, x.clone(), x.clone()]) == [polls + 3, 3]
    assert cost(to_device, [on_gpu]) == [0, 0]


@gpu
@child
def test_a_transfer_does_not_spoil_a_capture():
    x, pinned = torch.zeros(1, device="cuda"), torch.ones(1).pin_memory()
    side = torch.cuda.Stream()
    foreign = producers.CudaInterface(x, stream=side.cuda_stream)
    calls = [(to_host, x), (to_numpy, x), (to_numpy, foreign)]
    calls += [(to_device, pinned), (to_device, torch.nn.Linear(1, 1))]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        for call in calls:
            assert "spoil the CUDA graph capture" in str(failure(RuntimeError, *call))
        to_device(x).add_(to_device(pinned, non_blocking=True))
    graph.replay()
    assert x.item() == 1


VIEWS = {
    "plain": lambda x: x,
    "transposed": lambda x: x.T,
    "sliced": lambda x: x[1:, 1::2],
    "expanded": lambda x: x[1].expand(2, 4),
    "0-d": lambda x: x[1, 2],
    "empty": lambda x: x[:0],
}
PRODUCERS = [
    ("cpu", lambda x: x),
    ("cpu", producers.Dlpack),
    ("cpu", producers.OldDlpack),
    pytest.param("cuda", lambda x: x, marks=gpu),
    pytest.param("cuda", producers.Dlpack, marks=gpu),
    pytest.param("cuda", producers.OldDlpack, marks=gpu),
    pytest.param("cuda", producers.CudaInterface, marks=gpu),
]


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize(("device", "producer"), PRODUCERS)
def test_to_numpy(device, producer, view):
    for name in ["bool", "uint8", "int64", "float16", "bfloat16", "float64", "complex64"]:
        if name == "bfloat16" and producer is producers.CudaInterface:
            continue  # the interface has no name for it
        x = torch.arange(12).reshape(3, 4).to(getattr(torch, name))
        expected = VIEWS[view](x)
        array = to_numpy(producer(VIEWS[view](x.to(device))))
        assert type(array) is np.ndarray and array.shape == expected.shape
        assert array.dtype == ("float32" if name == "bfloat16" else name)
        assert array.tolist() == expected.tolist()


@pytest.mark.parametrize("device", DEVICES)
def test_to_numpy_of_what_numpy_refuses(device):
    x = torch.tensor([1.0, 2.0], device=device, requires_grad=True)
    assert to_numpy(x * 2).tolist() == [2, 4] and x.requires_grad
    assert to_numpy([x[0], x[1].bfloat16()]).tolist() == [1, 2]
    z = torch.tensor([1 + 2j], device=device).conj()
    assert to_numpy(z).tolist() == [1 - 2j] and to_numpy(z.imag).tolist() == [-2]
    assert to_numpy(torch.ones(1).to(torch.float8_e4m3fn).to(device)).dtype == "float32"


@gpu
def test_to_numpy_with_negative_strides_and_a_side_stream():
    with torch.cuda.stream(side := torch.cuda.Stream()):
        x = torch.arange(4, device="cuda")
    last = (x.data_ptr() + 24, False)
    backwards = producers.CudaInterface(x, data=last, strides=(-8,), stream=side.cuda_stream)
    assert to_numpy(backwards).tolist() == [3, 2, 1, 0]


def test_to_numpy_of_host_data():
    array = np.arange(4)[::2]
    assert to_numpy(array) is array and to_numpy(3).shape == ()
    assert to_numpy([[1, 2]]).tolist() == [[1, 2]]
    x = torch.ones(2)
    assert np.shares_memory(to_numpy(x), x.numpy())


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: torch.ones(2).to_sparse(), "sparse"),
        (lambda: torch.ones(2, device="meta"), "meta"),
        (lambda: {"x": torch.ones(1)}, "dict"),
        (lambda: None, "None"),
        (lambda: [torch.ones(1), torch.ones(2)], "does not form one array"),
        (lambda: producers.Dlpack(None), "failed to export"),
    ],
)
def test_to_numpy_names_what_it_cannot_read(make, cause):
    assert cause in str(failure(TypeError, to_numpy, make()))


@pytest.mark.parametrize(
    ("function", "wrap"),
    [
        (to_host, lambda x: {"a": [x], "b": Doubling([x, iter(())])}),
        (to_host, lambda x: [x, Failing(x)]),
        (to_numpy, lambda x: [x, [x]]),
        (to_numpy, lambda x: producers.Dlpack(Failing(x))),
        (to_numpy, lambda x: {"x": x}),
        pytest.param(to_device, lambda x: [x, Opaque(x)], marks=gpu),
        pytest.param(to_device, lambda x: _with_mask(Row([]), x), marks=gpu),
        pytest.param(to_device, lambda x: [x, x[:1].expand(2**38)], marks=gpu),
    ],
)
def test_an_exception_keeps_no_tensor_alive(function, wrap):
    x = torch.ones(2)
    alive = weakref.ref(x)
    gc.disable()
    try:
        function(wrap(x))
    except (TypeError, RuntimeError):
        del x
        assert alive() is None
    else:
        pytest.fail("nothing was raised")
    finally:
        gc.enable()


def test_the_error_that_the_caller_is_handling_keeps_its_locals():
    def fail(clue):
        raise KeyError

    try:
        fail("kept")
    except KeyError as error:
        failure(TypeError, to_host, iter(()))
        assert error.__traceback__.tb_next.tb_frame.f_locals == {"clue": "kept"}


def test_without_pytorch():
    code = (
        "import sys; sys.modules['torch'] = None; import cudadbg, numpy;"
        "print(cudadbg.to_numpy(cudadbg.to_host([numpy.ones(1)]))); cudadbg.to_device(1)"
    )
    result = children.python("-c", code)
    assert result.stdout == "[[1.]]\n" and "pip install torch" in result.stderr
