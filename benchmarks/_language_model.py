"""A decoder in plain PyTorch, which can be captured and which compiles in little time."""

from typing import NamedTuple

import torch
from torch import nn


class Size(NamedTuple):
    """GPT-2 small's, with a third of its layers."""

    layers: int = 4
    width: int = 768
    heads: int = 12
    vocabulary: int = 50304
    batch: int = 4
    tokens: int = 512


class _Block(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.heads, width = size.heads, size.width
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        up, down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), up, nn.GELU(), down)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        parts = self.project(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(*parts.unbind(), is_causal=True)
        x = x + self.merge(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def model_and_ids(size: Size) -> tuple[nn.Module, torch.Tensor]:
    """The model maps ids to logits."""
    with torch.device("cuda"):
        blocks = (_Block(size) for _ in range(size.layers))
        table = nn.Embedding(size.vocabulary, size.width)
        model = nn.Sequential(table, *blocks, nn.Linear(size.width, size.vocabulary))
        return model.half(), torch.randint(size.vocabulary, (size.batch, size.tokens))


def loss(model: nn.Module, ids: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(model(ids).flatten(0, 1).float(), ids.flatten())
