"""How a trainer calls the blocks that a worker holds.

The hosted object has the methods ``tell`` and ``ask``. Each takes a list of requests.
"""

import time
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nbdist.plan import Block
from nbdist.ps import wire
from nbdist.ps.client import Handle, Reply, Tag
from nbdist.ps.copier import HostCopies
from nbdist.ps.pinned import Download
from nbdist.ps.wire import Method

BUCKET_BYTES = 8 << 20

Request = tuple[Any, ...]
"""A part's key, a method of it, and that method's arguments. The method travels as its name."""


class _Bucket:
    """The requests of one message, and the copies that must end before it leaves."""

    def __init__(self) -> None:
        self.requests: list[Request] = []
        self.bytes = 0
        self.download, self.copies = Download(), HostCopies()
        self.layout: list[wire.Spec] = []
        """Of the gradients so far."""
        self.places: list[Tensor] = []
        """In the transport's memory, for the gradients that are expected."""


class Route:
    """Requests wait here until they fill a bucket, or an answer is needed.

    Backward fills the same buckets at every step. So a bucket that begins as one did before is laid
    out like it in the transport's memory, and each gradient starts for there as it comes. One on a
    GPU starts for pinned memory. A bucket with copies under way is sent when the next one is full,
    so that backward does not wait for them.
    """

    def __init__(self, handle: Handle) -> None:
        self.handle = handle
        self.layouts: dict[str, list[wire.Spec]] = {}
        """The gradients that a bucket had last time, by the key of the first."""
        self._open = _Bucket()
        self._full: deque[_Bucket] = deque()

    def push(self, key: str, grad: Tensor, dtype: torch.dtype, cleared: bool) -> int:
        """`tell` a block of a dense gradient on the CPU, cast to ``dtype``. Returns its bytes."""
        if self._open.bytes and not self._open.layout:
            self._end_bucket()
        bucket = self._open
        if not (position := len(bucket.layout)):
            last, self.layouts[key] = self.layouts.get(key), bucket.layout
            bucket.places = self.handle.reserve(last) if last else []
        place = bucket.places[position] if position < len(bucket.places) else None
        if place is not None and place.shape == grad.shape and place.dtype is dtype:
            bucket.copies.start(place, grad)
        else:
            place, bucket.places = grad.to(dtype), []
        bucket.layout.append(wire.spec_of(place))
        self._add((key, "push", place, cleared), size := place.nbytes)
        return size

    def tell(self, request: Request, size: int = 0) -> None:
        """The tensors in ``request``, of ``size`` bytes, must not be changed afterwards."""
        key, method, *args = request
        if size:
            if self._open.layout:  # beside another tensor, its gradients would be copied again
                self._end_bucket()
            copy = self._open.download.copy
            args = [copy(x) if isinstance(x, Tensor) and not x.is_sparse else x for x in args]
        self._add((key, method.__name__, *args), size)

    def flush(self, keep: int = 0) -> None:
        """Send all buckets but the last ``keep``."""
        if self._open.requests:
            bucket, self._open = self._open, _Bucket()
            if self._full and not bucket.bytes:
                self._full[-1].requests += bucket.requests
            else:
                self._full.append(bucket)
        while len(self._full) > keep:
            bucket = self._full.popleft()
            bucket.download.wait()
            bucket.copies.wait()
            self.handle.post("tell", bucket.requests)

    def ask(self, requests: list[Request]) -> Reply:
        self.flush()
        return self.handle.call(
            "ask", [(key, method.__name__, *args) for key, method, *args in requests]
        )

    def sync(self) -> Reply:
        """Answered once the worker has taken all that this trainer told it."""
        self.flush()
        return self.handle.sync()

    def _add(self, request: Request, size: int) -> None:
        self._open.requests.append(request)
        self._open.bytes += size
        if self._open.bytes >= BUCKET_BYTES:
            self._end_bucket()

    def _end_bucket(self) -> None:
        self.flush(keep=self._open.download.pending or self._open.copies.pending)


class Part(NamedTuple):
    """One block of the tensor ``name``. ``key`` names it on its worker."""

    route: Route
    key: str
    name: str
    block: Block

    def tell(
        self, operation: Method, *args: Any, kind: str = "other", phase: str = "update"
    ) -> None:
        size = wire.nbytes(args)
        self.route.tell((self.key, operation, *args), size)
        self.record(kind, phase, size, outgoing=True)

    def push(self, grad: Tensor, dtype: torch.dtype, cleared: bool) -> None:
        self.record("gradient", "backward", self.route.push(self.key, grad, dtype, cleared), True)

    def record(self, kind: str, phase: str, size: int, outgoing: bool, wait: float = 0.0) -> None:
        tag = Tag(kind, phase, self.name)
        self.route.handle.record(tag, size, outgoing, wait, self.block.device.device)


class Answer(NamedTuple):
    """One part's share of a reply."""

    part: Part
    reply: Reply
    position: int

    def result(self, kind: str | None = None, phase: str = "update") -> Any:
        """Wait for it. Its tensors are metered as ``kind``, if that is given."""
        started = time.perf_counter()
        what = f"{self.part.name} from {self.part.block.device.worker}"
        result = self.reply.result(what)[self.position]
        if kind is not None:
            self.part.record(kind, phase, wire.nbytes(result), False, time.perf_counter() - started)
        return result


def ask(requests: Sequence[tuple[Any, ...]]) -> list[Answer]:
    """Start each ``(part, operation, *args)``, with one message to each worker."""
    batches: dict[Route, list[Request]] = {}
    positions = []
    for part, *call in requests:
        batch = batches.setdefault(part.route, [])
        positions.append(len(batch))
        batch.append((part.key, *call))
    replies = {route: route.ask(batch) for route, batch in batches.items()}
    pairs = zip(requests, positions, strict=True)
    return [Answer(part, replies[part.route], position) for (part, *_), position in pairs]
