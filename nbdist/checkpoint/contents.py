"""What saving and loading both need to know about a job's state."""

from __future__ import annotations

import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, product
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nbdist import comm
from nbdist._torch import dynamo
from nbdist.ps.tables import state as table_state
from nbdist.sharding.state import JobState
from nbdist.sharding.store import Slot
from nbdist.sharding.tiles import Tile


@dataclass(frozen=True)
class Outline:
    """The model's ``state_dict``, without reading a parameter or a table."""

    names: dict[Slot, list[str]]
    """The keys of each parameter; a tied one has several."""
    rest: dict[str, Any]
    """Buffers and extra state, as `torch.nn.Module.load_state_dict` takes them."""

    @classmethod
    def of(cls, job: JobState) -> Outline:
        rest = state_without_tables(job.model)
        slots = {id(slot.param): slot for slot in job.slots}
        names: dict[Slot, list[str]] = {slot: [] for slot in job.slots}
        for key, value in list(rest.items()):
            if id(value) in slots:
                names[slots[id(value)]].append(key)
                del rest[key]
            elif isinstance(value, Tensor):
                rest[key] = value.detach()
        return cls({slot: keys or [slot.name] for slot, keys in names.items()}, rest)


def state_without_tables(model: nn.Module) -> dict[str, Any]:
    """The model's ``state_dict`` with the parameters themselves, so that none is read."""
    token = table_state.omitted.set(True)
    try:
        with dynamo.originals(model):
            return model.state_dict(keep_vars=True)
    finally:
        table_state.omitted.reset(token)


def table_entry(anchor: str, column: str) -> tuple[str, str]:
    """A table's columns lie beside its anchor, as in the module's own ``state_dict``."""
    return "model", anchor.removesuffix("weight") + column


def aliases(key: str, others: Sequence[str], is_table: bool) -> dict[Any, Any]:
    """The entries of a tied parameter's ``others`` keys, each with the one that it stands for."""
    found = {("model", other): ("model", key) for other in others}
    for other, column in product(others, table_state.NAMES if is_table else ()):
        found[table_entry(other, column)] = table_entry(key, column)
    return found


def boxes(tile: Tile, local: Tensor) -> Iterator[tuple[tuple[int, ...], Tensor]]:
    """The contiguous parts of a shard: where each starts in the whole, and a view of it."""
    dims = []
    for ranges in tile:
        ends = accumulate(stop - start for start, stop in ranges)
        dims.append(
            [(a, slice(end - (b - a), end)) for (a, b), end in zip(ranges, ends, strict=True)]
        )
    for box in product(*dims):
        yield tuple(start for start, _ in box), local[tuple(span for _, span in box)]


def optimizer_kind(job: JobState) -> str | None:
    return " and ".join(type(optimizer).__name__ for optimizer in job.optimizers) or None


def param_groups(job: JobState) -> list[dict[str, Any]]:
    """The groups of one optimizer after another, with names for parameters."""
    return [
        {**group.options, "params": [slot.name for slot in group.slots]} for group in job.groups()
    ]


def state_of(extra: Any) -> Any:
    return extra.state_dict() if hasattr(extra, "state_dict") else extra


def checked_extra(extra: Mapping[str, Any] | None) -> dict[str, Any]:
    if extra is None:
        return {}
    if not isinstance(extra, Mapping) or not all(isinstance(name, str) for name in extra):
        raise TypeError('extra must map names to objects, as in extra={"scheduler": scheduler}.')
    return dict(extra)


def random_state() -> dict[str, Any]:
    device = comm.world().device
    state = {"torch": torch.get_rng_state(), "python": random.getstate()}
    if device.type == "cuda":
        state["cuda"] = torch.cuda.get_rng_state(device)
    return {**state, "numpy": np.random.get_state()}


def set_random_state(state: dict[str, Any]) -> None:
    torch.set_rng_state(state["torch"])
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    device = comm.world().device
    if device.type == "cuda" and "cuda" in state:
        torch.cuda.set_rng_state(state["cuda"], device)
