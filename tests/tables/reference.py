"""A dense `nn.Embedding` that stands for a dynamic table over a known set of keys."""

import torch
from torch import nn

KEYS = torch.tensor(
    sorted([-(2**63), -(2**40), -7, -1, 0, 1, 2, 3, 5, 8, 2**31, 2**53 + 1, 2**62, 2**63 - 1])
)
DIM = 3


def start_rows() -> torch.Tensor:
    generator = torch.Generator().manual_seed(5)
    return torch.randn(len(KEYS), DIM, dtype=torch.float64, generator=generator)


class Dense(nn.Embedding):
    def __init__(self, sparse: bool = True) -> None:
        super().__init__(len(KEYS), DIM, sparse=sparse, _weight=start_rows())

    def forward(self, ids):
        return super().forward(torch.searchsorted(KEYS, ids))


def batch(seed: int, length: int) -> torch.Tensor:
    """Ids with repeats."""
    return KEYS[torch.randint(len(KEYS), (length,), generator=torch.Generator().manual_seed(seed))]


def loss_of(rows: torch.Tensor) -> torch.Tensor:
    """Weighs each position differently, so that mixing up rows changes the gradient."""
    weights = torch.arange(rows.numel(), dtype=rows.dtype).view_as(rows).cos()
    return (rows * weights + rows.square() / 4).sum()
