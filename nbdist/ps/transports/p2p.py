"""`torch.distributed` sends and receives, over a gloo group of the connection's two ends."""

import contextlib
import queue
import threading
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nbdist import comm
from nbdist.ps.transports import buffers
from nbdist.ps.transports.base import Ends, Transport
from nbdist.ps.wire import Spec, spec_of

_CONNECT = timedelta(seconds=60)
_FOREVER = timedelta(days=365)
# Tensors under this size share one send. Larger ones are sent from where they lie.
_COALESCE_BELOW = 128 << 10


class PointToPoint(Transport):
    """GPU tensors pass through host memory: NCCL can't be driven safely from a serving thread.

    The group is the connection's own and no call on it is ever abandoned, so recovery leaves it be.
    """

    def __init__(self, ends: Ends) -> None:
        super().__init__(ends)
        store = dist.PrefixStore(f"nbdist/ps/gloo/{ends.name}", comm.world().store)
        self._gloo: Any = dist.ProcessGroupGloo(store, ends.side, 2, _CONNECT)
        self._peer = 1 - ends.side
        self._pool = buffers.Pool(lambda size: buffers.Buffer(buffers.private(size), 0))
        self._sends: queue.SimpleQueue[list[Any] | None] = queue.SimpleQueue()
        threading.Thread(target=self._reap, name="nbdist-ps-sends", daemon=True).start()

    def pack(self, tensors: Sequence[Tensor]) -> tuple[Any, list[int]]:
        parts = [buffers.as_bytes(one) for one in tensors if one.nbytes >= _COALESCE_BELOW]
        if small := [tensor for tensor in tensors if tensor.nbytes < _COALESCE_BELOW]:
            specs = [spec_of(tensor) for tensor in small]
            offsets, size = buffers.lay_out(specs)
            bundle = torch.zeros(size, dtype=torch.uint8, device="cpu")
            for tensor, spec, offset in zip(small, specs, offsets, strict=True):
                buffers.view(bundle.numpy(), spec, offset).copy_(tensor)
            parts.insert(0, bundle[offsets[0] :])
        try:
            works = [self._gloo.send([part], self._peer, 0) for part in parts if len(part)]
        except RuntimeError as error:
            raise ConnectionResetError(str(error)) from error
        if works:
            self._sends.put(works)
        return None, []

    def unpack(self, note: Any, fds: list[int], specs: Sequence[Spec]) -> list[Tensor]:
        if not specs:
            return []
        sizes = [buffers.size_of(spec) for spec in specs]
        order = sorted(range(len(specs)), key=lambda i: sizes[i] >= _COALESCE_BELOW)
        arranged = [specs[i] for i in order]
        offsets, size = buffers.lay_out(arranged)
        memory = self._pool.take(size).memory
        small = sum(one < _COALESCE_BELOW for one in sizes)
        spans = [(offsets[0], [*offsets, size][small])]
        spans += [(offsets[at], offsets[at] + sizes[order[at]]) for at in range(small, len(specs))]
        parts = [torch.from_numpy(memory[start:stop]) for start, stop in spans if start < stop]
        try:
            for work in [self._gloo.recv([part], self._peer, 0) for part in parts]:
                work.wait(_FOREVER)
        except RuntimeError as error:
            raise ConnectionResetError(str(error)) from error
        found = dict(zip(order, buffers.lease(memory, arranged, offsets), strict=True))
        return [found[i] for i in range(len(specs))]

    def trim(self) -> None:
        self._pool.trim()

    def close(self) -> None:
        self._pool.trim()
        self._sends.put(None)

    def _reap(self) -> None:
        """Keep each tensor until it has left."""
        while (works := self._sends.get()) is not None:
            while works:
                with contextlib.suppress(RuntimeError):  # the link reports a dead peer
                    works.pop(0).wait(_FOREVER)
