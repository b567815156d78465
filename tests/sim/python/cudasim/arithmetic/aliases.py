"""CPU tensors over device memory, and moving results into it."""

import torch

_CPU = torch.device("cpu")
_Key = torch._C.DispatchKey
_KeySet = torch._C.DispatchKeySet
_INCLUDED = _KeySet(_Key.BackendSelect)
_NO_AUTOCAST = _KeySet(_Key.AutocastCPU) | _KeySet(_Key.AutocastCUDA)
_NO_AUTOGRAD = (
    _NO_AUTOCAST
    | _KeySet(_Key.ADInplaceOrView)
    | _KeySet(_Key.AutogradFunctionality)
    | _KeySet(_Key.AutogradOther)
)


class PlainDispatch:
    """Inside, ops go straight to their kernels: no autograd, autocast, modes or transforms."""

    def __enter__(self):
        self._keys = torch._C._ForceDispatchKeyGuard(_INCLUDED, _NO_AUTOGRAD)
        self._functions = torch._C.DisableTorchFunction()
        self._keys.__enter__()
        self._functions.__enter__()

    def __exit__(self, *exception):
        self._functions.__exit__(*exception)
        self._keys.__exit__(*exception)


def gradients(function, inputs, output_gradients):
    """Differentiates a CPU function from below autograd. None stands for no input or gradient."""
    keys = _INCLUDED | _KeySet(_Key.ADInplaceOrView)
    with (
        torch.inference_mode(False),
        torch._C._ForceDispatchKeyGuard(keys, _NO_AUTOCAST),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(torch.detach, torch.detach),  # not the user's
        torch.autograd.set_multithreading_enabled(False),
    ):
        leaves = [None if x is None else x.clone().requires_grad_() for x in inputs]
        pairs = zip(function(*leaves), output_gradients, strict=False)
        outputs, seeds = zip(*(pair for pair in pairs if pair[1] is not None), strict=True)
        present = [leaf for leaf in leaves if leaf is not None]
        found = iter(torch.autograd.grad(outputs, present, seeds, materialize_grads=True))
        return [None if leaf is None else next(found).detach() for leaf in leaves]


def alias(tensor):
    if tensor.is_sparse:
        parts = alias(tensor._indices()), alias(tensor._values())
        return _sparse_like(tensor, *parts)
    if tensor._is_zerotensor():
        return torch.zeros(tensor.shape, dtype=tensor.dtype)
    storage = tensor.untyped_storage()
    if tensor.numel() == 0:
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    memory = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), _CPU, storage.nbytes()
    )
    result = torch.empty(0, dtype=tensor.dtype)
    result.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())
    if tensor.is_conj():
        torch._C._set_conj(result, True)
    if tensor.is_neg():
        torch._C._set_neg(result, True)
    return result


def _sparse_like(model, indices, values):
    return torch.sparse_coo_tensor(
        indices, values, model.shape, is_coalesced=model.is_coalesced(), check_invariants=False
    )


def each_tensor(function, value):
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, (list, tuple)):
        return [each_tensor(function, item) for item in value]
    return value


def on_host(value):
    """The CPU's version of one argument."""
    if isinstance(value, torch.Tensor):
        if value.is_cuda:
            return alias(value)
        return value.clone() if value.dim() == 0 else value  # a graph keeps a scalar's value
    if isinstance(value, (list, tuple)):
        return [on_host(item) for item in value]
    if isinstance(value, torch.device):
        return _CPU
    if isinstance(value, torch.Generator) and value.device.type == "cuda":
        return _host_generator(value)
    return value


def _host_generator(generator):
    if torch.cuda.is_current_stream_capturing():  # its offset cannot be read now
        return None
    return torch.Generator().manual_seed(
        (generator.initial_seed() + generator.get_offset()) % 2**64
    )


def store(target, result):
    """Copies a result, or a list of them, into aliases. None in either means nothing to store."""
    if isinstance(target, list):
        for pair in zip(target, result or (), strict=False):
            store(*pair)
    elif isinstance(target, torch.Tensor) and result is not None:
        if target.numel() == 0 or result.numel() == 0:
            return  # a by-product that only one of the two kernels has
        result = result.reshape(target.shape) if result.dim() else result.expand(target.shape)
        for dim, stride in enumerate(target.stride()):
            if stride == 0:
                target, result = target.narrow(dim, 0, 1), result.narrow(dim, 0, 1)
        target.copy_(result)


def to_device(result, device):
    """A new CUDA tensor with these values, made without a launch."""
    if result.is_sparse:
        parts = to_device(result._indices(), device), to_device(result._values(), device)
        return _sparse_like(result, *parts)
    tensor = torch.empty_like(result, device=device)
    store(alias(tensor), result)
    return tensor
