"""The tensors that one trainer has during a pass over the stages, and those on their way to it."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

import torch
from torch import Tensor

from nbdist import comm
from nbdist.sharding.reshard import paste
from nbdist.spmd.graph import Meta
from nbdist.spmd.pipeline.schedule import OutputPiece, Parcel, StageMessage
from nbdist.spmd.transfers import MeshPosition


class _Arrival:
    """A receive that has been launched."""

    def __init__(self, work: comm.Work | None, parcels: Sequence[Parcel], buffer: Tensor) -> None:
        self._work, self._parcels, self._buffer = work, parcels, buffer
        self._tensors: list[Tensor] | None = None

    def wait(self) -> list[Tensor]:
        if self._tensors is None:
            if self._work is not None:
                self._work.wait()
            # Kernels want their operands aligned, as only memory of their own is.
            unpacked = (view.clone() for view in _views(self._buffer, self._parcels))
            self._tensors = list(unpacked) if self._parcels[1:] else [self._buffer]
        return self._tensors


class Mailbox:
    """Tensors by key. Those that are put under one key add up, as gradients do."""

    def __init__(self, place: MeshPosition, device: torch.device) -> None:
        self._position, self._device = place.position, device
        self._group = comm.group(place.ranks, "pipeline")
        self._tensors: dict[Hashable, Tensor] = {}
        self._arriving: dict[Hashable, list[tuple[_Arrival, int]]] = defaultdict(list)
        self._sending: list[tuple[comm.Work, Tensor]] = []

    def put(self, key: Hashable, tensor: Tensor | None) -> None:
        if tensor is not None:
            old = self._tensors.get(key)
            self._tensors[key] = tensor if old is None else old + tensor

    def get(self, key: Hashable) -> Tensor | None:
        """It waits for the receives of this key."""
        for arrival, index in self._arriving.pop(key, ()):
            self.put(key, arrival.wait()[index])
        return self._tensors.get(key)

    def pop(self, key: Hashable) -> Tensor | None:
        self.get(key)
        return self._tensors.pop(key, None)

    def launch(self, message: StageMessage) -> None:
        """Start this trainer's end. A gradient that autograd has not produced is sent as zeros."""
        sender, receiver, parcels, label = message
        if sender == receiver:
            for parcel in parcels:
                self.put(parcel.target, self.get(parcel.source))
        elif receiver == self._position:
            buffer = self._buffer(parcels)
            work = self._group.exchange({}, {sender: buffer}, label) if label.tensors else None
            arrival = _Arrival(work, parcels, buffer)
            for index, parcel in enumerate(parcels):
                self._arriving[parcel.target].append((arrival, index))
        elif label.tensors:
            packed = self._packed(parcels)
            self._sending.append((self._group.exchange({receiver: packed}, {}, label), packed))

    def finish(self) -> None:
        """Wait for all that is under way."""
        for key in list(self._arriving):
            self.get(key)
        while self._sending:
            self._sending.pop(0)[0].wait()

    def assembled(self, meta: Meta, pieces: Iterable[OutputPiece]) -> Tensor:
        """An output, from its pieces."""
        whole = torch.empty(meta.shape, dtype=meta.dtype, device=self._device)
        for piece in pieces:
            tensor = self.pop(piece.parcel.target)
            assert tensor is not None
            paste(rows_of(whole, piece), piece.tile, tensor[0])
        return whole

    def _buffer(self, parcels: Sequence[Parcel]) -> Tensor:
        if not parcels[1:]:
            return torch.empty(parcels[0].shape, dtype=parcels[0].dtype, device=self._device)
        return torch.empty(
            sum(one.nbytes for one in parcels), dtype=torch.uint8, device=self._device
        )

    def _packed(self, parcels: Sequence[Parcel]) -> Tensor:
        tensors = [self.get(parcel.source) for parcel in parcels]
        if not parcels[1:] and tensors[0] is not None:
            return tensors[0].to(parcels[0].dtype).contiguous()
        buffer = self._buffer(parcels)
        views = _views(buffer, parcels) if parcels[1:] else [buffer]
        for view, tensor in zip(views, tensors, strict=True):
            view.zero_() if tensor is None else view.copy_(tensor)
        return buffer


def rows_of(whole: Tensor, piece: OutputPiece) -> Tensor:
    """The rows of the piece's microbatch."""
    if piece.dim is None:
        return whole
    return whole.narrow(piece.dim, piece.rows.start, len(piece.rows))


def _views(buffer: Tensor, parcels: Sequence[Parcel]) -> Iterable[Tensor]:
    for parcel, part in zip(parcels, buffer.split([one.nbytes for one in parcels]), strict=True):
        yield part.view(parcel.dtype).view(parcel.shape)
