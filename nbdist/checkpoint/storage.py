"""Drives Distributed Checkpoint's writer and reader piece by piece.

`torch.distributed.checkpoint.save` needs one process group of all writers, which servers are not
in. So each process runs the storage writer alone, and trainer0 joins their records into the usual
metadata. The package takes a second or more to import, so this module is imported on first use.
"""

import io
import pickle
import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import (
    LoadItemType,
    TensorWriteData,
    WriteItemType,
)
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from nbdist import comm
from nbdist.checkpoint.folder import Digest, digest
from nbdist.plan.resolution import plain_name
from nbdist.rpc.definitions import DefinitionPickler, DefinitionUnpickler

Key = tuple[Any, ...]
"""A path into the nested state, such as ``("model", "fc.weight")``."""

Box = tuple[tuple[int, ...], Tensor]
"""Part of a tensor: where it starts, and its elements."""

_FILE_BYTES = 256 << 20  # The writer holds a file's tensors in host memory until it is done.


@dataclass(frozen=True)
class Piece:
    """A stored object or part of a tensor. With no offsets, it follows the last part by rows."""

    key: Key
    dtype: torch.dtype | None = None
    offsets: tuple[int, ...] | None = None
    sizes: tuple[int, ...] = ()
    location: Any = None


@dataclass
class Written:
    pieces: list[Piece] = field(default_factory=list)
    files: dict[str, Digest] = field(default_factory=dict)


class _FilePickler(DefinitionPickler):
    stored = True


class _FileUnpickler(DefinitionUnpickler):
    def __init__(self, file: io.BytesIO, **options: Any) -> None:
        super().__init__(file, "file", **options)


_PICKLE: Any = SimpleNamespace(__name__="nbdist", Pickler=_FilePickler, Unpickler=_FileUnpickler)


def serialize(value: Any) -> bytes:
    buffer = io.BytesIO()
    torch.save(value, buffer, pickle_module=_PICKLE)
    return buffer.getvalue()


def deserialize(data: io.BytesIO) -> Any:
    return torch.load(data, map_location="cpu", pickle_module=_PICKLE, weights_only=False)


class Writer(dcp.DefaultSavePlanner):
    """Writes this process's files of one save."""

    def __init__(self, folder: Path, token: str) -> None:
        super().__init__()
        self._folder, self._token = folder, token
        self._written = Written()
        self._queue: list[tuple[Piece, Tensor | bytes]] = []
        self._queued = 0

    def tensor(self, key: Key, value: Tensor, offsets: Sequence[int] | None) -> None:
        start = None if offsets is None else tuple(offsets)
        piece = Piece(key, value.dtype, start, tuple(value.shape))
        if value.numel():
            self._add(piece, value.detach(), value.nbytes)
        else:
            self._written.pieces.append(piece)

    def whole(self, key: Key, value: Any) -> None:
        if type(value) is Tensor and value.layout == torch.strided and not value.is_quantized:
            self.tensor(key, value, (0,) * value.ndim)
        else:
            self.serialized(key, serialize(value))

    def serialized(self, key: Key, data: bytes) -> None:
        self._add(Piece(key), data, len(data))

    def close(self) -> Written:
        self._flush()
        return self._written

    def resolve_data(self, write_item: dcp.WriteItem) -> Tensor | io.BytesIO:
        data = self._queue[int(write_item.index.fqn)][1]
        return io.BytesIO(data) if isinstance(data, bytes) else data.contiguous()

    def _add(self, piece: Piece, data: Tensor | bytes, size: int) -> None:
        self._queue.append((piece, data))
        self._queued += size
        if self._queued >= _FILE_BYTES:
            self._flush()

    def _flush(self) -> None:
        if not self._queue:
            return
        stem = f"nbdist-{self._token}-{comm.world().name}-{uuid.uuid4().hex[:8]}"
        writer = dcp.FileSystemWriter(self._folder, per_thread_copy_ahead=0)
        # Without collectives, the writer names its files after the "rank".
        writer.set_up_storage_writer(False, rank=stem, use_collectives=False)
        items = [_write_item(str(i), piece) for i, (piece, _) in enumerate(self._queue)]
        try:
            results = writer.write_data(writer.prepare_local_plan(dcp.SavePlan(items)), self).wait()
        except RuntimeError as error:  # torch.save buries a full disk under an error of its own.
            raise _os_error(error) or error from None
        for result in results:
            piece = self._queue[int(result.index.fqn)][0]
            self._written.pieces.append(replace(piece, location=result.storage_data))
        for path in self._folder.glob(f"__{stem}_*"):
            self._written.files[path.name] = digest(path)
        self._queue, self._queued = [], 0


def _os_error(error: BaseException | None) -> OSError | None:
    while error is not None and not isinstance(error, OSError):
        error = error.__context__
    return error


def _write_item(name: str, piece: Piece) -> dcp.WriteItem:
    if piece.dtype is None:
        return dcp.WriteItem(MetadataIndex(name), WriteItemType.BYTE_IO)
    size = torch.Size(piece.sizes)
    chunk = dcp.ChunkStorageMetadata(torch.Size([0] * len(size)), size)
    data = TensorWriteData(chunk, TensorProperties(piece.dtype), size)
    return dcp.WriteItem(MetadataIndex(name), WriteItemType.TENSOR, tensor_data=data)


def index(pieces: Iterable[Piece], aliases: Mapping[Key, Key]) -> bytes:
    """The pickled metadata of all processes' pieces. An alias shares another key's data."""
    by_key: dict[Key, list[Piece]] = {}
    for piece in pieces:
        by_key.setdefault(piece.key, []).append(piece)
    by_key |= {alias: by_key[key] for alias, key in aliases.items() if key in by_key}
    entries: dict[str, Any] = {}
    locations = {}
    for key, parts in by_key.items():
        name, first = _name(key), parts[0]
        if first.dtype is None:
            entries[name] = dcp.BytesStorageMetadata()
            locations[MetadataIndex(name)] = first.location
            continue
        chunks, shape = [], [0] * len(first.sizes)
        for part in parts:
            start = (shape[0], *[0] * (len(shape) - 1)) if part.offsets is None else part.offsets
            shape = [max(n, a + b) for n, a, b in zip(shape, start, part.sizes, strict=True)]
            if part.location is not None:
                chunks.append(dcp.ChunkStorageMetadata(torch.Size(start), torch.Size(part.sizes)))
                locations[MetadataIndex(name, start)] = part.location
        properties = TensorProperties(first.dtype)
        entries[name] = dcp.TensorStorageMetadata(properties, torch.Size(shape), chunks)
    return pickle.dumps(dcp.Metadata(entries, {_name(key): key for key in by_key}, locations))


class Reader(dcp.DefaultLoadPlanner):
    """Reads any part of any entry, whatever pieces it was saved in."""

    def __init__(self, folder: Path, index: bytes) -> None:
        super().__init__()
        metadata = pickle.loads(index)
        # A compiled model's names were once saved as its wrapper gives them.
        self._names: dict[Key, str] = {
            tuple(plain_name(part) if isinstance(part, str) else part for part in key): name
            for name, key in metadata.planner_data.items()
        }
        self.entries: dict[Key, Any] = {
            key: metadata.state_dict_metadata[name] for key, name in self._names.items()
        }
        self._children: dict[Key, list[Any]] = {}
        for key in self.entries:
            self._children.setdefault(key[:-1], []).append(key[-1])
        self._locations = metadata.storage_data
        self._reader = dcp.FileSystemReader(folder)
        self._reader.set_up_storage_reader(metadata, False)
        self._targets: list[Any] = []

    def children(self, *parent: Any) -> list[Any]:
        return self._children.get(parent, [])

    def shape(self, key: Key) -> tuple[int, ...] | None:
        """None for an object."""
        size = getattr(self.entries[key], "size", None)
        return None if size is None else tuple(size)

    def dtype(self, key: Key) -> torch.dtype:
        return self.entries[key].properties.dtype

    def identity(self, key: Key) -> Any:
        """Equal for keys that were saved as aliases of each other."""
        chunks = getattr(self.entries.get(key), "chunks", None)
        return (
            id(self._locations[MetadataIndex(self._names[key], chunks[0].offsets)])
            if chunks
            else None
        )

    def fill(self, key: Key, boxes: Sequence[Box]) -> None:
        boxes = [(start, target) for start, target in boxes if target.numel()]
        chunks = [dcp.ChunkStorageMetadata(torch.Size(at), target.shape) for at, target in boxes]
        self._targets = [target for _, target in boxes]
        items = create_read_items_for_chunk_list(self._names[key], self.entries[key], chunks)
        self._reader.read_data(dcp.LoadPlan(items), self).wait()
        self._targets = []

    def whole(self, key: Key) -> Any:
        if (shape := self.shape(key)) is not None:
            tensor = torch.empty(shape, dtype=self.dtype(key), device="cpu")
            self.fill(key, [((0,) * len(shape), tensor)])
            return tensor
        where, nothing = MetadataIndex(self._names[key]), torch.Size([0])
        item = dcp.ReadItem(LoadItemType.BYTE_IO, where, nothing, where, nothing, nothing)
        self._reader.read_data(dcp.LoadPlan([item]), self).wait()
        return self._targets.pop()

    def load_bytes(self, read_item: dcp.ReadItem, value: io.BytesIO) -> None:
        self._targets = [deserialize(value)]

    def resolve_tensor(self, read_item: dcp.ReadItem) -> Tensor:
        target = self._targets[read_item.dest_index.index or 0]
        spans = zip(read_item.dest_offsets, read_item.lengths, strict=True)
        return target[tuple(slice(start, start + length) for start, length in spans)]


def _name(key: Key) -> str:
    return ".".join(map(str, key))
