"""A checkpoint as the place that parameters move from, so that loading is one more transaction."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from nbdist import comm
from nbdist.checkpoint import contents
from nbdist.checkpoint.contents import Outline
from nbdist.checkpoint.storage import Key, Reader
from nbdist.plan import Served
from nbdist.ps.tables import state as table_state
from nbdist.ps.tables.spec import Chunk, TableProgress
from nbdist.sharding.mesh_store import MeshStore
from nbdist.sharding.reshard import uncut
from nbdist.sharding.state import JobState
from nbdist.sharding.store import Content, ContentSpec, Slot, Source, specs_of
from nbdist.sharding.tiles import Tile, shape_of, whole_tile


class CheckpointSource(Source):
    """With ``weights_only``, each slot keeps the optimizer state that it has."""

    def __init__(self, job: JobState, reader: Reader, outline: Outline, weights_only: bool) -> None:
        self._steps_on_device = {
            slot
            for group in job.groups()
            for slot in group.slots
            if group.options.get("fused") or group.options.get("capturable")
        }
        self._reader, self._names = reader, outline.names
        self._weights_only = weights_only

    def specs(self, slots: Sequence[Slot]) -> list[ContentSpec]:
        """Trainers read their own shards, so only servers' state has to travel."""
        served = [s for s in slots if self._weights_only and isinstance(s.placement, Served)]
        specs = specs_of(served, lambda slot: slot.store)
        return [replace(specs.get(slot, ContentSpec()), grad=None) for slot in slots]

    def export(self, slot: Slot, spec: ContentSpec) -> Content | None:
        current = slot.store.export(slot, spec) if self._weights_only else None
        if comm.world().rank != 0:
            return None
        everything = whole_tile(slot.info.shape)
        value = self._tile(self._key(slot), everything, slot.param.dtype, "cpu")
        if current is not None:
            return Content(value, None, current.state)
        return Content(value, None, self._state(slot, everything, "cpu"))

    def read_shard(self, slot: Slot, tile: Tile) -> Content:
        param, store = slot.param, slot.store
        value = self._tile(self._key(slot), tile, param.dtype, param.device)
        if self._weights_only and isinstance(store, MeshStore):
            return Content(value, None, store.shards.of(slot).state)
        return Content(value, None, self._state(slot, tile, param.device))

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
                    state[entry] = uncut(value.to(device), shape_of(tile))
        return state

    def _tile(self, key: Key, tile: Tile, dtype: torch.dtype, device: torch.device | str) -> Tensor:
        local = torch.empty(shape_of(tile), dtype=dtype, device=device)
        self._reader.fill(key, list(contents.boxes(tile, local)))
        return local


@dataclass(frozen=True)
class SavedTable:
    """Reads as a `ShardedTable` does."""

    reader: Reader
    anchor: str

    @property
    def columns(self) -> dict[str, Key]:
        keys = {name: contents.table_entry(self.anchor, name) for name in table_state.NAMES[1:]}
        return {name: key for name, key in keys.items() if key in self.reader.entries}

    def progress(self) -> TableProgress:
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
