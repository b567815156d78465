"""to_device, to_host and to_numpy."""

import gc
import os
import warnings
import weakref

import numpy as np
import pytest
import torch
from torch.nn.utils import rnn

from cudadbg import DeviceFault, Error, _core, to_device, to_host, to_numpy
from support import children, faults, next_line, producers
from support.errors import failure

from .test_batches import Doubling, Opaque, Row, with_mask

pytestmark = pytest.mark.sanitized

gpu = pytest.mark.gpu
simulator = pytest.mark.simulator
child = pytest.mark.child
DEVICES = ["cpu", pytest.param("cuda", marks=gpu)]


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
        pytest.param(to_device, lambda x: with_mask(Row([]), x), marks=gpu),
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
