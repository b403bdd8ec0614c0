"""A trainer's way to the blocks that one worker holds for a job."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from nbdist import ps
from nbdist.plan import Block, Device
from nbdist.ps import wire
from nbdist.ps.dense.block_server import BlockServer

BUCKET_BYTES = 8 << 20


def block_server_key(job_uid: str) -> str:
    return f"{job_uid}/blocks"


class Route:
    """Operations wait here until there are enough for a message, or an answer is needed."""

    def __init__(self, job_uid: str, worker: str) -> None:
        self.handle = ps.host(Device(worker), block_server_key(job_uid), BlockServer)
        self._requests: list[tuple[Any, ...]] = []
        self._bytes = 0

    def tell(self, request: tuple[Any, ...], size: int = 0) -> None:
        self._requests.append(request)
        self._bytes += size
        if self._bytes >= BUCKET_BYTES:
            self.flush()

    def flush(self) -> None:
        requests, self._requests, self._bytes = self._requests, [], 0
        if requests:
            self.handle.post("tell", requests)

    def ask(self, requests: Sequence[tuple[Any, ...]]) -> ps.Reply:
        self.flush()
        return self.handle.call("ask", list(requests))


class Part(NamedTuple):
    """One block of a parameter. ``key`` names it on its worker, with the plan's version."""

    route: Route
    key: str
    name: str
    block: Block

    def tell(self, operation: str, *args: Any, kind: str = "other", phase: str = "update") -> None:
        size = wire.nbytes(args)
        self.route.tell((self.key, operation, *args), size)
        self.record(kind, phase, size, outgoing=True)

    def record(self, kind: str, phase: str, size: int, outgoing: bool, wait: float = 0.0) -> None:
        tag = ps.Tag(kind, phase, self.name)
        self.route.handle.record(tag, size, outgoing, wait, self.block.device.device)


class Answer(NamedTuple):
    """One block's share of a reply."""

    part: Part
    reply: ps.Reply
    position: int

    def result(self, kind: str = "other", phase: str = "update") -> Any:
        started = time.perf_counter()
        what = f"{self.part.name} from {self.part.block.device.worker}"
        result = self.reply.result(what)[self.position]
        self.part.record(kind, phase, wire.nbytes(result), False, time.perf_counter() - started)
        return result


def ask(requests: Sequence[tuple[Any, ...]]) -> list[Answer]:
    """Start each ``(part, operation, *args)``, with one message to each worker."""
    batches: dict[Route, list[tuple[Any, ...]]] = {}
    positions = []
    for part, *call in requests:
        batch = batches.setdefault(part.route, [])
        positions.append(len(batch))
        batch.append((part.key, *call))
    replies = {route: route.ask(batch) for route, batch in batches.items()}
    pairs = zip(requests, positions, strict=True)
    return [Answer(part, replies[part.route], position) for (part, *_), position in pairs]
