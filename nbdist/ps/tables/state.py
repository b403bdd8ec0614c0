"""A table as entries of a ``state_dict``: tensors alone, so that any tool can store them."""

from collections.abc import Container, Mapping
from contextvars import ContextVar

import numpy as np
import torch
from torch import Tensor

from nbdist.ps.tables.spec import Chunk, Spec, TableProgress

FORMAT = 1

_FAMILIES = ("", "sgd", "adagrad", "adam")
_SLOTS = ("momentum_buffer", "sum", "exp_avg", "exp_avg_sq", "max_exp_avg_sq")

NAMES = ("progress", "keys", "rows", "last_used", "uses", *(f"slots.{name}" for name in _SLOTS))
"""Every entry there may be."""

REQUIRED = NAMES[:4]

omitted = ContextVar("omitted", default=False)
"""While true, ``state_dict`` leaves the rows out: a checkpoint has the shards write their own."""


def encode(progress: TableProgress, whole: Chunk) -> dict[str, Tensor]:
    family = _FAMILIES.index(progress.family)
    numbers = [FORMAT, progress.steps, progress.era, family]
    # Integers, so that casting a state_dict's floats to half precision can't garble them.
    numbers.append(int(np.float64(progress.accumulator).view(np.int64)))
    return {"progress": torch.tensor(numbers, device="cpu"), **whole}


def decode(entries: Mapping[str, Tensor], spec: Spec) -> tuple[TableProgress, Chunk]:
    """Raises `ValueError` if the entries are not a table of this width."""
    progress = decode_progress(entries["progress"], entries)
    whole = {name: value.detach() for name, value in entries.items() if name != "progress"}
    check(whole, spec.dim)
    if len(np.unique(whole["keys"].cpu().numpy())) != len(whole["keys"]):
        raise ValueError("the table's `keys` are not distinct.")
    return progress, whole


def decode_progress(entry: Tensor, names: Container[str]) -> TableProgress:
    version, *numbers = entry.flatten().tolist() or [None]
    if version != FORMAT:
        raise ValueError(
            f"the table is stored in format {version}, and this nbdist reads format {FORMAT}. "
            "Upgrade nbdist."
        )
    if len(numbers) != 4 or numbers[2] not in range(len(_FAMILIES)):
        raise ValueError("the table's `progress` entry is damaged.")
    steps, era, family, accumulator = numbers
    slots = tuple(name for name in _SLOTS if f"slots.{name}" in names)
    accumulator = float(np.int64(accumulator).view(np.float64))
    return TableProgress(steps, era, _FAMILIES[family], slots, accumulator)


def check(chunk: Chunk, dim: int) -> None:
    length = chunk["keys"].numel()
    for name, value in chunk.items():
        wide = name == "rows" or name.startswith("slots.")
        shape = (length, dim) if wide else (length,)
        if value.shape != shape:
            raise ValueError(f"the table's `{name}` has shape {tuple(value.shape)}, not {shape}.")
        if not wide and value.dtype != torch.int64:
            raise ValueError(f"the table's `{name}` is {value.dtype}, not torch.int64.")
