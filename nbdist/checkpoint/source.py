"""A checkpoint as the place that parameters move from, so that loading is one more transaction."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from nbdist import comm
from nbdist.checkpoint import contents
from nbdist.checkpoint.contents import Outline
from nbdist.checkpoint.storage import Key, Reader
from nbdist.ps.tables import state as table_state
from nbdist.ps.tables.spec import Chunk, Progress
from nbdist.sharding.store import Content, Slot
from nbdist.sharding.tiles import Tile, shape_of

if TYPE_CHECKING:
    from nbdist.job.job import Job


class Source:
    """Stands in for each slot's store while the slots are staged."""

    def __init__(self, job: Job, reader: Reader, outline: Outline, weights_only: bool) -> None:
        groups = job.groups() if job.optimizer is not None else []
        self._steps_on_device = {
            slot
            for group in groups
            for slot in group.slots
            if group.options.get("fused") or group.options.get("capturable")
        }
        self._reader, self._names = reader, outline.names
        self._kept = {slot: slot.store for slot in outline.names} if weights_only else {}

    def export(self, slot: Slot) -> Content | None:
        current = self._kept[slot].export(slot) if slot in self._kept else None
        if comm.world().rank != 0:
            return None
        everything = tuple(((0, size),) for size in slot.info.shape)
        value = self._tile(self._key(slot), everything, slot.param.dtype, "cpu")
        if current is not None:
            return Content(value, None, current.state)
        return Content(value, None, self._state(slot, everything, "cpu"))

    def read_tile(self, slot: Slot, tile: Tile) -> tuple[Tensor, dict[str, Any]]:
        param = slot.param
        value = self._tile(self._key(slot), tile, param.dtype, param.device)
        if slot in self._kept:
            return value, self._kept[slot].shard(slot).state  # type: ignore[attr-defined]
        return value, self._state(slot, tile, param.device)

    def saved_table(self, slot: Slot) -> SavedTable:
        return SavedTable(self._reader, self._names[slot][0])

    def _key(self, slot: Slot) -> Key:
        return "model", self._names[slot][0]

    def _state(self, slot: Slot, tile: Tile, device: torch.device | str) -> dict[str, Any]:
        """Cast and placed as `torch.optim.Optimizer.load_state_dict` would."""
        reader, state = self._reader, {}
        for entry in reader.children("optimizer", "state", slot.name):
            key = ("optimizer", "state", slot.name, entry)
            if slot.info.shape and reader.shape(key) == tuple(slot.info.shape):
                # State that followed the parameter's dtype goes on following it.
                follows = reader.dtype(key) == reader.dtype(self._key(slot))
                dtype = slot.param.dtype if follows else reader.dtype(key)
                state[entry] = self._tile(key, tile, dtype, device)
            else:
                state[entry] = value = reader.whole(key)
                if isinstance(value, Tensor) and (entry != "step" or slot in self._steps_on_device):
                    state[entry] = value.to(device)
        return state

    def _tile(self, key: Key, tile: Tile, dtype: torch.dtype, device: torch.device | str) -> Tensor:
        local = torch.empty(shape_of(tile), dtype=dtype, device=device)
        self._reader.fill(key, list(contents.boxes(tile, local)))
        return local


@dataclass(frozen=True)
class SavedTable:
    """Reads as a `Table` does."""

    reader: Reader
    anchor: str

    @property
    def columns(self) -> dict[str, Key]:
        keys = {name: contents.table_entry(self.anchor, name) for name in table_state.NAMES[1:]}
        return {name: key for name, key in keys.items() if key in self.reader.entries}

    def progress(self) -> Progress:
        entry = self.reader.whole(contents.table_entry(self.anchor, "progress"))
        return table_state.decode_progress(entry, self.columns)

    def chunks(self, part: int = 0, parts: int = 1) -> Iterator[Chunk]:
        reader, columns = self.reader, self.columns
        for saved in reader.entries[columns["keys"]].chunks[part::parts]:
            chunk = {}
            for name, key in columns.items():
                width = (reader.shape(key) or ())[1:]
                chunk[name] = torch.empty(
                    *saved.sizes, *width, dtype=reader.dtype(key), device="cpu"
                )
                reader.fill(key, [((saved.offsets[0], *[0] * len(width)), chunk[name])])
            yield chunk
