"""Ops that have no CPU kernel, or whose CPU kernel differs in what it takes or leaves behind.

An adapter gets the op and its arguments as CPU tensors, and returns the op's results. None stands
for a result that nothing will read.
"""

import contextlib

import torch

aten = torch.ops.aten

ADAPTERS = {}


def adapter(*names):
    def register(function):
        ADAPTERS.update(dict.fromkeys(names, function))
        return function

    return register


@contextlib.contextmanager
def drawing_from(generator_state):
    """Repeats the random numbers of a forward pass, and leaves the generator as it was."""
    current = torch.get_rng_state()
    if generator_state is not None:
        torch.set_rng_state(generator_state)
    try:
        yield
    finally:
        torch.set_rng_state(current)


def _into_out(a, result):
    """For an adapter that serves the out= overload too."""
    if hasattr(a, "out"):
        return a.out.resize_(result.shape).copy_(result)
    return result


@adapter("cudnn_convolution", "cudnn_convolution_transpose")
def _cudnn_convolution(op, a):
    transposed = hasattr(a, "output_padding")
    extra = a.output_padding if transposed else [0] * len(a.stride)
    geometry = a.stride, a.padding, a.dilation, transposed, extra, a.groups
    return _into_out(a, aten.convolution(a.self, a.weight, None, *geometry))


@adapter("_conv_depthwise2d", "conv_depthwise3d")
def _depthwise_convolution(op, a):
    geometry = a.stride, a.padding, a.dilation, False, [0] * len(a.stride), a.self.size(1)
    return _into_out(a, aten.convolution(a.self, a.weight, a.bias, *geometry))


@adapter("cudnn_batch_norm")
def _cudnn_batch_norm(op, a):
    statistics = a.running_mean, a.running_var, a.training, a.exponential_average_factor
    return *aten.native_batch_norm(a.input, a.weight, a.bias, *statistics, a.epsilon), None


@adapter("cudnn_batch_norm_backward")
def _cudnn_batch_norm_backward(op, a):
    statistics = a.running_mean, a.running_var, a.save_mean, a.save_var, True, a.epsilon
    return aten.native_batch_norm_backward(
        a.grad_output, a.input, a.weight, *statistics, [True] * 3
    )


@adapter("cudnn_grid_sampler")
def _cudnn_grid_sampler(op, a):
    return aten.grid_sampler_2d(a.self, a.grid, 0, 0, True)


@adapter("cudnn_grid_sampler_backward")
def _cudnn_grid_sampler_backward(op, a):
    return aten.grid_sampler_2d_backward(a.grad_output, a.self, a.grid, 0, 0, True, [True, True])


@adapter("_softmax", "_log_softmax")
def _softmax(op, a):
    if a.half_to_float:
        a.self, a.half_to_float = a.self.float(), False
    return op(**vars(a))


@adapter("_softmax_backward_data", "_log_softmax_backward_data")
def _softmax_backward(op, a):
    a.input_dtype = a.grad_output.dtype
    return op(**vars(a))


@adapter("log_sigmoid_backward")
def _log_sigmoid_backward(op, a):
    a.buffer = aten.log_sigmoid_forward(a.self)[1]
    return op(**vars(a))


def _rms_norm(x, shape, weight, scale):
    dims = list(range(-len(shape), 0))
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    scale = scale(wide.pow(2).mean(dims, keepdim=True))
    return wide * scale if weight is None else wide * scale * weight, scale


@adapter("_fused_rms_norm")
def _fused_rms_norm(op, a):
    wide = torch.promote_types(a.input.dtype, torch.float32)
    eps = torch.finfo(wide).eps if a.eps is None else a.eps
    return _rms_norm(a.input, a.normalized_shape, a.weight, lambda mean: (mean + eps).rsqrt())


@adapter("_fused_rms_norm_backward")
def _fused_rms_norm_backward(op, a):
    dims = list(range(-len(a.normalized_shape), 0))
    scale = a.rstd.reshape(*a.input.shape[: dims[0]], *[1] * len(dims))
    normal = a.input * scale
    grad = a.grad_out if a.weight is None else a.grad_out * a.weight
    grad_input = (grad - normal * (grad * normal).mean(dims, keepdim=True)) * scale
    return grad_input, (a.grad_out * normal).reshape(-1, *a.normalized_shape).sum(0)


@adapter("_embedding_bag", "_embedding_bag_forward_only")
def _embedding_bag(op, a):
    """The CPU skips the by-products when it can, and CUDA's backward needs them."""
    output, _, _, max_indices = aten._embedding_bag(**vars(a))
    positions = torch.arange(len(a.indices), dtype=a.offsets.dtype)
    bags = torch.searchsorted(a.offsets, positions, right=True) - 1
    sizes = torch.bincount(
        bags[(a.indices != a.padding_idx) & (bags >= 0)], minlength=len(a.offsets)
    )
    return output, bags, sizes, max_indices if max_indices.dim() == 2 else None


@adapter("cudnn_affine_grid_generator")
def _cudnn_affine_grid(op, a):
    return aten.affine_grid_generator(a.theta, [a.N, a.C, a.H, a.W], True)


@adapter("cudnn_affine_grid_generator_backward")
def _cudnn_affine_grid_backward(op, a):
    return aten.affine_grid_generator_backward(a.grad, [a.N, a.C, a.H, a.W], True)


@adapter("_cudnn_ctc_loss")
def _cudnn_ctc_loss(op, a):
    lengths = [torch.as_tensor(each).tolist() for each in (a.input_lengths, a.target_lengths)]
    inputs = a.log_probs, a.targets, *lengths
    loss, log_alpha = aten._ctc_loss(*inputs, a.blank, a.zero_infinity)
    seed = torch.ones_like(loss)
    return loss, aten._ctc_loss_backward(seed, *inputs, loss, log_alpha, a.blank, a.zero_infinity)
