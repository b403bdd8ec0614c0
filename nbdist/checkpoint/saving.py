"""Writing a checkpoint: each process writes what it holds, then trainer0 commits."""

from __future__ import annotations

import hashlib
import uuid
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from nbdist import comm
from nbdist.checkpoint import contents, folder, storage
from nbdist.checkpoint.contents import Outline
from nbdist.checkpoint.folder import CheckpointError
from nbdist.checkpoint.storage import Key, Writer, Written
from nbdist.ps.tables import state as table_state
from nbdist.ps.tables.rows import Rows
from nbdist.ps.tables.shard import TableShard
from nbdist.ps.tables.store import TableStore
from nbdist.sharding.agreement import attempt
from nbdist.sharding.mesh_store import MeshStore
from nbdist.sharding.reshard import bare, is_elementwise
from nbdist.sharding.state import JobState
from nbdist.sharding.tiles import Tile, whole_tile

_TABLE_CHUNK_BYTES = 16 << 20


@dataclass
class Draft:
    """A save whose tensors are on disk. It counts for nothing until trainer0 commits it."""

    job: JobState
    path: Path
    token: str
    written: list[Written]
    aliases: dict[Key, Key]
    late: dict[str, Any]
    """Extras that a loop advances just after ``optimizer.step()``. `commit` reads them."""

    def commit(self) -> None:
        job = self.job
        try:
            writer = Writer(self.path, self.token)
            if job.optimizers:
                writer.whole(("optimizer", "param_groups"), contents.param_groups(job))
            for name, extra in self.late.items():
                writer.whole(("extra", name), extra.state_dict())
            written = [*self.written, writer.close()]
            index = storage.index((p for part in written for p in part.pieces), self.aliases)
            files = {name: digest for part in written for name, digest in part.files.items()}
            folder.commit(self.path, self.token, index, files)
        except OSError as error:
            folder.sweep(self.path)
            raise CheckpointError(f"Saving to {self.path} failed: {error}") from error


def write(job: JobState, path: Path, extra: dict[str, Any], *, alone: bool = False) -> Draft | None:
    """*Together*, unless trainer0 does it ``alone``. Returns the draft on trainer0."""
    rank = comm.world().rank
    late = {n: x for n, x in extra.items() if isinstance(x, LRScheduler | torch.amp.GradScaler)}
    states: dict[str, bytes] = {}

    def run(work: Callable[[], Any]) -> list[Any]:
        return attempt(f"saving to {path}", work, CheckpointError, alone=alone)

    def prepare() -> tuple[Path, str, dict[str, bytes]]:
        states.update((name, _serialized(name, value)) for name, value in extra.items())
        if rank == 0:
            folder.prepare(path)
        hashes = {name: hashlib.sha256(data).digest() for name, data in states.items()}
        return path, uuid.uuid4().hex[:12], hashes

    paths, (token, *_), (first, *_) = zip(*run(prepare), strict=True)
    if len(set(paths)) > 1:
        raise CheckpointError(
            f"The trainers name different folders: {', '.join(sorted(map(str, set(paths))))}. "
            "They write one checkpoint together, so give all of them the same."
        )
    outline = Outline.of(job)

    def write_mine() -> list[Written]:
        writer = Writer(path, token)
        _write_mesh(job, outline, writer, alone)
        writer.whole(("trainers", str(rank), "step"), job.step)
        writer.whole(("trainers", str(rank), "random"), contents.random_state())
        for name in states.keys() - late.keys():
            if rank == 0:
                writer.serialized(("extra", name), states[name])
            elif hashlib.sha256(states[name]).digest() != first.get(name):
                writer.serialized(("trainers", str(rank), "extra", name), states[name])
        others = _write_shared(job, outline, writer, path, token) if rank == 0 else []
        return [writer.close(), *others]

    try:
        written = [part for parts in run(write_mine) for part in parts]
    except CheckpointError:
        if rank == 0:
            folder.sweep(path)
        raise
    return Draft(job, path, token, written, _aliases(outline), late) if rank == 0 else None


def _serialized(name: str, extra: Any) -> bytes:
    try:
        return storage.serialize(contents.state_of(extra))
    except Exception as error:
        raise CheckpointError(
            f"extra[{name!r}] can't be pickled ({error}). Give plain data, or an object with "
            "state_dict() and load_state_dict()."
        ) from error


def _write_mesh(job: JobState, outline: Outline, writer: Writer, alone: bool) -> None:
    store = cast(MeshStore, job.stores[0])
    for slot in store.slots:
        shard = store.shards.of(slot)
        tile, key = shard.tiles[store.rank], outline.names[slot][0]
        replicas = [rank for rank, other in enumerate(shard.tiles) if other == tile]
        chosen = store.rank if alone else replicas[slot.index % len(replicas)]
        if 0 in slot.info.shape:
            if store.rank == slot.layout.holders(store.mesh)[0]:
                value = shard.value.new_empty(slot.info.shape)
                everything = whole_tile(slot.info.shape)
                _write_part(writer, slot.name, key, everything, value, shard.state)
        elif tile is not None and shard.value.numel() and store.rank == chosen:
            _write_part(writer, slot.name, key, tile, shard.value, shard.state)


def _write_shared(
    job: JobState, outline: Outline, writer: Writer, path: Path, token: str
) -> list[Written]:
    """What trainer0 writes for the whole job, and has the servers write."""
    writer.whole(("job",), {"plan": job.plan.to_json(), "optimizer": contents.optimizer_kind(job)})
    for name, value in outline.rest.items():
        writer.whole(("model", name), value)
    written: list[Written] = []
    for store in job.stores[1:]:
        if isinstance(store, TableStore):
            for slot in store.slots:
                table, anchor = store.table(slot), outline.names[slot][0]
                writer.whole(("model", anchor), store.read(slot))
                progress = table_state.encode(table.progress(), {})["progress"]
                writer.whole(contents.table_entry(anchor, "progress"), progress)
                replies = table.ask_all(
                    TableShard.map_rows, function=write_rows, args=(path, token, anchor)
                )
                written += [part for _, part in replies]
        elif store.slots:
            keys = {slot.name: outline.names[slot][0] for slot in store.slots}
            written += cast(Any, store).map_blocks(write_blocks, path, token, keys)
    return written


def write_blocks(
    blocks: Iterable[tuple[str, int, Tensor, dict[str, Any]]],
    path: Path,
    token: str,
    keys: dict[str, str],
) -> Written:
    """Runs on each worker that serves blocks."""
    writer = Writer(path, token)
    for name, start, value, state in blocks:
        starts = (start, *[0] * value.ndim)
        tile = tuple(((a, a + n),) for a, n in zip(starts, value.shape, strict=False))
        _write_part(writer, name, keys[name], tile, value, state)
    return writer.close()


def write_rows(rows: Rows, path: Path, token: str, anchor: str) -> Written:
    """Runs on each worker that holds a shard of a table."""
    writer = Writer(path, token)
    length = max(1, _TABLE_CHUNK_BYTES // (rows.spec.dim * rows.spec.dtype.itemsize))
    for start in range(0, max(1, rows.index.end), length):
        for column, values in rows.dump(start, start + length, slots=True).items():
            writer.tensor(contents.table_entry(anchor, column), values, None)
    return writer.close()


def _write_part(
    writer: Writer, name: str, key: str, tile: Tile, value: Tensor, state: dict[str, Any]
) -> None:
    """A shard or block with its optimizer state. Step counts come from the tensor's first part."""
    first = all(start == 0 for ranges in tile for start, _ in ranges[:1])
    parts: list[tuple[Key, Any]] = [(("model", key), value.detach())]
    parts += [(("optimizer", "state", name, entry), held) for entry, held in state.items()]
    for where, held in parts:
        if is_elementwise(held, value) and not held.is_sparse:
            for start, box in contents.boxes(tile, held):
                writer.tensor(where, box, start)
        elif first:
            writer.whole(where, bare(held))


def _aliases(outline: Outline) -> dict[Key, Key]:
    aliases: dict[Key, Key] = {}
    for slot, (key, *others) in outline.names.items():
        aliases |= contents.aliases(key, others, slot.info.kind == "table")
    return aliases
