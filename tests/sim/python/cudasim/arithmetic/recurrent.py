"""cuDNN's recurrent layers and CUDA's fused cells. See adapters.py."""

import torch

from .adapters import adapter, aten, drawing_from
from .aliases import gradients

_LAYERS = ("rnn_relu", "rnn_tanh", "lstm", "gru")  # by cudnnRNNMode_t
_RESERVE_BYTES = 8192  # as in runtime/cudnn.cpp


def _run_layers(a, x, hx, cx, *weights):
    layer = getattr(aten, _LAYERS[a.mode])
    state = [hx, cx] if _LAYERS[a.mode] == "lstm" else hx
    has_biases = a.weight_stride0 >= 4
    common = state, weights, has_biases, a.num_layers, a.dropout, a.train, a.bidirectional
    if a.batch_sizes:
        return layer.data(x, torch.tensor(a.batch_sizes), *common)
    return layer.input(x, *common, a.batch_first)


@adapter("_cudnn_rnn")
def _cudnn_rnn(op, a):
    state = torch.get_rng_state()
    reserve = torch.cat([state, state.new_zeros(_RESERVE_BYTES - len(state))])
    output, hy, *cy = _run_layers(a, a.input, a.hx, a.cx, *a.weight)
    return output, hy, cy[0] if cy else None, reserve


@adapter("_cudnn_rnn_backward")
def _cudnn_rnn_backward(op, a):
    with drawing_from(a.reserve[: len(torch.get_rng_state())].clone()):
        x, hx, cx, *weights = gradients(
            lambda *inputs: _run_layers(a, *inputs),
            [a.input, a.hx, a.cx, *a.weight],
            [a.grad_output, a.grad_hy, a.grad_cy],
        )
    return x, hx, cx, weights


def _biased(gates, bias):
    return gates if bias is None else gates + bias


def _lstm_cell(gates, cx):
    admit, forget, candidate, reveal = gates.chunk(4, 1)
    cy = forget.sigmoid() * cx + admit.sigmoid() * candidate.tanh()
    return reveal.sigmoid() * cy.tanh(), cy


@adapter("_thnn_fused_lstm_cell")
def _fused_lstm_cell(op, a):
    gates = _biased(a.input_gates, a.input_bias) + _biased(a.hidden_gates, a.hidden_bias)
    return *_lstm_cell(gates, a.cx), gates


@adapter("_thnn_fused_lstm_cell_backward_impl")
def _fused_lstm_cell_backward(op, a):
    gates, cx = gradients(_lstm_cell, [a.workspace, a.cx], [a.grad_hy, a.grad_cy])
    return gates, cx, gates.sum(0)


def _gru_cell(reset, keep, new_input, new_hidden, hx):
    new = (new_input + reset.sigmoid() * new_hidden).tanh()
    return [(hx - new) * keep.sigmoid() + new]


@adapter("_thnn_fused_gru_cell")
def _fused_gru_cell(op, a):
    x = _biased(a.input_gates, a.input_bias).chunk(3, 1)
    h = _biased(a.hidden_gates, a.hidden_bias).chunk(3, 1)
    parts = x[0] + h[0], x[1] + h[1], x[2], h[2], a.hx
    return *_gru_cell(*parts), torch.cat(parts, 1)


@adapter("_thnn_fused_gru_cell_backward")
def _fused_gru_cell_backward(op, a):
    *shared, new_input, new_hidden, hx = gradients(_gru_cell, a.workspace.chunk(5, 1), [a.grad_hy])
    inputs, hidden = torch.cat([*shared, new_input], 1), torch.cat([*shared, new_hidden], 1)
    return inputs, hidden, hx, inputs.sum(0), hidden.sum(0)
