"""How a trainer calls the blocks that a worker holds.

The hosted object has the methods ``tell`` and ``ask``. Each takes a list of requests.
"""

import time
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from nbdist.plan import Block
from nbdist.ps import wire
from nbdist.ps.client import Handle, Reply, Tag
from nbdist.ps.pinned import Download
from nbdist.ps.wire import Method

BUCKET_BYTES = 8 << 20

Request = tuple[Any, ...]
"""A part's key, a method of it, and that method's arguments. The method travels as its name."""


class Route:
    """Requests wait here until they fill a bucket, or an answer is needed.

    A GPU tensor starts for pinned memory at once. Its bucket is sent when the next one is full, so
    that the GPU has a bucket's work to do while the host waits for the copy and sends it.
    """

    def __init__(self, handle: Handle) -> None:
        self.handle = handle
        self._requests: list[Request] = []
        self._bytes, self._download = 0, Download()
        self._full: deque[tuple[list[Request], Download]] = deque()

    def tell(self, request: Request, size: int = 0) -> None:
        """The tensors in ``request``, of ``size`` bytes, must not be changed afterwards."""
        key, method, *args = request
        if size:
            args = [
                self._download.copy(one) if isinstance(one, Tensor) and not one.is_sparse else one
                for one in args
            ]
        self._requests.append((key, method.__name__, *args))
        self._bytes += size
        if self._bytes >= BUCKET_BYTES:
            self.flush(keep=self._download.pending)

    def flush(self, keep: int = 0) -> None:
        """Send all buckets but the last ``keep``."""
        if self._requests:
            bucket = self._requests, self._download
            self._requests, self._bytes, self._download = [], 0, Download()
            self._full.append(bucket)
        while len(self._full) > keep:
            requests, download = self._full.popleft()
            download.wait()
            self.handle.post("tell", requests)

    def ask(self, requests: list[Request]) -> Reply:
        self.flush()
        return self.handle.call(
            "ask", [(key, method.__name__, *args) for key, method, *args in requests]
        )

    def sync(self) -> Reply:
        """Answered once the worker has taken all that this trainer told it."""
        self.flush()
        return self.handle.sync()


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
