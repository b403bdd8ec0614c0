"""Shared memory between workers on one host: one copy for a message, and none by reference."""

import operator
import os
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nbdist.ps.transports import buffers, segments
from nbdist.ps.transports.base import Ends, Transport
from nbdist.ps.wire import Spec, spec_of
from nbdist.rpc.framing import MAX_FDS

# Smaller tensors are cheaper to copy than to map.
_SMALLEST_MAPPED = 256 << 10


class _Segment:
    def __init__(self, size: int) -> None:
        self.number, self.fd, self.memory = segments.create(size)
        weakref.finalize(self, os.close, self.fd)


class _Reservation(NamedTuple):
    """Hangs on the first of the tensors that `SharedMemory.reserve` gave."""

    transport: Transport
    buffer: int
    others: list[Tensor]
    hand_over: Callable[[], object]


def shared_copy(value: Tensor) -> tuple[Tensor, Tensor]:
    """A copy of ``value``, and an alias of that copy which is sent by reference where it can be.

    Receivers of the alias see later changes to the copy, but can't make any.
    """
    if value.is_cpu and value.nbytes >= _SMALLEST_MAPPED and sys.platform == "linux":
        try:
            segment = _Segment(value.nbytes)
        except OSError:
            pass  # it will be copied, and a transport that has no room for that says so
        else:
            if segments.has_spare_descriptors(segment.fd):
                own = buffers.view(segment.memory, spec_of(value), 0).copy_(value)
                alias = own.detach()
                vars(alias)["_nbdist_segment"] = segment
                return own, alias
    own = value.clone(memory_format=torch.contiguous_format)
    return own, own


class SharedMemory(Transport):
    """The sender copies tensors into a buffer that both have mapped. The receiver uses them there.

    When no shared memory is to be had, a message goes through the socket instead.
    """

    needs_one_host = True

    def __init__(self, ends: Ends) -> None:
        super().__init__(ends)
        self._pool = buffers.Pool(self._allocate)
        self._new: list[tuple[int, int, bool]] = []
        self._fds: list[int] = []
        self._announced: set[int] = set()
        self._dropped: list[int] = []
        self._mapped: dict[int, np.ndarray] = {}
        self._reverted: dict[int, int] = {}  # the page faults so far, at each mapping's `revert`
        self._warned = False

    def pack(self, tensors: Sequence[Tensor]) -> tuple[Any, list[int]]:
        references: list[int | None] = [None] * len(tensors)
        where: int | bytes | None = self._reserved_for(tensors)
        if where is None:
            references = [self._refer_to(tensor) for tensor in tensors]
            pairs = zip(tensors, references, strict=True)
            if copied := [tensor for tensor, reference in pairs if reference is None]:
                where = self._copy(copied)
        new, fds, self._new, self._fds = self._new, self._fds, [], []
        dropped = [self._dropped.pop() for _ in range(len(self._dropped))]
        self._announced.difference_update(dropped)
        return (new, dropped, references, where), fds

    def unpack(self, note: Any, fds: list[int], specs: Sequence[Spec]) -> list[Tensor]:
        new, dropped, references, where = note
        for (number, size, private), fd in zip(new, fds, strict=True):
            self._mapped[number] = segments.attach(fd, size, private)
        copies: Iterator[Tensor] = iter(())
        if where is not None:
            copied = [
                spec for spec, reference in zip(specs, references, strict=True) if reference is None
            ]
            inline = isinstance(where, bytes)
            memory = np.frombuffer(bytearray(where), np.uint8) if inline else self._mapped[where]
            copies = iter(buffers.lease(memory, copied, buffers.lay_out(copied)[0]))
        faults = segments.page_faults() if any(one is not None for one in references) else 0
        tensors = [
            next(copies) if reference is None else self._dereference(reference, spec, faults)
            for spec, reference in zip(specs, references, strict=True)
        ]
        for number in dropped:
            self._mapped.pop(number, None)
            self._reverted.pop(number, None)
        return tensors

    def reserve(self, specs: Sequence[Spec]) -> list[Tensor]:
        offsets, size = buffers.lay_out(specs)
        try:
            buffer = self._pool.take(size)
        except OSError:
            return []  # `pack` says so
        tensors, hand_over = buffers.lease_revocably(buffer.memory, specs, offsets)
        reservation = _Reservation(self, buffer.number, tensors[1:], hand_over)
        vars(tensors[0])["_nbdist_reservation"] = reservation
        return tensors

    def trim(self) -> None:
        self._pool.trim()

    def close(self) -> None:
        self._pool.trim()
        self._mapped.clear()

    def _reserved_for(self, tensors: Sequence[Tensor]) -> int | None:
        """The buffer that holds just these. From now on it is the receiver that frees it."""
        found = vars(tensors[0]).pop("_nbdist_reservation", None) if tensors else None
        if found is None or found.transport is not self or len(found.others) != len(tensors) - 1:
            return None
        if not all(map(operator.is_, found.others, tensors[1:])):
            return None
        found.hand_over()
        return found.buffer

    def _copy(self, tensors: list[Tensor]) -> int | bytes:
        specs = [spec_of(tensor) for tensor in tensors]
        offsets, size = buffers.lay_out(specs)
        try:
            buffer = self._pool.take(size)
        except OSError as error:
            self._warn(error)
            buffer = buffers.Buffer(np.zeros(size, np.uint8), -1)
        try:
            for tensor, spec, offset in zip(tensors, specs, offsets, strict=True):
                buffers.view(buffer.memory, spec, offset).copy_(tensor)
        except BaseException:
            buffer.memory[0] = 0
            raise
        return buffer.memory.tobytes() if buffer.number < 0 else buffer.number

    def _allocate(self, size: int) -> buffers.Buffer:
        number, fd, memory = segments.create(size)
        self._new.append((number, size, False))
        self._fds.append(fd)
        buffer = buffers.Buffer(memory, number)
        weakref.finalize(buffer, self._dropped.append, number)
        return buffer

    def _refer_to(self, tensor: Tensor) -> int | None:
        segment = vars(tensor).get("_nbdist_segment")
        if segment is None:
            return None
        if segment.number not in self._announced:
            if len(self._fds) >= MAX_FDS - 1:
                return None
            self._fds.append(os.dup(segment.fd))
            self._new.append((segment.number, len(segment.memory), True))
            self._announced.add(segment.number)
            weakref.finalize(segment, self._dropped.append, segment.number)
        return segment.number

    def _dereference(self, number: int, spec: Spec, faults: int) -> Tensor:
        memory = self._mapped[number]
        if not faults or self._reverted.get(number) != faults:
            segments.revert(memory)
            self._reverted[number] = faults
        return buffers.view(memory, spec, 0)

    def _warn(self, error: OSError) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(
                f"There is not enough shared memory for tensors sent to {self.ends.peer} "
                f"({error.strerror}). Those that don't fit go through a socket, which is slower.",
                stacklevel=2,
            )
