"""Cut a parameter's tensors into blocks of rows, and join them again."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nbdist.plan import Block
from nbdist.ps.unit import map_tensors


def cut(entry: Any, shape: Sequence[int], blocks: Sequence[Block]) -> list[Any]:
    """Each block's part of a tensor or of optimizer state. What is not of ``shape`` is repeated."""

    def rows(block: Block, tensor: Tensor) -> Tensor:
        if tensor.shape != shape:
            return tensor
        if not tensor.is_sparse:
            return tensor[block.start : block.stop]
        return tensor.narrow_copy(0, block.start, block.stop - block.start).coalesce()

    if len(blocks) == 1:
        return [entry]
    return [map_tensors(entry, partial(rows, block)) for block in blocks]


def join(parts: Sequence[Any], shape: Sequence[int], blocks: Sequence[Block]) -> Any:
    """The inverse of `cut`."""
    first = parts[0]
    if len(blocks) == 1:
        return first
    if isinstance(first, dict):
        return {key: join([part[key] for part in parts], shape, blocks) for key in first}
    if type(first) in (list, tuple):
        return type(first)(join(items, shape, blocks) for items in zip(*parts, strict=True))
    if isinstance(first, Tensor) and first.shape == (blocks[0].stop, *shape[1:]):
        return torch.cat(list(parts))
    return first
