"""The fused attention kernels, which only CUDA has. See adapters.py."""

import itertools

import torch

from .adapters import adapter, aten, drawing_from
from .aliases import gradients

# Backward must draw the dropout that forward drew. Forward leaves a ticket in place of the
# log-sum-exp, which nothing else reads, and the generator's state is kept here under that ticket.
_TICKETS = 4096
_tickets = itertools.cycle(range(_TICKETS))
_generator_states = {}


def _attend(a, query, key, value, bias):
    is_causal = a.is_causal
    if is_causal and bias is not None:
        visible = torch.ones(query.size(-2), key.size(-2), dtype=torch.bool).tril()
        bias, is_causal = bias.masked_fill(~visible, -torch.inf), False
    grouped = query.size(-3) != key.size(-3)
    return aten.scaled_dot_product_attention(
        query, key, value, bias, a.dropout_p, is_causal, scale=a.scale, enable_gqa=grouped
    )


@adapter(*(f"_scaled_dot_product_{kind}_attention" for kind in ("efficient", "flash", "cudnn")))
def _attention(op, a):
    ticket = None
    if a.dropout_p:
        ticket = next(_tickets)
        _generator_states[ticket] = torch.get_rng_state()
    output = _attend(a, a.query, a.key, a.value, getattr(a, "attn_bias", None))
    return output, None if ticket is None else torch.tensor(ticket)


@adapter(
    *(f"_scaled_dot_product_{kind}_attention_backward" for kind in ("efficient", "flash", "cudnn"))
)
def _attention_backward(op, a):
    bias = getattr(a, "attn_bias", None)
    inputs = [a.query, a.key, a.value]
    if hasattr(a, "grad_input_mask") and a.grad_input_mask[3]:
        inputs.append(bias)

    def forward(query, key, value, bias=bias):
        return [_attend(a, query, key, value, None if bias is None else bias.clone())]

    state = _generator_states[int(a.logsumexp.flatten()[0])] if a.dropout_p else None
    with drawing_from(state):
        return gradients(forward, inputs, [a.grad_out if hasattr(a, "grad_out") else a.grad_out_])
